//! The arithmetic of the main loop's steps, in bf16 and in FP8.

use super::ring::Ring;
use super::scales::{self, scale_of_lane};
use super::{BOX_BYTES, FP8_TILE_COLUMNS, TILE_ROWS};
use crate::ptx::*;
use core::array::from_fn;

/// A consumer warp's part of the product of a tile `N` columns wide. The whole warpgroup calls each method.
pub trait Product<const N: u32> {
    /// Comes before a tile's first step.
    #[inline(always)]
    unsafe fn begin(&mut self, _sums: &mut Accumulators) {}

    /// Starts multiplying a stage. It calls `release` as soon as the step before is done with its stage.
    unsafe fn start_step(
        &mut self,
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
fn descriptor(address: u32, transposed: bool, slice: u32) -> u64 {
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

/// The tensor cores keep only about 14 bits of a sum of FP8 products. So each step starts from 0, and its result is scaled
/// and added in f32 (the *promotion* of DeepSeek's DeepGEMM). Meanwhile the other warpgroup has the tensor cores.
pub struct Fp8Product {
    /// For the thread's two rows of A and the two slabs of B: the scale that it holds of [`scales::STEPS`] steps'.
    held: [u32; 4],
    /// The result of the step that is running.
    unscaled: Accumulators,
    /// What that is to be multiplied by, for each slab and each of the thread's rows.
    factors: [[f32; 2]; 2],
}

impl Fp8Product {
    pub const EMPTY: Self = Self { held: [0; 4], unscaled: [0.0; 128], factors: [[0.0; 2]; 2] };

    #[inline(always)]
    fn promote(&self, sums: &mut Accumulators) {
        for i in 0..FP8_TILE_COLUMNS as usize / 2 {
            sums[i] = fma(self.unscaled[i], self.factors[i / 32][i / 2 % 2], sums[i]);
        }
    }
}

impl Product<FP8_TILE_COLUMNS> for Fp8Product {
    #[inline(always)]
    unsafe fn begin(&mut self, sums: &mut Accumulators) {
        *sums = [0.0; 128];
    }

    #[inline(always)]
    unsafe fn start_step(
        &mut self,
        stage: Ring<FP8_TILE_COLUMNS>,
        warp: u32,
        step: u32,
        sums: &mut Accumulators,
        release: impl Fn(),
    ) {
        if step > 0 {
            wgmma_wait_all::<FP8_TILE_COLUMNS>(&mut self.unscaled);
            release();
            self.promote(sums);
        }
        let [a, b] = [warp / 4, 2].map(|index| descriptor(stage.operand(index), false, 0));
        wgmma_fence();
        wgmma_fp8::<FP8_TILE_COLUMNS, false>(&mut self.unscaled, a, b);
        for slice in 1..4 {
            let [a, b] = [warp / 4, 2].map(|index| descriptor(stage.operand(index), false, slice));
            wgmma_fp8::<FP8_TILE_COLUMNS, true>(&mut self.unscaled, a, b);
        }
        wgmma_commit();

        if step.is_multiple_of(scales::STEPS) {
            let row = 16 * warp + lane() / 4;
            let rows = [row, row + 8, TILE_ROWS, TILE_ROWS + 1];
            self.held = rows.map(|row| load_shared_u32(scale_of_lane(stage.index(), row)));
        }
        let holder = lane() / scales::STEPS * scales::STEPS + step % scales::STEPS;
        let scales = self.held.map(|held| f32::from_bits(shuffle(holder, held)));
        self.factors = from_fn(|slab| from_fn(|half| scales[half] * scales[2 + slab]));
    }

    #[inline(always)]
    unsafe fn finish(&mut self, sums: &mut Accumulators) {
        wgmma_wait_all::<FP8_TILE_COLUMNS>(&mut self.unscaled);
        self.promote(sums);
    }
}
