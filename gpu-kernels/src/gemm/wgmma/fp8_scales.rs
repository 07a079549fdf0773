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
const ROWS: u32 = 16;
const SCALES: u32 = ROWS + 4;
const STEP_BYTES: u32 = 4 * SCALES;

/// Each of those comes from one row of a matrix of scales. A table after the first chunk has 16 bytes for each: that row's
/// address at the tile's first step, and the last step that has a column of its own.
const TABLE_OFFSET: u32 = STEPS * STEP_BYTES;
const _: () = assert!(TABLE_OFFSET + 16 * SCALES <= AREA_BYTES);

/// A warp's scales for one tile, which is `N` columns wide. The whole warp calls each method.
#[derive(Clone, Copy)]
pub struct WarpScales<const N: u32> {
    parameter: KernelParam<GemmScales>,
    warp: u32,
    steps: u32,
}

impl<const N: u32> WarpScales<N> {
    #[inline(always)]
    pub fn new(parameter: KernelParam<GemmScales>) -> Self {
        Self { parameter, warp: 0, steps: 0 }
    }

    /// Starts on a tile in which the warpgroup has rows. Each lane fills one entry of the table.
    #[inline(always)]
    pub unsafe fn begin(&mut self, args: &WgmmaArgs, info: &TileInfo, warp: u32) {
        let TileInfo { out_row, rows, first_slab, steps, split, k_split } = *info;
        *self = Self { warp, steps, ..*self };
        let parameter = self.parameter.reload();
        let GemmScales { own_rows: [own_start, own_end], own_offset, .. } = parameter.read();
        let entry = computed_here(lane()).min(SCALES - 1);
        let is_of_a = entry < ROWS;
        let (part, col) = args.slabs.locate(first_slab + entry % ROWS);
        let a_row = out_row + (ROWS * warp + entry / 2 + entry % 2 * 8).min(rows - 1);
        let (index, row) = if is_of_a { (0, a_row) } else { (1 + part, col) };
        const { assert!(offset_of!(GemmScales, parts) == size_of::<Quantized>()) };
        let operand = parameter.element::<Quantized>(0, index).read();

        let first_k = if split == NOT_SPLIT { 0 } else { args.gemm.schedule.k_range_of_split(k_split).0 };
        let last_column = operand.scales.cols as u32 - 1;
        let first_column = (first_k / BOX).min(last_column);
        let is_own = is_of_a && (own_start..own_end).contains(&out_row);
        let address = F32::at(&operand.scales, operand.scale_row(row.into()), first_column.into())
            .wrapping_add(if is_own { own_offset } else { 0 });
        let words = [address as u32, (address >> 32) as u32, last_column - first_column, 0];
        store_shared(self.table() + 16 * entry, 16, words);
        sync_warp();
        self.fetch(0);
    }

    #[inline(always)]
    fn table(&self) -> u32 {
        self.place(0) + TABLE_OFFSET
    }

    /// Where a step's scales are. Chunks take turns in two buffers. A narrow tile has those after the ring, and a wide one in
    /// the epilogue's areas, which it uses only between tiles.
    #[inline(always)]
    fn place(&self, step: u32) -> u32 {
        let nth = step / STEPS % 2;
        let after_ring = shared() + fp8_stages(N) * (TILE_ROWS + N) / BOX * BOX_BYTES;
        let buffer =
            if N == 256 { area(self.warp, nth) } else { after_ring + (2 * self.warp + nth) * AREA_BYTES };
        buffer + step % STEPS * STEP_BYTES
    }

    /// Starts copying the chunk that begins with this step.
    #[inline(always)]
    unsafe fn fetch(&self, first_step: u32) {
        let lane = computed_here(lane());
        let step = first_step + lane % STEPS;
        let half = lane / STEPS;
        // A copy holds up the loads that follow it, so the table is read in batches, as large as the registers allow.
        const BATCH: u32 = 5;
        let pairs = (ROWS + N / BOX) / 2;
        for first in (0..pairs).step_by(BATCH as usize) {
            let scale = |nth: u32| 2 * (first + nth) + half;
            let entries: [Raw; BATCH as usize] =
                from_fn(|nth| load_shared(self.table() + 16 * scale(nth as u32)));
            for nth in 0..BATCH.min(pairs - first) {
                let [low, high, last_step, _] = entries[nth as usize];
                let from = join_words(low, high) + 4 * u64::from(step.min(last_step));
                cp_async_word_or_zero(true, self.place(step) + 4 * scale(nth), from);
            }
        }
        cp_async_commit();
    }

    /// What a step's result is to be multiplied by, for each of the tile's slabs and each of the thread's rows.
    #[inline(always)]
    pub unsafe fn factors(&self, step: u32) -> [[f32; 2]; 4] {
        if step.is_multiple_of(STEPS) {
            cp_async_wait::<0>();
            sync_warp();
        }
        let of_rows = load_shared_pair(self.place(step) + lane() / 4 * 8).map(f32::from_bits);
        let of_slabs = load_shared(self.place(step) + 4 * ROWS).map(f32::from_bits);
        // This branch also keeps ptxas from moving the wait for the tensor cores above those loads.
        if step % STEPS == 1 && step - 1 + STEPS < self.steps {
            self.fetch(step - 1 + STEPS);
        }
        from_fn(|slab| of_rows.map(|of_row| of_row * of_slabs[slab]))
    }
}
