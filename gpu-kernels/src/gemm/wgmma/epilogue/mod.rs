//! The epilogue of the Hopper loop.
//!
//! A warp moves its finished rows out of the accumulators at once: some to its two *areas* of shared memory, and the rest
//! to other registers. Between the next tile's steps it reads back a *piece* of 8 x 64 from an area, now with 16 contiguous
//! bytes in each thread, finishes it and stores it. Only FP8 results involve other warps. A *slab* is the warp's 16 rows of 64 columns.

mod bf16;
mod f32;
mod fp8;

pub use {bf16::Bf16Stage, f32::F32Stage, fp8::Fp8Stage};

use super::ring::TileInfo;
use super::{AREA_BYTES, CONSUMER_WARPS, CONTROL_OFFSET, WgmmaArgs};
use crate::pointwise::EpilogueArgs;
use crate::ptx::*;

/// A warp's finished rows on their way to global memory. The whole warp calls each method.
pub trait EpilogueStage {
    fn is_empty(&self) -> bool;

    /// Comes a few steps before [`Self::fill`], to prefetch what the epilogue will read.
    #[inline(always)]
    unsafe fn expect(&self, _warp_rows: WarpRows) {}

    /// Takes a warp's finished sums, to store them if they are `wanted`. The stage must be empty.
    unsafe fn fill(&mut self, warp_rows: WarpRows, sums: &Accumulators, wanted: bool);

    /// Finishes and stores the next piece.
    unsafe fn store_piece(&mut self);

    /// Comes straight after [`Self::fill`] if no main loop will hide the pieces. It stores them all in straight code, which is
    /// several times faster than piece by piece. It does nothing if the epilogue has an activation function.
    #[inline(always)]
    unsafe fn store_in_one_burst(&mut self) {}

    /// Stores all the pieces that are left.
    #[inline(always)]
    unsafe fn store_rest(&mut self) {
        while !self.is_empty() {
            self.store_piece();
        }
    }
}

/// A warp's area 0 or 1. All first areas lie above all second ones, so a ring can take the place of the second.
#[inline(always)]
pub fn area(warp: u32, nth: u32) -> u32 {
    shared() + CONTROL_OFFSET - ((nth + 1) * CONSUMER_WARPS - warp) * AREA_BYTES
}

/// A warp's 16 rows of a tile.
#[derive(Clone, Copy, Default)]
pub struct WarpRows {
    pub row: u32,
    /// How many of them exist.
    pub rows: u32,
    first_slab: u32,
}

impl WarpRows {
    #[inline(always)]
    pub fn of(info: &TileInfo, warp: u32) -> Self {
        Self {
            row: info.out_row + 16 * warp,
            rows: info.rows.saturating_sub(16 * warp),
            first_slab: info.first_slab,
        }
    }

    /// A slab's output and first column.
    #[inline(always)]
    pub unsafe fn slab(&self, parameter: KernelParam<WgmmaArgs>, slab: u32) -> (EpilogueArgs, u32) {
        let (part, col) = parameter.read().slabs.locate(self.first_slab + slab);
        (parameter.gemm().part(part).output, col)
    }
}
