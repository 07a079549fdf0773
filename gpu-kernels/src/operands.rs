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

/// Declares an argument struct. A program names its matrices by any `M`, and a launch by [`Mat`].
macro_rules! operands {
    (
        $(#[$doc:meta])* $name:ident
        reads { $($(#[$read_doc:meta])* $read:ident,)* }
        writes { $($(#[$write_doc:meta])* $write:ident,)* }
        with { $($(#[$value_doc:meta])* $value:ident: $type:ty,)* }
    ) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $name<M = crate::matrix::Mat> {
            $($(#[$read_doc])* pub $read: M,)*
            $($(#[$write_doc])* pub $write: M,)*
            $($(#[$value_doc])* pub $value: $type,)*
        }

        impl<M: Copy> $name<M> {
            /// The same, with every matrix passed through `f`.
            pub fn map<N>(&self, mut f: impl FnMut(M, crate::operands::Access) -> N) -> $name<N> {
                $name {
                    $($read: f(self.$read, crate::operands::Access::Read),)*
                    $($write: f(self.$write, crate::operands::Access::Write),)*
                    $($value: self.$value,)*
                }
            }
        }
    };
}
pub(crate) use operands;

/// Memory, one element at a time.
pub trait Cells {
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
pub trait Independent: Copy {
    /// How many threads it has.
    fn threads(&self) -> u64;

    /// What one of them does.
    fn work<C: Cells>(&self, cells: &mut C, thread: u64);
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Bf16, Element, F32};
    use crate::matrix::DType;
    use crate::ptx::{Parameter, block, load_u32, store_u32, thread};

    /// The GPU's memory. The launcher has checked every matrix that is passed to it.
    pub struct Global;

    impl Cells for Global {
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
                _ => self.set_word(mat, row, col, number.to_bits()),
            }
        }
    }

    #[inline(always)]
    pub unsafe fn each<K: Independent>(args: Parameter<K>) {
        let kernel = args.read();
        let thread = u64::from(block()) * u64::from(crate::sweep::THREADS) + u64::from(thread());
        if thread < kernel.threads() {
            kernel.work(&mut Global, thread);
        }
    }
}
