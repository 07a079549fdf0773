//! The warp that walks the schedule and loads operands. Each of its first lanes has one box of every stage.

use super::ring::{Order, Ring, WHOLE};
use super::{BOX, BOX_BYTES, HopperGemm, Pairing, TILE_ROWS};
use crate::gemm::schedule::{Tile, Walk};
use crate::ptx::*;

/// What a block makes of its cluster's tile: its first row of A, and its consumers' order.
#[inline(always)]
fn own_part<const N: u32>(tile: &Tile, pairing: Pairing, rank: u32) -> (u32, Order) {
    let down = if pairing == Pairing::Stacked { rank * TILE_ROWS } else { 0 };
    let column = if pairing == Pairing::Abreast { 2 * tile.column + rank } else { tile.column };
    let (split, share) =
        tile.share.map_or((WHOLE, 0), |(split, share)| (split * pairing.blocks() + rank, share));
    let order = Order {
        out_row: tile.out_row + down,
        rows: tile.rows.saturating_sub(down).min(TILE_ROWS),
        first_slab: column * (N / BOX),
        steps: (tile.k_end - tile.k_start).div_ceil(BOX).max(1),
        split,
        share,
    };
    (tile.row + down, order)
}

#[inline(always)]
pub unsafe fn produce<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
    parameter: Parameter<HopperGemm>,
) {
    let args = parameter.read();
    let watch = args.gemm.watch;
    let pair_log2 = args.pairing.blocks() - 1;
    let rank = block() & pair_log2;
    let (mut ring, mut walk, mut unit) = (Ring::<N>::default(), Walk::default(), block() >> pair_log2);

    let is_a = lane() < 2;
    let exists = if is_a { lane() * BOX_BYTES < args.a_bytes } else { lane() < 2 + N / BOX };
    // Of the operand that both blocks need, each loads every other box for both.
    let for_both = args.pairing == if is_a { Pairing::Abreast } else { Pairing::Stacked };
    let loads = exists && (!for_both || lane() % 2 == rank);

    while let Some(tile) = parameter.afresh().read().gemm.schedule.next(unit, &mut walk) {
        let (row, order) = own_part::<N>(&tile, args.pairing, rank);
        let (map, outer, group) = if is_a {
            (0, row + lane() * BOX, 0)
        } else {
            let (part, col) = args.slabs.locate(order.first_slab + lane() - 2);
            (1 + part, col, tile.weight)
        };
        // An empty sum takes one step outside the operands, where TMA reads zeros.
        let mut k = if tile.k_start < tile.k_end { tile.k_start } else { args.gemm.schedule.k };

        let mut arrived = ring.wait_until_empty(&watch);
        if lane() == 0 {
            ring.post(order);
        }
        for left in (0..order.steps).rev() {
            if warp_any(!arrived) {
                return;
            }
            if lane() == 0 {
                ring.full().arrive_expecting(args.a_bytes + N / BOX * BOX_BYTES);
            }
            if loads {
                let transposed = if is_a { A_TRANSPOSED } else { B_TRANSPOSED };
                let at = if transposed { [outer, k, group] } else { [k, outer, group] };
                load_box(ring.operand(lane()), parameter.map(map), at, ring.full(), for_both);
            }
            sync_warp();
            ring.advance();
            k += BOX;
            arrived = left == 0 || ring.wait_until_empty(&watch);
        }
        unit += blocks() >> pair_log2;
    }
    if lane() == 0 && ring.wait_until_empty(&watch) {
        ring.post(Order { out_row: 0, rows: 0, first_slab: 0, steps: 0, split: WHOLE, share: 0 });
        ring.full().arrive_expecting(0);
    }
}
