//! The ring of stages between the producer and the consumers.

use super::{BOX, BOX_BYTES, CONSUMER_WARPS, CONTROL_OFFSET, TILE_ROWS};
use crate::deadline::{Deadline, NO_PEER};
use crate::ptx::*;

/// Marks a tile that is not split.
pub const NOT_SPLIT: u32 = u32::MAX;

/// What the consumers need to know of a tile. It travels with the tile's first stage.
#[derive(Clone, Copy, Default)]
pub struct TileInfo {
    pub out_row: u32,
    /// How many of the block's rows exist.
    pub rows: u32,
    pub first_slab: u32,
    /// Stages in the tile; 0 after the last tile.
    pub steps: u32,
    /// The block's place among the split tiles, or [`NOT_SPLIT`].
    pub split: u32,
    pub k_split: u32,
}

/// A place in the ring, for tiles `N` columns wide.
#[derive(Clone, Copy, Default)]
pub struct Ring<const N: u32> {
    stage: u32,
    parity: u32,
}

impl<const N: u32> Ring<N> {
    pub const STAGE_BYTES: u32 = (TILE_ROWS + N) / BOX * BOX_BYTES;

    #[inline(always)]
    pub fn stage(self) -> u32 {
        self.stage
    }

    #[inline(always)]
    fn control(self) -> u32 {
        shared() + CONTROL_OFFSET + 64 * self.stage
    }

    /// Completes when the stage's boxes have landed.
    #[inline(always)]
    pub fn full(self) -> MBarrier {
        MBarrier(self.control() + 32)
    }

    /// Completes when every consumer warp of the cluster is done with the stage.
    #[inline(always)]
    pub fn empty(self) -> MBarrier {
        MBarrier(self.control() + 40)
    }

    #[inline(always)]
    pub unsafe fn init(stage: u32, blocks: u32) {
        let ring = Self { stage, parity: 0 };
        ring.full().init(1);
        ring.empty().init(CONSUMER_WARPS * blocks);
    }

    /// One of the stage's boxes: two of A, then those of B.
    #[inline(always)]
    pub fn operand(self, index: u32) -> u32 {
        shared() + self.stage * Self::STAGE_BYTES + index * BOX_BYTES
    }

    #[inline(always)]
    pub fn advance(&mut self, stages: u32) {
        self.stage += 1;
        if self.stage == stages {
            *self = Self { stage: 0, parity: self.parity ^ 1 };
        }
    }

    #[inline(always)]
    pub unsafe fn wait_until_full(self, deadline: &Deadline) -> bool {
        deadline.wait_until(NO_PEER, || self.full().try_wait(self.parity))
    }

    #[inline(always)]
    pub unsafe fn wait_until_empty(self, deadline: &Deadline) -> bool {
        deadline.wait_until(NO_PEER, || self.empty().try_wait(self.parity ^ 1))
    }

    /// The producer calls it on an empty stage, before it arrives at the full barrier.
    #[inline(always)]
    pub unsafe fn write_tile_info(self, info: TileInfo) {
        store_shared(self.control(), 16, [info.out_row, info.rows, info.first_slab, info.steps]);
        store_shared(self.control() + 16, 8, [info.split, info.k_split, 0, 0]);
    }

    #[inline(always)]
    pub unsafe fn tile_info(self) -> TileInfo {
        let [out_row, rows, first_slab, steps] = load_shared(self.control()).map(|word| broadcast(word));
        let [split, k_split, ..] = load_shared(self.control() + 16);
        TileInfo { out_row, rows, first_slab, steps, split: broadcast(split), k_split: broadcast(k_split) }
    }
}
