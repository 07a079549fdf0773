//! The arithmetic of the main loop's steps, and its form for bf16.

use super::ring::{Ring, TileInfo};
use super::{BOX_BYTES, WgmmaArgs};
use crate::ptx::*;

/// A consumer warp's part of the product of a tile `N` columns wide. The whole warpgroup calls each method.
pub trait Product<const N: u32> {
    /// Whether enough registers remain to overlap a tile's epilogue with the next tile's steps.
    const DEFERS_EPILOGUE: bool = true;
    /// Whether the warpgroups take turns on the tensor cores. The eight consumer warps are then a *team*, which must all take
    /// the same steps.
    const TAKES_TURNS: bool = false;

    /// Comes before a tile's first step.
    #[inline(always)]
    unsafe fn begin(&mut self, _args: &WgmmaArgs, _info: &TileInfo, _warp: u32, _sums: &mut Accumulators) {}

    /// Starts multiplying a stage. It calls `release` as soon as the step before is done with its stage.
    unsafe fn start_step(
        &mut self,
        stage: Ring<N>,
        warp: u32,
        step: u32,
        sums: &mut Accumulators,
        release: impl Fn(),
    );

    /// Stands for [`Self::start_step`] in a warpgroup that has no rows in the tile.
    #[inline(always)]
    unsafe fn skip_step(&self, _warp: u32) {}

    /// Waits for the last step that was started, after which it is part of the sums.
    unsafe fn finish(&mut self, sums: &mut Accumulators);
}

/// The descriptor of each 32 bytes along `k` of a stage's swizzled boxes from `index` on.
#[inline(always)]
pub fn descriptors<const N: u32>(stage: Ring<N>, index: u32, transposed: bool) -> impl Fn(u32) -> u64 {
    const SWIZZLE_128: u32 = 1 << 30;
    const EIGHT_ROWS: u32 = 1024 / 16;
    const NEXT_BOX: u32 = (BOX_BYTES / 16) << 16;
    // All but the stage's offset is the same in every step. LLVM would mix the two, and ptxas could not hoist it.
    let in_first_stage = opaque((Ring::<N>::default().operand(index) & 0x3ffff) / 16 + NEXT_BOX);
    let first = in_first_stage + stage.stage() * (Ring::<N>::STAGE_BYTES / 16);
    let stride = if transposed { 16 * 128 / 16 } else { 32 / 16 };
    move |slice| join_words(first + slice * stride, SWIZZLE_128 | EIGHT_ROWS)
}

/// The tensor cores keep the sums themselves.
pub struct Bf16Product<const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>;

impl<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool> Product<N>
    for Bf16Product<A_TRANSPOSED, B_TRANSPOSED>
{
    #[inline(always)]
    unsafe fn start_step(
        &mut self,
        stage: Ring<N>,
        warp: u32,
        step: u32,
        sums: &mut Accumulators,
        release: impl Fn(),
    ) {
        let a = descriptors(stage, warp / 4, A_TRANSPOSED);
        let b = descriptors(stage, 2, B_TRANSPOSED);
        wgmma_fence();
        for slice in 0..4 {
            wgmma::<N, A_TRANSPOSED, B_TRANSPOSED>(
                sums,
                a(slice),
                b(slice),
                if slice == 0 { step } else { 1 },
            );
        }
        wgmma_commit_and_wait_for_previous();
        release();
    }

    #[inline(always)]
    unsafe fn finish(&mut self, sums: &mut Accumulators) {
        wgmma_wait_all::<N>(sums);
    }
}
