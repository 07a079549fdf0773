//! FP8's scales, on their way to a consumer warp.
//!
//! The warp copies its scales for some steps, a *chunk*, to shared memory while it works through the chunk before. Loads into
//! registers would not do, because ptxas waits for them within the next step.

use super::epilogue::area;
use super::ring::{NOT_SPLIT, TileInfo};
use super::{AREA_BYTES, BOX, BOX_BYTES, GemmScales, TILE_ROWS, WgmmaArgs, fp8_stages};
use crate::element::{F32, Scalar};
use crate::fp8::Quantized;
use crate::ptx::*;
use core::array::from_fn;
use core::mem::offset_of;

/// The steps in a chunk. Half a warp copies them for one row, from adjacent addresses.
const STEPS: u32 = 16;

/// A step's scales: those of the warp's 16 rows, with each thread's two side by side, and then those of four slabs of B.
const ROWS_BYTES: u32 = 4 * 16;
const STEP_BYTES: u32 = ROWS_BYTES + 4 * 4;

/// A warp's scales for one tile, which is `N` columns wide. The whole warp calls each method.
#[derive(Clone, Copy)]
pub struct WarpScales<const N: u32> {
    parameter: KernelParam<GemmScales>,
    warp: u32,
    out_row: u32,
    rows: u32,
    first_slab: u32,
    steps: u32,
    /// The column of the scales that the tile's first step has.
    first_column: u32,
}

impl<const N: u32> WarpScales<N> {
    #[inline(always)]
    pub fn new(parameter: KernelParam<GemmScales>) -> Self {
        Self { parameter, warp: 0, out_row: 0, rows: 0, first_slab: 0, steps: 0, first_column: 0 }
    }

    /// Starts on a tile in which the warpgroup has rows.
    #[inline(always)]
    pub unsafe fn begin(&mut self, args: &WgmmaArgs, info: &TileInfo, warp: u32) {
        let TileInfo { out_row, rows, first_slab, steps, split, k_split } = *info;
        let first_k = if split == NOT_SPLIT { 0 } else { args.gemm.schedule.k_range_of_split(k_split).0 };
        *self = Self { warp, out_row, rows, first_slab, steps, first_column: first_k / BOX, ..*self };
        self.fetch(args, 0);
    }

    /// Where a step's scales are. Chunks take turns in two buffers. A narrow tile has those after the ring, and a wide one in
    /// the epilogue's areas, which it uses only between tiles.
    #[inline(always)]
    fn place(&self, step: u32) -> u32 {
        const { assert!(STEPS * STEP_BYTES <= AREA_BYTES) };
        let nth = step / STEPS % 2;
        let after_ring = shared() + fp8_stages(N) * (TILE_ROWS + N) / BOX * BOX_BYTES;
        let buffer =
            if N == 256 { area(self.warp, nth) } else { after_ring + (2 * self.warp + nth) * AREA_BYTES };
        buffer + step % STEPS * STEP_BYTES
    }

    /// Starts copying the chunk that begins with this step.
    #[inline(always)]
    unsafe fn fetch(&self, args: &WgmmaArgs, first_step: u32) {
        let parameter = self.parameter.reload();
        let step = first_step + lane() % STEPS;
        let half = lane() / STEPS;
        let address = |operand: &Quantized, row: u32| {
            let column = (self.first_column + step).min(operand.scales.cols as u32 - 1);
            F32::at(&operand.scales, operand.scale_row(row.into()), column.into())
        };
        let to = self.place(step) + 4 * half;

        let GemmScales { a, own_rows: [own_start, own_end], own_offset, .. } = parameter.read();
        let is_own = (own_start..own_end).contains(&self.out_row);
        let first = address(&a, self.out_row).wrapping_add(if is_own { own_offset } else { 0 });
        // A tile never crosses a block of rows that share a scale.
        let stride = if a.shared_rows_log2() == 0 { a.scales.stride as u32 } else { 0 };
        for pair in 0..8 {
            let row = (computed_here(16 * self.warp + 8 * half) + pair).min(self.rows - 1);
            cp_async_word_or_zero(true, to + 8 * pair, first + 4 * u64::from(row) * u64::from(stride));
        }
        for pair in 0..N / BOX / 2 {
            let (part, col) = args.slabs.locate(computed_here(self.first_slab + half) + 2 * pair);
            let b = parameter.element::<Quantized>(offset_of!(GemmScales, parts), part).read();
            cp_async_word_or_zero(true, to + ROWS_BYTES + 8 * pair, address(&b, col));
        }
        cp_async_commit();
    }

    /// What a step's result is to be multiplied by, for each of the tile's slabs and each of the thread's rows.
    #[inline(always)]
    pub unsafe fn factors(&self, args: &WgmmaArgs, step: u32) -> [[f32; 2]; 4] {
        if step.is_multiple_of(STEPS) {
            cp_async_wait::<0>();
            sync_warp();
        }
        let of_rows = load_shared_pair(self.place(step) + lane() / 4 * 8).map(f32::from_bits);
        let of_slabs = load_shared(self.place(step) + ROWS_BYTES).map(f32::from_bits);
        // This branch also keeps ptxas from moving the wait for the tensor cores above those loads.
        if step % STEPS == 1 && step - 1 + STEPS < self.steps {
            self.fetch(args, step - 1 + STEPS);
        }
        from_fn(|slab| of_rows.map(|of_row| of_row * of_slabs[slab]))
    }
}
