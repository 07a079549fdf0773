//! The warp that loads operands.

use super::ring::{Ring, TileInfo};
use super::tiles::{BlockTile, TileSource, Worker};
use super::{BOX, BOX_BYTES, Link, Multicast};
use crate::ptx::*;

#[inline(always)]
pub unsafe fn produce<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool, L: Link>(
    link: L,
    mut tiles: impl TileSource,
) {
    let parameter = link.core();
    let args = link.core().read();
    let rank = Worker::of_block(&args).rank;
    let mut ring = Ring::<N>::default();
    for nth in opaque(0).. {
        let BlockTile { info, row, group, k } = tiles.next(link, nth);
        if warp_any(!ring.wait_until_empty(&args.gemm.deadline)) {
            return;
        }
        if lane() == 0 {
            ring.write_tile_info(info);
        }
        sync_warp();
        let TileInfo { steps, first_slab, rows, .. } = info;
        let [steps, first_slab, rows, row, group, k] =
            [steps, first_slab, rows, row, group, k].map(|value| broadcast(value));
        if steps == 0 {
            if elect() {
                ring.full().arrive_expect_tx(0);
            }
            return;
        }
        let slabs = [0, 1, 2, 3].map(|slab| args.slabs.locate(first_slab + slab));
        // Boxes that lie wholly outside the result are not loaded. They would only feed sums that are never stored.
        let b_boxes = args.slabs.count.saturating_sub(first_slab).min(N / BOX);
        let a_boxes = rows.div_ceil(BOX);
        griddep_wait();
        let block_tile = BlockTile { info: TileInfo { rows, ..info }, row, group, k };
        let (a_map, row, weight) = link.operands(&block_tile);
        let mut arrived_steps = 0;
        for step in 0..steps {
            if L::BRINGS_A && step == arrived_steps {
                let Some(arrived) = link.wait_for_step(&block_tile, step) else { return };
                arrived_steps = broadcast(arrived);
            }
            if warp_any(!ring.wait_until_empty(&args.gemm.deadline)) {
                return;
            }
            let at = |transposed, outer, group| {
                if transposed { [outer, k + step * BOX, group] } else { [k + step * BOX, outer, group] }
            };
            let multicast_a = args.multicast == Multicast::A;
            let multicast_b = args.multicast == Multicast::B;
            if elect() {
                ring.full().arrive_expect_tx(a_boxes * args.a_box_bytes + b_boxes * BOX_BYTES);
                // Of the operand that both blocks need, each loads every other box for both.
                for slab in 0..N / BOX {
                    let (part, col) = slabs[slab as usize];
                    if slab < b_boxes && (!multicast_b || slab % 2 == rank) {
                        tma_load(
                            ring.operand(2 + slab),
                            parameter.map(1 + part),
                            at(B_TRANSPOSED, col, weight),
                            ring.full(),
                            multicast_b,
                        );
                    }
                }
                for half in 0..2 {
                    if half < a_boxes && (!multicast_a || half == rank) {
                        tma_load(
                            ring.operand(half),
                            a_map,
                            at(A_TRANSPOSED, row + half * BOX, 0),
                            ring.full(),
                            multicast_a,
                        );
                    }
                }
            }
            ring.advance(args.stages);
        }
    }
}
