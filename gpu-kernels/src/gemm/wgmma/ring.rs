//! The ring of stages between the producer and the consumers.

use super::{BOX, BOX_BYTES, CONSUMER_WARPS, CONTROL_OFFSET, TILE_ROWS, stages};
use crate::ptx::*;
use crate::watch::{NO_PEER, Watch};

/// Marks a tile that is not split.
pub const WHOLE: u32 = u32::MAX;

/// What the consumers need to know of a tile. It travels with the tile's first stage.
#[derive(Clone, Copy, Default)]
pub struct Order {
    pub out_row: u32,
    /// How many of the block's rows exist.
    pub rows: u32,
    pub first_slab: u32,
    /// Stages in the tile; 0 after the last tile.
    pub steps: u32,
    /// The block's place among the split tiles, or [`WHOLE`].
    pub split: u32,
    pub share: u32,
}

/// A place in the ring, for tiles `N` columns wide.
#[derive(Clone, Copy, Default)]
pub struct Ring<const N: u32> {
    stage: u32,
    parity: u32,
}

impl<const N: u32> Ring<N> {
    #[inline(always)]
    fn control(self) -> u32 {
        shared() + CONTROL_OFFSET + 64 * self.stage
    }

    /// Completes when the stage's boxes have landed.
    #[inline(always)]
    pub fn full(self) -> Barrier {
        Barrier(self.control() + 32)
    }

    /// Completes when every consumer warp of the cluster is done with the stage.
    #[inline(always)]
    pub fn empty(self) -> Barrier {
        Barrier(self.control() + 40)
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
        shared() + (self.stage * ((TILE_ROWS + N) / BOX) + index) * BOX_BYTES
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.stage += 1;
        if self.stage == stages(N) {
            *self = Self { stage: 0, parity: self.parity ^ 1 };
        }
    }

    #[inline(always)]
    pub unsafe fn wait_until_full(self, watch: &Watch) -> bool {
        watch.until(NO_PEER, || self.full().passed(self.parity))
    }

    #[inline(always)]
    pub unsafe fn wait_until_empty(self, watch: &Watch) -> bool {
        watch.until(NO_PEER, || self.empty().passed(self.parity ^ 1))
    }

    /// The producer calls it on an empty stage, before it arrives at the full barrier.
    #[inline(always)]
    pub unsafe fn post(self, order: Order) {
        store_shared(self.control(), 16, [order.out_row, order.rows, order.first_slab, order.steps]);
        store_shared(self.control() + 16, 8, [order.split, order.share, 0, 0]);
    }

    #[inline(always)]
    pub unsafe fn order(self) -> Order {
        let [out_row, rows, first_slab, steps] = load_shared(self.control()).map(|word| broadcast(word));
        let [split, share, ..] = load_shared(self.control() + 16);
        Order { out_row, rows, first_slab, steps, split: broadcast(split), share: broadcast(share) }
    }
}
