//! Kernel arguments that say what they read and write, and small kernels that are written once for GPU and CPU.

use crate::matrix::Mat;

/// What an op does with a matrix. To accumulate is to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It only reads.
    Read,
    /// It writes, and may read.
    Write,
}

/// Declares a kernel's operands. A program names its matrices by any `M`, and a launch by [`Mat`].
///
/// The matrices under `may_read` and `may_write` are optional. A struct without those can be a kernel's argument.
#[macro_export]
macro_rules! operands {
    (
        $(#[$doc:meta])* $name:ident
        reads { $($(#[$read_doc:meta])* $read:ident,)* }
        $(may_read { $($(#[$may_read_doc:meta])* $may_read:ident,)* })?
        writes { $($(#[$write_doc:meta])* $write:ident,)* }
        $(may_write { $($(#[$may_write_doc:meta])* $may_write:ident,)* })?
        $(with { $($(#[$value_doc:meta])* $value:ident: $type:ty,)* })?
    ) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $name<M = $crate::matrix::Mat> {
            $($(#[$read_doc])* pub $read: M,)*
            $($($(#[$may_read_doc])* pub $may_read: Option<M>,)*)?
            $($(#[$write_doc])* pub $write: M,)*
            $($($(#[$may_write_doc])* pub $may_write: Option<M>,)*)?
            $($($(#[$value_doc])* pub $value: $type,)*)?
        }

        impl<M: Copy> $name<M> {
            /// The same operands with every matrix passed through `f`, those that are read first.
            pub fn map<N>(&self, mut f: impl FnMut(M, $crate::operands::Access) -> N) -> $name<N> {
                use $crate::operands::Access::{Read, Write};
                $name {
                    $($read: f(self.$read, Read),)*
                    $($($may_read: self.$may_read.map(|mat| f(mat, Read)),)*)?
                    $($write: f(self.$write, Write),)*
                    $($($may_write: self.$may_write.map(|mat| f(mat, Write)),)*)?
                    $($($value: self.$value,)*)?
                }
            }
        }
    };
}

/// Memory, one element at a time.
pub trait ElementAccess {
    /// An element of a matrix of `u32`.
    fn word(&self, mat: &Mat, row: u64, col: u64) -> u32;

    /// Replaces one.
    fn set_word(&mut self, mat: &Mat, row: u64, col: u64, word: u32);

    /// An element of a matrix of f32.
    #[inline(always)]
    fn number(&self, mat: &Mat, row: u64, col: u64) -> f32 {
        f32::from_bits(self.word(mat, row, col))
    }

    /// Replaces an element of a matrix of f32 or bf16.
    fn set_number(&mut self, mat: &Mat, row: u64, col: u64, number: f32);
}

/// A kernel whose threads share nothing, so that the CPU runs the same code in a loop.
pub trait PerThread: Copy {
    /// How many threads it has.
    fn threads(&self) -> u64;

    /// What one of them does.
    fn work<C: ElementAccess>(&self, memory: &mut C, thread: u64);
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Bf16, F32, Scalar};
    use crate::matrix::DType;
    use crate::ptx::{KernelParam, block, load_u32, store_u32, thread};

    /// The GPU's memory. The launcher has checked every matrix that is passed to it.
    pub struct Global;

    impl ElementAccess for Global {
        #[inline(always)]
        fn word(&self, mat: &Mat, row: u64, col: u64) -> u32 {
            unsafe { load_u32(F32::at(mat, row, col)) }
        }

        #[inline(always)]
        fn set_word(&mut self, mat: &Mat, row: u64, col: u64, word: u32) {
            unsafe { store_u32(F32::at(mat, row, col), word) }
        }

        #[inline(always)]
        fn set_number(&mut self, mat: &Mat, row: u64, col: u64, number: f32) {
            match mat.dtype {
                DType::Bf16 => unsafe { Bf16::put(mat, row, col, [number]) },
                DType::F32 | DType::F16 | DType::U32 => self.set_word(mat, row, col, number.to_bits()),
            }
        }
    }

    #[inline(always)]
    pub unsafe fn per_thread<K: PerThread>(args: KernelParam<K>) {
        let kernel = args.read();
        let thread = u64::from(block()) * u64::from(crate::sweep::THREADS) + u64::from(thread());
        if thread < kernel.threads() {
            kernel.work(&mut Global, thread);
        }
    }
}
