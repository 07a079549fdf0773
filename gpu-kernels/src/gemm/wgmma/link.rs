//! Where communication, or rounding to FP8, attaches to the Hopper loop.

use super::WgmmaArgs;
use super::tiles::BlockTile;
use crate::gemm::schedule::{GroupCursor, Tile};
use crate::pointwise::Function;
use crate::ptx::KernelParam;

/// See [`Link::wait_for_step`].
pub const ALL_STEPS: u32 = u32::MAX;

/// What a kernel adds to the plain GEMM. Every method is called by a whole warp.
pub trait Link: Copy {
    /// Whether the producer's three idle warps have work, and so need registers.
    const USES_IDLE_WARPS: bool = false;
    /// Whether it sends the results to other ranks. The epilogue is then always a plain store, which spares the kernel the
    /// code and registers of the others.
    const SENDS_RESULTS: bool = false;
    /// Whether A arrives while the kernel runs, so that the producer must call [`Self::wait_for_step`].
    const BRINGS_A: bool = false;
    /// The function whose results the epilogue rounds to FP8, if it does. Its eight warps then finish each tile as a team.
    const QUANTIZES: Option<Function> = None;

    unsafe fn core(self) -> KernelParam<WgmmaArgs>;

    /// A unit of the schedule.
    unsafe fn tile(self, unit: u32, cursor: &mut GroupCursor) -> Option<Tile>;

    /// The map of a tile's rows of A, their first row in it, and which B to take.
    #[inline(always)]
    unsafe fn operands(self, block_tile: &BlockTile) -> (u64, u32, u32) {
        (self.core().map(0), block_tile.row, block_tile.group)
    }

    /// Waits until A may be loaded for a step of a tile. Returns the next step to ask about, which may be [`ALL_STEPS`], or
    /// `None` after a timeout.
    #[inline(always)]
    unsafe fn wait_for_step(self, _block_tile: &BlockTile, _step: u32) -> Option<u32> {
        Some(ALL_STEPS)
    }

    /// A consumer warp has stored its part of the block's first `tiles` tiles.
    #[inline(always)]
    unsafe fn stored(self, _warp: u32, _tiles: u32) {}

    /// The work of idle warp 0, 1 or 2.
    #[inline(always)]
    unsafe fn idle_warp_work(self, _idle_warp: u32) {}

    /// A consumer warp has no more tiles.
    #[inline(always)]
    unsafe fn after_tiles(self) {}

    /// The block's last act, once all its warps are done.
    #[inline(always)]
    unsafe fn leave(self) {}
}

/// No communication.
impl Link for KernelParam<WgmmaArgs> {
    #[inline(always)]
    unsafe fn core(self) -> Self {
        self
    }

    #[inline(always)]
    unsafe fn tile(self, unit: u32, cursor: &mut GroupCursor) -> Option<Tile> {
        self.reload().read().gemm.schedule.next(unit, cursor)
    }
}

/// No communication, and FP8 results. Its parameter is the start of a [`super::QuantizingArgs`].
#[derive(Clone, Copy)]
pub struct Quantizing<const BACKWARD: bool>(pub KernelParam<WgmmaArgs>);

impl<const BACKWARD: bool> Link for Quantizing<BACKWARD> {
    const QUANTIZES: Option<Function> =
        Some(if BACKWARD { Function::SwiGluBackward } else { Function::SwiGlu });

    #[inline(always)]
    unsafe fn core(self) -> KernelParam<WgmmaArgs> {
        self.0
    }

    #[inline(always)]
    unsafe fn tile(self, unit: u32, cursor: &mut GroupCursor) -> Option<Tile> {
        self.0.tile(unit, cursor)
    }
}
