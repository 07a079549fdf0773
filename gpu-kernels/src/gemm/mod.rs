//! Matrix products, in three parts: the [`schedule`] of tiles, a main loop for each instruction family
//! ([`wgmma`] and [`mma`]), and the epilogue, which is a [`crate::pointwise::Output`]. The [`thin`]nest f32 products need no tiles.

pub mod mma;
pub mod schedule;
pub mod thin;
pub mod wgmma;

use crate::matrix::Mat;
use crate::pointwise::Output;
use crate::scratch::Scratch;
use crate::watch::Watch;
use schedule::Schedule;

/// The most weights that one launch multiplies an input by.
pub const MAX_PARTS: usize = 4;

/// How the operands of `C[m, n] = sum over k of A B` are stored. Weights are `[out, in]`, as in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `A[m, k]` and `B[n, k]`: an input by a weight.
    Forward,
    /// `A[m, k]` and `B[k, n]`: an output's gradient by a weight.
    InputGradient,
    /// `A[k, m]` and `B[k, n]`: an output's gradient by an input.
    WeightGradient,
}

impl Layout {
    /// Whether `k` runs down A's rows.
    pub const fn a_transposed(self) -> bool {
        matches!(self, Self::WeightGradient)
    }

    /// Whether `k` runs down B's rows.
    pub const fn b_transposed(self) -> bool {
        !matches!(self, Self::Forward)
    }
}

/// One B and what becomes of its product.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Part {
    /// The operand. Where each group has its own, this is the first, and the others follow it down the rows.
    pub b: Mat,
    /// Rows from one group's operand to the next's.
    pub spacing: u64,
    /// The epilogue. A part may read what an earlier part of the same width stored.
    pub output: Output,
}

/// The argument of the `mma` kernels, and the core of the `wgmma` kernels'.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// The operand that all parts share.
    pub a: Mat,
    /// The first `part_count` are in use.
    pub parts: [Part; MAX_PARTS],
    /// At least one.
    pub part_count: u32,
    /// Who computes what.
    pub schedule: Schedule,
    /// For tiles that are split along `k`.
    pub scratch: Scratch,
    /// Bounds each wait.
    pub watch: Watch,
}

#[cfg(target_arch = "nvptx64")]
impl crate::ptx::Parameter<Gemm> {
    #[inline(always)]
    unsafe fn part(self, index: u32) -> Part {
        self.element::<Part>(core::mem::offset_of!(Gemm, parts), index).read()
    }
}
