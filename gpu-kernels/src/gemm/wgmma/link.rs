//! Where communication attaches to the Hopper loop.

use super::HopperGemm;
use super::producer::Job;
use crate::gemm::schedule::{Tile, Walk};
use crate::ptx::Parameter;

/// What a kernel adds to the plain product. Every method is called by a whole warp.
pub trait Link: Copy {
    /// Whether the producer's three idle warps have work, and so need registers.
    const HELPS: bool = false;

    unsafe fn core(self) -> Parameter<HopperGemm>;

    /// A unit of the schedule.
    unsafe fn tile(self, unit: u32, walk: &mut Walk) -> Option<Tile>;

    /// Waits until a job's rows of A may be loaded. Returns their map, their first row in it, and which B to take.
    #[inline(always)]
    unsafe fn operands(self, job: &Job) -> Option<(u64, u32, u32)> {
        Some((self.core().map(0), job.row, job.group))
    }

    /// A consumer warp has stored its part of the block's first `tiles` tiles.
    #[inline(always)]
    unsafe fn stored(self, _warp: u32, _tiles: u32) {}

    /// The work of idle warp 0, 1 or 2.
    #[inline(always)]
    unsafe fn help(self, _helper: u32) {}

    /// A consumer warp has no more tiles.
    #[inline(always)]
    unsafe fn after_tiles(self) {}

    /// The block's last act, once all its warps are done.
    #[inline(always)]
    unsafe fn leave(self) {}
}

/// No communication.
impl Link for Parameter<HopperGemm> {
    #[inline(always)]
    unsafe fn core(self) -> Self {
        self
    }

    #[inline(always)]
    unsafe fn tile(self, unit: u32, walk: &mut Walk) -> Option<Tile> {
        self.afresh().read().gemm.schedule.next(unit, walk)
    }
}
