//! The warp that loads operands.
//!
//! One warp pays the whole latency of every instruction and branch, and a narrow tile's step is only a few hundred cycles
//! long. So a tile's loads are worked out before its first step, and each kind of cluster has a loop of its own.

use super::ring::{Ring, TileInfo};
use super::tiles::{BlockTile, TileSource, Worker};
use super::{BOX, BOX_BYTES, Link, Multicast};
use crate::ptx::*;
use core::array::from_fn;

#[inline(always)]
pub unsafe fn produce<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool, L: Link>(
    link: L,
    mut tiles: impl TileSource,
) {
    let args = link.core().read();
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
        let tile = BlockTile { info: TileInfo { steps, first_slab, rows, ..info }, row, group, k };
        let mut load =
            |multicast| load_tile::<N, A_TRANSPOSED, B_TRANSPOSED, L>(link, &tile, multicast, &mut ring);
        let loaded = match args.multicast {
            Multicast::None => load(Multicast::None),
            Multicast::A => load(Multicast::A),
            Multicast::B => load(Multicast::B),
        };
        if !loaded {
            return;
        }
    }
}

/// A box that this block loads in every step of a tile.
#[derive(Clone, Copy)]
struct BoxLoad {
    /// Boxes that lie wholly outside the result are not loaded. They would only feed sums that are never stored.
    exists: bool,
    /// Its place in a stage: see [`Ring::operand`].
    index: u32,
    map: u64,
    /// Its first row of A, or its first column of B.
    outer: u32,
    group: u32,
}

impl BoxLoad {
    #[inline(always)]
    unsafe fn start<const N: u32>(self, stage: Ring<N>, k: u32, transposed: bool, multicast: bool) {
        let at = if transposed { [self.outer, k, self.group] } else { [k, self.outer, self.group] };
        tma_load_if(self.exists, stage.operand(self.index), self.map, at, stage.full(), multicast);
    }
}

/// Loads all steps of a tile. Returns `false` after a timeout.
#[inline(always)]
unsafe fn load_tile<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool, L: Link>(
    link: L,
    tile: &BlockTile,
    multicast: Multicast,
    ring: &mut Ring<N>,
) -> bool {
    let args = link.core().read();
    let TileInfo { steps, first_slab, rows, .. } = tile.info;
    let a_boxes = rows.div_ceil(BOX);
    let b_boxes = args.slabs.count.saturating_sub(first_slab).min(N / BOX);
    let bytes = a_boxes * args.a_box_bytes + b_boxes * BOX_BYTES;
    griddep_wait();
    let (a_map, row, weight) = link.operands(tile);

    // Of the operand that both blocks need, each loads every other box for both.
    let rank = Worker::of_block(&args).rank;
    let shares_a = multicast == Multicast::A;
    let shares_b = multicast == Multicast::B;
    let a_loads: [BoxLoad; 2] = from_fn(|nth| {
        let half = if shares_a { 2 * nth as u32 + rank } else { nth as u32 };
        BoxLoad { exists: half < a_boxes, index: half, map: a_map, outer: row + half * BOX, group: 0 }
    });
    let b_loads: [BoxLoad; 4] = from_fn(|nth| {
        let slab = if shares_b { 2 * nth as u32 + rank } else { nth as u32 };
        let (part, col) = args.slabs.locate(first_slab + slab);
        BoxLoad {
            exists: slab < b_boxes,
            index: 2 + slab,
            map: link.core().map(1 + part),
            outer: col,
            group: weight,
        }
    });
    let a_count = if shares_a { 1 } else { 2 };
    let b_count = if shares_b { N.div_ceil(2 * BOX) } else { N / BOX };

    let mut arrived_steps = 0;
    for step in 0..steps {
        if L::BRINGS_A && step == arrived_steps {
            let Some(arrived) = link.wait_for_step(tile, step) else { return false };
            arrived_steps = broadcast(arrived);
        }
        if warp_any(!ring.wait_until_empty(&args.gemm.deadline)) {
            return false;
        }
        if elect() {
            let k = tile.k + step * BOX;
            ring.full().arrive_expect_tx(bytes);
            for nth in 0..b_count as usize {
                b_loads[nth].start(*ring, k, B_TRANSPOSED, shares_b);
            }
            for nth in 0..a_count {
                a_loads[nth].start(*ring, k, A_TRANSPOSED, shares_a);
            }
        }
        ring.advance(args.stages);
    }
    true
}
