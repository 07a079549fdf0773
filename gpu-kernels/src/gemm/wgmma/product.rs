//! The arithmetic of the main loop's steps, and its form for bf16.

use super::ring::{Ring, TileInfo};
use super::{BOX_BYTES, WgmmaArgs};
use crate::ptx::*;

/// A consumer warp's part of the product of a tile `N` columns wide. The whole warpgroup calls each method.
pub trait Product<const N: u32> {
    /// Whether it leaves the registers in which a tile's epilogue can wait for the next tile's steps.
    const DEFERS_EPILOGUE: bool = true;

    /// Comes before a tile's first step.
    #[inline(always)]
    unsafe fn begin(&mut self, _args: &WgmmaArgs, _info: &TileInfo, _warp: u32, _sums: &mut Accumulators) {}

    /// Starts multiplying a stage. It calls `release` as soon as the step before is done with its stage.
    unsafe fn start_step(
        &mut self,
        args: &WgmmaArgs,
        stage: Ring<N>,
        warp: u32,
        step: u32,
        sums: &mut Accumulators,
        release: impl Fn(),
    );

    /// Waits for the last step that was started, after which it is part of the sums.
    unsafe fn finish(&mut self, sums: &mut Accumulators);
}

/// Describes the `slice`th 32 bytes along `k` of swizzled boxes that start at `address`.
#[inline(always)]
pub fn descriptor(address: u32, transposed: bool, slice: u32) -> u64 {
    const SWIZZLE_128: u64 = 1 << 62;
    const EIGHT_ROWS: u64 = (1024 / 16) << 32;
    const NEXT_BOX: u32 = (BOX_BYTES / 16) << 16;
    let start = (address & 0x3ffff) / 16 + slice * if transposed { 16 * 128 / 16 } else { 32 / 16 };
    SWIZZLE_128 | EIGHT_ROWS | u64::from(start + NEXT_BOX)
}

/// The tensor cores keep the sums themselves.
pub struct Bf16Product<const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>;

impl<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool> Product<N>
    for Bf16Product<A_TRANSPOSED, B_TRANSPOSED>
{
    #[inline(always)]
    unsafe fn start_step(
        &mut self,
        _args: &WgmmaArgs,
        stage: Ring<N>,
        warp: u32,
        step: u32,
        sums: &mut Accumulators,
        release: impl Fn(),
    ) {
        wgmma_fence();
        for slice in 0..4 {
            let a = descriptor(stage.operand(warp / 4), A_TRANSPOSED, slice);
            let b = descriptor(stage.operand(2), B_TRANSPOSED, slice);
            wgmma::<N, A_TRANSPOSED, B_TRANSPOSED>(sums, a, b, if slice == 0 { step } else { 1 });
        }
        wgmma_commit_and_wait_for_previous();
        release();
    }

    #[inline(always)]
    unsafe fn finish(&mut self, sums: &mut Accumulators) {
        wgmma_wait_all::<N>(sums);
    }
}
