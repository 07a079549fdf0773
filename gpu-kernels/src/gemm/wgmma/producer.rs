//! The warp that walks the schedule and loads operands.

use super::ring::{Order, Ring, WHOLE};
use super::{BOX, BOX_BYTES, HopperGemm, Link, Pairing, TILE_ROWS};
use crate::gemm::schedule::{Tile, Walk};
use crate::ptx::*;

/// What a block makes of its cluster's tile. It has no steps past the last tile.
#[derive(Clone, Copy, Default)]
pub struct Job {
    pub order: Order,
    /// Its first row of A, its tile's [`Tile::weight`], and where its sums start.
    pub row: u32,
    pub group: u32,
    k: u32,
}

impl Job {
    #[inline(always)]
    pub fn new<const N: u32>(args: &HopperGemm, tile: Tile, rank: u32) -> Self {
        let down = if args.pairing == Pairing::Stacked { rank * TILE_ROWS } else { 0 };
        let column = if args.pairing == Pairing::Abreast { 2 * tile.column + rank } else { tile.column };
        let (split, share) =
            tile.share.map_or((WHOLE, 0), |(split, share)| (split * args.pairing.blocks() + rank, share));
        let order = Order {
            out_row: tile.out_row + down,
            rows: tile.rows.saturating_sub(down).min(TILE_ROWS),
            first_slab: column * (N / BOX),
            steps: (tile.k_end - tile.k_start).div_ceil(BOX).max(1),
            split,
            share,
        };
        // An empty sum takes one step outside the operands, where TMA reads zeros.
        let k = if tile.k_start < tile.k_end { tile.k_start } else { args.gemm.schedule.k };
        Self { order, row: tile.row + down, group: tile.weight, k }
    }
}

#[inline(always)]
pub unsafe fn produce<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(link: impl Link) {
    let (parameter, args) = (link.core(), link.core().read());
    let pair_log2 = args.pairing.blocks() - 1;
    let (rank, workers) = (block() & pair_log2, blocks() >> pair_log2);
    let (mut ring, mut walk) = (Ring::<N>::default(), Walk::default());
    if args.gemm.schedule.counts != 0 {
        follow_previous_kernel();
    }
    // Working out a tile takes longer than a step, so the lanes work out 32 at once.
    let mut unit = (block() >> pair_log2) + lane() * workers;
    loop {
        let tile = link.tile(unit, &mut walk);
        let job = tile.map_or(Job::default(), |tile| Job::new::<N>(&args, tile, rank));
        follow_previous_kernel();
        for turn in opaque(0)..32 {
            let arrived = ring.wait_until_empty(&args.gemm.watch);
            if warp_any(!arrived) {
                return;
            }
            if lane() == turn {
                ring.post(job.order);
            }
            sync_warp();
            let own = [job.order.steps, job.order.first_slab, job.row, job.group, job.k];
            let [steps, first_slab, row, group, k] = own.map(|value| broadcast(from_lane(turn, value)));
            if steps == 0 {
                if elect() {
                    ring.full().arrive_expecting(0);
                }
                return;
            }
            let Some((a_map, row, weight)) = link.operands(&Job { row, group, ..Job::default() }) else {
                return;
            };
            let slabs = [0, 1, 2, 3].map(|slab| args.slabs.locate(first_slab + slab));
            for step in 0..steps {
                if warp_any(!ring.wait_until_empty(&args.gemm.watch)) {
                    return;
                }
                let at = |transposed, outer, group| {
                    if transposed { [outer, k + step * BOX, group] } else { [k + step * BOX, outer, group] }
                };
                let (shares_a, shares_b) =
                    (args.pairing == Pairing::Abreast, args.pairing == Pairing::Stacked);
                if elect() {
                    ring.full().arrive_expecting(args.a_bytes + N / BOX * BOX_BYTES);
                    // Of the operand that both blocks need, each loads every other box for both.
                    for slab in 0..N / BOX {
                        let (part, col) = slabs[slab as usize];
                        if !shares_b || slab % 2 == rank {
                            load_box(
                                ring.operand(2 + slab),
                                parameter.map(1 + part),
                                at(B_TRANSPOSED, col, weight),
                                ring.full(),
                                shares_b,
                            );
                        }
                    }
                    for half in 0..2 {
                        if half * BOX_BYTES < args.a_bytes && (!shares_a || half == rank) {
                            load_box(
                                ring.operand(half),
                                a_map,
                                at(A_TRANSPOSED, row + half * BOX, 0),
                                ring.full(),
                                shares_a,
                            );
                        }
                    }
                }
                ring.advance();
            }
        }
        unit += 32 * workers;
    }
}
