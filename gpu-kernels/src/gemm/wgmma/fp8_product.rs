//! The arithmetic of the main loop's steps in FP8.
//!
//! The tensor cores keep only about 14 bits of a sum of FP8 products. So each step starts from 0, and its result is scaled
//! and added in f32 (the *promotion* of DeepSeek's DeepGEMM). Meanwhile the other warpgroup has the tensor cores.

use super::epilogue::area;
use super::product::{Product, descriptor};
use super::ring::{NOT_SPLIT, Ring, TileInfo};
use super::{BOX, CONSUMER_WARPS, GemmScales, SCALES_OFFSET, SHARED_BYTES, WgmmaArgs};
use crate::element::{F32, Scalar};
use crate::fp8::Quantized;
use crate::ptx::*;
use core::mem::offset_of;

/// The columns that are multiplied and promoted at once. A wider tile takes them in turn, in *passes*.
const PASS_COLUMNS: u32 = 128;

/// The steps whose scales are loaded together. Each of four neighbouring threads takes one of them.
const STEPS: u32 = 4;

/// One row of an operand's scales, as a thread reads it along `k`.
#[derive(Clone, Copy, Default)]
struct ScaleRow {
    address: u64,
    last_column: u32,
    /// The thread's scale of the steps that are running.
    held: u32,
}

impl ScaleRow {
    #[inline(always)]
    fn of(operand: &Quantized, row: u32) -> Self {
        let address = F32::at(&operand.scales, operand.scale_row(row.into()), 0);
        Self { address, last_column: operand.scales.cols as u32 - 1, held: 0 }
    }

    /// The address of this thread's scale, of those from this column on.
    #[inline(always)]
    fn at(&self, column: u32) -> u64 {
        self.address + 4 * u64::from((column + lane() % STEPS).min(self.last_column))
    }

    /// A step's scale, from the `nth` four threads of the warp. The whole warp calls it.
    #[inline(always)]
    unsafe fn scale(&self, nth: u32, step: u32) -> f32 {
        f32::from_bits(shuffle(nth * STEPS + step % STEPS, self.held))
    }
}

/// Where this thread's next scale of one of its three rows waits. Threads that have the same scale of B share its place.
///
/// A wide tile's epilogue runs between the tiles, so its area is free.
#[inline(always)]
fn inbox<const N: u32>(warp: u32, nth: usize) -> u32 {
    const WARP_BYTES: u32 = 4 * (2 * 32 + PASS_COLUMNS / BOX * STEPS);
    const { assert!(SCALES_OFFSET + CONSUMER_WARPS * WARP_BYTES <= SHARED_BYTES) };
    let first = if N == PASS_COLUMNS { shared() + SCALES_OFFSET + warp * WARP_BYTES } else { area(warp, 0) };
    let place = if nth < 2 { lane() } else { lane() % (N / BOX * STEPS) };
    first + 4 * (32 * nth as u32 + place)
}

pub struct Fp8Product {
    scales: KernelParam<GemmScales>,
    /// The scales of the thread's two rows of A, and then those of a slab of B. The `nth` four threads have the `nth` slab.
    rows: [ScaleRow; 3],
    /// The column of the scales that the tile's first step has.
    first_column: u32,
    /// The result of the pass that is running.
    unscaled: Accumulators,
    /// What that is to be multiplied by, for each of the tile's slabs and each of the thread's rows.
    factors: [[f32; 2]; 4],
}

impl Fp8Product {
    #[inline(always)]
    pub fn new(scales: KernelParam<GemmScales>) -> Self {
        Self {
            scales,
            rows: Default::default(),
            first_column: 0,
            unscaled: [0.0; 128],
            factors: [[0.0; 2]; 4],
        }
    }

    /// Starts bringing the scales from this step on. ptxas would wait for loads into registers within the next step.
    #[inline(always)]
    unsafe fn fetch_scales<const N: u32>(&self, warp: u32, step: u32) {
        for nth in 0..3 {
            cp_async_word_or_zero(true, inbox::<N>(warp, nth), self.rows[nth].at(self.first_column + step));
        }
        cp_async_commit();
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
    unsafe fn start_pass<const N: u32>(&mut self, stage: Ring<N>, warp: u32, pass: u32) {
        let operands =
            |slice| [warp / 4, 2 + 2 * pass].map(|index| descriptor(stage.operand(index), false, slice));
        wgmma_fence();
        let [a, b] = operands(0);
        wgmma_fp8::<PASS_COLUMNS, false>(&mut self.unscaled, a, b);
        for [a, b] in [1, 2, 3].map(operands) {
            wgmma_fp8::<PASS_COLUMNS, true>(&mut self.unscaled, a, b);
        }
        wgmma_commit();
    }

    /// Works out a step's factors while its first pass runs.
    #[inline(always)]
    unsafe fn find_factors<const N: u32>(&mut self, warp: u32, step: u32) {
        if step.is_multiple_of(STEPS) {
            cp_async_wait::<0>();
            for nth in 0..3 {
                self.rows[nth].held = load_shared_u32(inbox::<N>(warp, nth));
            }
        }
        let of_rows = [0, 1].map(|half| self.rows[half].scale(lane() / STEPS, step));
        for slab in 0..N / BOX {
            let of_slab = self.rows[2].scale(slab, step);
            self.factors[slab as usize] = of_rows.map(|of_row| of_row * of_slab);
        }
        // This branch also keeps ptxas from moving the wait for the pass above the shuffles.
        if step % STEPS == 1 {
            self.fetch_scales::<N>(warp, step + STEPS - 1);
        }
    }
}

impl<const N: u32> Product<N> for Fp8Product {
    const DEFERS_EPILOGUE: bool = N == PASS_COLUMNS;

    #[inline(always)]
    unsafe fn begin(&mut self, args: &WgmmaArgs, info: &TileInfo, warp: u32, sums: &mut Accumulators) {
        let scales = self.scales.reload();
        let GemmScales { a, own_rows: [own_start, own_end], own_offset, .. } = scales.read();
        for half in 0..2 {
            let row = info.out_row + (16 * warp + 8 * half + lane() / 4).min(info.rows - 1);
            let mut of_row = ScaleRow::of(&a, row);
            if (own_start..own_end).contains(&row) {
                of_row.address = of_row.address.wrapping_add(own_offset);
            }
            self.rows[half as usize] = of_row;
        }
        let (part, col) = args.slabs.locate(info.first_slab + lane() / STEPS % (N / BOX));
        let b = scales.element::<Quantized>(offset_of!(GemmScales, parts), part).read();
        self.rows[2] = ScaleRow::of(&b, col);
        let is_split = info.split != NOT_SPLIT;
        self.first_column =
            if is_split { args.gemm.schedule.k_range_of_split(info.k_split).0 / BOX } else { 0 };
        self.fetch_scales::<N>(warp, 0);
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
        self.find_factors::<N>(warp, step);
        if N > PASS_COLUMNS {
            self.promote(0, sums, || {});
            self.start_pass(stage, warp, 1);
        }
    }

    #[inline(always)]
    unsafe fn finish(&mut self, sums: &mut Accumulators) {
        self.promote(N / PASS_COLUMNS - 1, sums, || {});
        // No scale may land in the inbox after the tile has ended.
        cp_async_wait::<0>();
        sync_warp();
    }
}
