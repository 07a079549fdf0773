//! The tile scheduler: dynamic for plain GEMMs, and static for fused ones.
//!
//! A plain GEMM's clusters *claim* their units from a counter as they go. So one that starts late, because another kernel
//! holds its multiprocessors, leaves its share to the others. A link's units are *dealt* in advance, because its own warps
//! must know them. A unit's result does not depend on who computes it.

use super::ring::{NOT_SPLIT, TileInfo};
use super::{BOX, Link, MAILBOX_OFFSET, Multicast, WgmmaArgs};
use crate::deadline::NO_PEER;
use crate::gemm::schedule::{GroupCursor, Tile};
use crate::ptx::*;

/// What a block makes of its cluster's tile. It has no steps past the last tile.
#[derive(Clone, Copy, Default)]
pub struct BlockTile {
    pub info: TileInfo,
    /// Its first row of A, its tile's [`Tile::weight`], and where its sums start.
    pub row: u32,
    pub group: u32,
    pub k: u32,
}

impl BlockTile {
    #[inline(always)]
    pub fn new(args: &WgmmaArgs, tile: Tile, rank: u32) -> Self {
        let down = if args.multicast == Multicast::B { rank * args.tile_rows } else { 0 };
        let column = if args.multicast == Multicast::A { 2 * tile.column + rank } else { tile.column };
        let (split, k_split) = tile
            .k_split
            .map_or((NOT_SPLIT, 0), |(split, k_split)| (split * args.multicast.blocks() + rank, k_split));
        let info = TileInfo {
            out_row: tile.out_row + down,
            rows: tile.rows.saturating_sub(down).min(args.tile_rows),
            first_slab: column * (args.tile_columns / BOX),
            steps: (tile.k_end - tile.k_start).div_ceil(BOX).max(1),
            split,
            k_split,
        };
        // An empty sum takes one step outside the operands, where TMA reads zeros.
        let k = if tile.k_start < tile.k_end { tile.k_start } else { args.gemm.schedule.k };
        Self { info, row: tile.row + down, group: tile.weight, k }
    }

    /// The tile of the cluster's block `rank` in a unit.
    #[inline(always)]
    unsafe fn of_unit(link: impl Link, unit: u32, rank: u32, cursor: &mut GroupCursor) -> Self {
        link.tile(unit, cursor).map_or(Self::default(), |tile| Self::new(&link.core().read(), tile, rank))
    }

    #[inline(always)]
    fn words(self) -> [Raw; 3] {
        let TileInfo { out_row, rows, first_slab, steps, split, k_split } = self.info;
        [[out_row, rows, first_slab, steps], [split, k_split, 0, 0], [self.row, self.group, self.k, 0]]
    }

    #[inline(always)]
    fn from_words(words: [Raw; 3]) -> Self {
        let [[out_row, rows, first_slab, steps], [split, k_split, ..], [row, group, k, _]] = words;
        Self { info: TileInfo { out_row, rows, first_slab, steps, split, k_split }, row, group, k }
    }

    #[inline(always)]
    fn map(self, change: impl Fn(u32) -> u32) -> Self {
        let [a, b, c] = self.words();
        let three = |[x, y, z, _]: Raw| [change(x), change(y), change(z), 0];
        Self::from_words([a.map(&change), [change(b[0]), change(b[1]), 0, 0], three(c)])
    }
}

/// A block's place in the grid.
#[derive(Clone, Copy)]
pub struct Worker {
    /// Its cluster's number, and the number of clusters.
    index: u32,
    count: u32,
    /// Its place in the cluster.
    pub rank: u32,
}

impl Worker {
    #[inline(always)]
    pub unsafe fn of_block(args: &WgmmaArgs) -> Self {
        let pair_log2 = args.multicast.blocks() - 1;
        Self { index: block() >> pair_log2, count: blocks() >> pair_log2, rank: block() & pair_log2 }
    }
}

/// Gives the producer its tiles.
pub trait TileSource {
    /// The block's `nth` tile, in every lane. The first call also waits for the cluster's set-up.
    unsafe fn next(&mut self, link: impl Link, nth: u32) -> BlockTile;
}

