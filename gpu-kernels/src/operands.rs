//! Kernel arguments that say what they read and write, and small kernels that are written once for GPU and CPU.

use crate::matrix::Mat;

/// What an op does with a matrix. Accumulating into it counts as a write.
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

    /// Replaces an element of a matrix of `u32`.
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

/// The most items that the lanes of a [`PerWarp`] kernel divide among them.
pub const WARP_ITEMS: usize = 256;

/// Lanes that work together: a warp on the GPU, and [`OneLane`] on the CPU. All of them call each method together.
pub trait Lanes: Copy {
    /// The `nth` item that falls to this lane.
    fn item(self, nth: usize) -> u32;

    /// The sum of the lanes' values, in a fixed order.
    fn sum(self, value: f32) -> f32;

    /// The largest of the lanes' values.
    fn max(self, value: u32) -> u32;
}

/// A single lane, which has every item.
#[derive(Clone, Copy)]
pub struct OneLane;

impl Lanes for OneLane {
    fn item(self, nth: usize) -> u32 {
        nth as u32
    }

    fn sum(self, value: f32) -> f32 {
        value
    }

    fn max(self, value: u32) -> u32 {
        value
    }
}

/// A kernel whose warps share nothing, so that the CPU runs the same code in a loop.
pub trait PerWarp: Copy {
    /// How many warps it has.
    fn warps(&self) -> u64;

    /// How many items each warp has, at most [`WARP_ITEMS`].
    fn items(&self) -> u64;

    /// What one warp does. Each of its lanes has room for `HELD` items.
    fn work<const HELD: usize>(&self, memory: &mut impl ElementAccess, lanes: impl Lanes, warp: u64);
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Bf16, F32, Scalar};
    use crate::matrix::DType;
    use crate::ptx::{KernelParam, block, lane, load_u32, store_u32, thread, warp_max, warp_sum};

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
                DType::F32 | DType::F16 | DType::U32 | DType::Fp8 => {
                    self.set_word(mat, row, col, number.to_bits())
                }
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

    #[derive(Clone, Copy)]
    struct Warp;

    impl Lanes for Warp {
        #[inline(always)]
        fn item(self, nth: usize) -> u32 {
            32 * nth as u32 + lane()
        }

        #[inline(always)]
        fn sum(self, value: f32) -> f32 {
            unsafe { warp_sum(value) }
        }

        #[inline(always)]
        fn max(self, value: u32) -> u32 {
            unsafe { warp_max(value) }
        }
    }

    #[inline(always)]
    pub unsafe fn per_warp<K: PerWarp>(args: KernelParam<K>) {
        let kernel = args.read();
        let Some(warp) = crate::rows::device::warp_row(kernel.warps()) else { return };
        match kernel.items() {
            ..=32 => kernel.work::<1>(&mut Global, Warp, warp),
            33..=128 => kernel.work::<4>(&mut Global, Warp, warp),
            _ => kernel.work::<{ WARP_ITEMS / 32 }>(&mut Global, Warp, warp),
        }
    }
}
