//! FP8's scales, on their way through the ring.
//!
//! Every fourth stage of a tile carries the scales of four steps. So they are fetched as far ahead as the operands, and no
//! consumer waits for global memory.

use super::ring::Ring;
use super::tiles::BlockTile;
use super::{BOX, BOX_BYTES, FP8_STAGES, FP8_TILE_COLUMNS, GemmScales, TILE_ROWS, WgmmaArgs};
use crate::element::{F32, Scalar};
use crate::fp8::Quantized;
use crate::ptx::*;
use core::mem::offset_of;

/// The steps whose scales travel together. Each of the four threads that share a row of the tile takes one of them.
pub const STEPS: u32 = 4;

/// A stage's scales have a row for each of the tile's rows of A, and then one for each of its slabs of B.
const ROWS: u32 = TILE_ROWS + FP8_TILE_COLUMNS / BOX;

/// The address of a row's scale that this lane takes. The stages' scales lie after their operands.
#[inline(always)]
pub fn scale_of_lane(stage: u32, row: u32) -> u32 {
    const OFFSET: u32 = FP8_STAGES * (TILE_ROWS + FP8_TILE_COLUMNS) / BOX * BOX_BYTES;
    shared() + OFFSET + 4 * ((stage * ROWS + row) * STEPS + lane() % STEPS)
}

/// What the producer loads into a stage beside A and B.
pub trait StageExtras<const N: u32>: Copy {
    /// The whole warp calls it on an empty stage, before it arrives at the full barrier.
    #[inline(always)]
    unsafe fn load(self, _args: &WgmmaArgs, _tile: &BlockTile, _step: u32, _stage: Ring<N>) {}
}

/// bf16 has none.
impl<const N: u32> StageExtras<N> for () {}

impl StageExtras<FP8_TILE_COLUMNS> for KernelParam<GemmScales> {
    #[inline(always)]
    unsafe fn load(self, args: &WgmmaArgs, tile: &BlockTile, step: u32, stage: Ring<FP8_TILE_COLUMNS>) {
        const ROWS_AT_ONCE: u32 = 32 / STEPS;
        if !step.is_multiple_of(STEPS) || tile.info.rows == 0 {
            return;
        }
        let scales = self.reload();
        let column = tile.k / BOX + step + lane() % STEPS;
        let first_of = |operand: &Quantized, row: u32| {
            let column = column.min(operand.scales.cols as u32 - 1);
            F32::at(&operand.scales, operand.scale_row(row.into()), column.into())
        };

        let GemmScales { a, own_rows: [own_start, own_end], own_offset, .. } = scales.read();
        let is_own = (own_start..own_end).contains(&tile.row);
        let first = first_of(&a, tile.row).wrapping_add(if is_own { own_offset } else { 0 });
        // A tile never crosses a block of rows that share a scale.
        let stride = if a.shared_rows_log2() == 0 { a.scales.stride as u32 } else { 0 };
        for pass in 0..TILE_ROWS / ROWS_AT_ONCE {
            let row = ROWS_AT_ONCE * pass + lane() / STEPS;
            let offset = 4 * u64::from(row.min(tile.info.rows - 1)) * u64::from(stride);
            cp_async_word_or_zero(true, scale_of_lane(stage.index(), row), first + offset);
        }

        let slab = lane() / STEPS;
        if slab < FP8_TILE_COLUMNS / BOX {
            let (part, col) = args.slabs.locate(tile.info.first_slab + slab);
            let b = scales.element::<Quantized>(offset_of!(GemmScales, parts), part).read();
            cp_async_word_or_zero(true, scale_of_lane(stage.index(), TILE_ROWS + slab), first_of(&b, col));
        }
        stage.full().expect_cp_async();
        sync_warp();
    }
}