/// Worker `w` of `W` takes units `w`, `w + W` and so on.
#[derive(Default)]
pub struct Dealt {
    /// Working out a tile takes longer than a step, so the lanes work out 32 at once.
    of_lane: BlockTile,
}

impl TileSource for Dealt {
    #[inline(always)]
    unsafe fn next(&mut self, link: impl Link, nth: u32) -> BlockTile {
        if nth.is_multiple_of(32) {
            let worker = Worker::of_block(&link.core().read());
            let unit = worker.index + (nth + lane()) * worker.count;
            self.of_lane = BlockTile::of_unit(link, unit, worker.rank, &mut GroupCursor::default());
            if warp_any(nth == 0) {
                cluster_wait();
            }
        }
        self.of_lane.map(|word| shuffle(nth % 32, word))
    }
}

/// A worker starts with the unit of its own number, and finds the next ones in its [`Mailbox`].
#[derive(Default)]
pub struct Claimed {
    parity: u32,
}

impl TileSource for Claimed {
    #[inline(always)]
    unsafe fn next(&mut self, link: impl Link, nth: u32) -> BlockTile {
        let args = link.core().read();
        if nth == 0 {
            if args.gemm.schedule.counts != 0 {
                griddep_wait();
            }
            let worker = Worker::of_block(&args);
            let first = BlockTile::of_unit(link, worker.index, worker.rank, &mut GroupCursor::default());
            cluster_wait();
            // A block with no tile still takes its message, which must not arrive after it has gone.
            if warp_any(first.info.steps > 0) {
                return first;
            }
        }
        if args.claims == 0 {
            return BlockTile::default();
        }
        if warp_any(!args.gemm.deadline.wait_until(NO_PEER, || Mailbox::posted().try_wait(self.parity))) {
            return BlockTile::default();
        }
        self.parity ^= 1;
        let tile = BlockTile::from_words([0, 1, 2].map(|index| load_shared(Mailbox::slot() + 16 * index)));
        sync_warp();
        Mailbox::taken().arrive_in_cluster(1);
        tile
    }
}

/// Room for a block's next tile. A warp of the cluster's first block fills both blocks' mailboxes.
pub struct Mailbox;

impl Mailbox {
    const BYTES: u32 = 48;

    #[inline(always)]
    fn slot() -> u32 {
        shared() + MAILBOX_OFFSET
    }

    /// Completes when a tile is in the slot.
    #[inline(always)]
    fn posted() -> MBarrier {
        MBarrier(Self::slot() + Self::BYTES)
    }

    /// In the first block, it completes when every producer of the cluster has read its slot.
    #[inline(always)]
    fn taken() -> MBarrier {
        MBarrier(Self::slot() + Self::BYTES + 8)
    }

    #[inline(always)]
    pub unsafe fn init(blocks: u32) {
        Self::posted().init(1);
        Self::taken().init(blocks);
    }

    /// Claims units until none is left, each while the producers load the one before. The whole warp calls it.
    #[inline(always)]
    pub unsafe fn fill(link: impl Link) {
        let args = link.core().read();
        let worker = Worker::of_block(&args);
        if worker.rank != 0 || args.claims == 0 {
            return;
        }
        griddep_wait();
        let mut cursor = GroupCursor::default();
        let mut parity = 0;
        loop {
            let ticket = broadcast(if lane() == 0 { atomic_add_one(args.claims) } else { 0 });
            let tile = BlockTile::of_unit(link, worker.count + ticket, lane() % 2, &mut cursor);
            let words = tile.words();
            if lane() == 0 {
                (0..3).for_each(|index| store_shared(Self::slot() + 16 * index, 16, words[index as usize]));
                Self::posted().arrive_if(true);
            } else if lane() < args.multicast.blocks() {
                Self::posted().send_to_block(1, Self::slot(), words);
            }
            if warp_any(tile.info.steps == 0) {
                // Each worker draws one ticket too many, and the one that draws the last clears the counter.
                if lane() == 0 && ticket + 1 == cursor.units_passed().max(worker.count) {
                    store_u32(args.claims, 0);
                }
                return;
            }
            if warp_any(!args.gemm.deadline.wait_until(NO_PEER, || Self::taken().try_wait(parity))) {
                return;
            }
            parity ^= 1;
        }
    }
}
