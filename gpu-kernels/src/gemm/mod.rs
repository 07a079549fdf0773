//! GEMMs, in three parts: the [`schedule`] of tiles, a main loop for each instruction family
//! ([`wgmma`] and [`mma`]), and the epilogue, which is a [`crate::pointwise::EpilogueArgs`].
//! The [`thin`] f32 GEMMs need no tiles.

pub mod mma;
pub mod schedule;
pub mod thin;
pub mod wgmma;

use crate::deadline::Deadline;
use crate::matrix::Mat;
use crate::pointwise::EpilogueArgs;
use crate::scratch::Scratch;
use schedule::TileSchedule;

/// The most weights that one launch multiplies an input by.
pub const MAX_PARTS: usize = 4;

/// As a kernel's `TRANSPOSED` parameter: `k` runs along the operand's rows, so it is contiguous in memory.
pub const K_MAJOR: bool = false;
/// As a kernel's `TRANSPOSED` parameter: `k` runs down the operand's columns, and `m` or `n` is contiguous.
pub const MN_MAJOR: bool = true;

/// How the operands of `C[m, n] = sum over k of A B` are stored. Weights are `[out, in]`, as in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

/// One B and the epilogue of its result.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct GemmPart {
    /// The operand. Where each group has its own, this is the first, and the others follow it down the rows.
    pub b: Mat,
    /// Rows from one group's operand to the next's.
    pub spacing: u64,
    /// The epilogue. A part may read what an earlier part of the same width stored.
    pub output: EpilogueArgs,
}

/// The argument of the `mma` kernels, and the core of the `wgmma` kernels'.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GemmArgs {
    /// The operand that all parts share.
    pub a: Mat,
    /// The first `part_count` are in use.
    pub parts: [GemmPart; MAX_PARTS],
    /// At least one.
    pub part_count: u32,
    /// The tile schedule.
    pub schedule: TileSchedule,
    /// For tiles that are split along `k`.
    pub scratch: Scratch,
    /// Bounds each wait.
    pub deadline: Deadline,
}

#[cfg(target_arch = "nvptx64")]
impl crate::ptx::KernelParam<GemmArgs> {
    #[inline(always)]
    unsafe fn part(self, index: u32) -> GemmPart {
        self.element::<GemmPart>(core::mem::offset_of!(GemmArgs, parts), index).read()
    }
}
