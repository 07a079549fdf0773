//! The arithmetic of the main loop's steps in FP8.
//!
//! The tensor cores keep only about 14 bits of a sum of FP8 products. So each step starts from 0, and its result is scaled
//! and added in f32 (the *promotion* of DeepSeek's DeepGEMM). Meanwhile the other warpgroup has its turn on the tensor cores.

use super::fp8_scales::WarpScales;
use super::ping_pong::{end_turn, wait_for_turn};
use super::product::{Product, descriptors};
use super::ring::{Ring, TileInfo};
use super::{GemmScales, WgmmaArgs};
use crate::ptx::*;

/// The columns that are multiplied and promoted at once. A wider tile takes them in turn, in *passes*.
const PASS_COLUMNS: u32 = 128;

/// For tiles `N` columns wide.
pub struct Fp8Product<const N: u32> {
    scales: WarpScales<N>,
    /// The result of the pass that is running.
    unscaled: Accumulators,
    /// What that is to be multiplied by, for each of the tile's slabs and each of the thread's rows.
    factors: [[f32; 2]; 4],
}

impl<const N: u32> Fp8Product<N> {
    #[inline(always)]
    pub fn new(scales: KernelParam<GemmScales>) -> Self {
        Self { scales: WarpScales::new(scales), unscaled: [0.0; 128], factors: [[0.0; 2]; 4] }
    }

    /// Waits for the running pass, calls `release`, and adds the result to the sums.
    #[inline(always)]
    unsafe fn promote(&mut self, pass: u32, sums: &mut Accumulators, release: impl Fn()) {
        const COUNT: usize = PASS_COLUMNS as usize / 2;
        wgmma_wait_all::<PASS_COLUMNS>(&mut self.unscaled);
        release();
        for i in 0..COUNT {
            let sum = &mut sums[pass as usize * COUNT + i];
            *sum = fma(self.unscaled[i], self.factors[2 * pass as usize + i / 32][i / 2 % 2], *sum);
        }
    }

    #[inline(always)]
    unsafe fn start_pass(&mut self, stage: Ring<N>, warp: u32, pass: u32) {
        let a = descriptors(stage, warp / 4, false);
        let b = descriptors(stage, 2 + 2 * pass, false);
        wait_for_turn(warp);
        wgmma_fence();
        wgmma_fp8::<PASS_COLUMNS, false>(&mut self.unscaled, a(0), b(0));
        for slice in 1..4 {
            wgmma_fp8::<PASS_COLUMNS, true>(&mut self.unscaled, a(slice), b(slice));
        }
        wgmma_commit();
        end_turn(warp);
    }
}

impl<const N: u32> Product<N> for Fp8Product<N> {
    const DEFERS_EPILOGUE: bool = N == PASS_COLUMNS;
    const TAKES_TURNS: bool = true;

    #[inline(always)]
    unsafe fn begin(&mut self, args: &WgmmaArgs, info: &TileInfo, warp: u32, sums: &mut Accumulators) {
        self.scales.begin(args, info, warp);
        *sums = [0.0; 128];
        // So the first step promotes nothing, with no branch.
        self.unscaled = [0.0; 128];
        self.factors = [[0.0; 2]; 4];
    }

    #[inline(always)]
    unsafe fn start_step(
        &mut self,
        stage: Ring<N>,
        warp: u32,
        step: u32,
        sums: &mut Accumulators,
        release: impl Fn(),
    ) {
        self.promote(N / PASS_COLUMNS - 1, sums, release);
        self.start_pass(stage, warp, 0);
        self.factors = self.scales.factors(step);
        if N > PASS_COLUMNS {
            self.promote(0, sums, || {});
            self.start_pass(stage, warp, 1);
        }
    }

    #[inline(always)]
    unsafe fn skip_step(&self, warp: u32) {
        for _ in 0..N / PASS_COLUMNS {
            wait_for_turn(warp);
            end_turn(warp);
        }
    }

    #[inline(always)]
    unsafe fn finish(&mut self, sums: &mut Accumulators) {
        self.promote(N / PASS_COLUMNS - 1, sums, || {});
        // Other lanes may still be reading the scales, whose place the next tile or the epilogue takes.
        sync_warp();
    }
}
