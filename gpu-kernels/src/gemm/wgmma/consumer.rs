//! The consumer warps: the main loop's `wgmma`, with the previous tile's epilogue between its steps. Each warp holds 16
//! rows of the tile.

use super::epilogue::{EpilogueStage, WarpRows};
use super::ping_pong::{start_turns, stop_turns};
use super::product::Product;
use super::ring::{NOT_SPLIT, Ring};
use super::split_k::reduce_split_k;
use super::{BOX, Link};
use crate::fp8::device::{TEAM_BARRIER, TEAM_THREADS};
use crate::ptx::*;

/// How many steps before a tile's end its epilogue prefetches its inputs.
const EXPECT_STEPS: u32 = 2;

#[inline(always)]
pub unsafe fn consume<const N: u32, L: Link, P: Product<N>>(
    link: L,
    warp: u32,
    mut product: P,
    mut epilogue: impl EpilogueStage,
) {
    let args = link.core().read();
    let deadline = args.gemm.deadline;
    // The blocks in which it frees a stage that it is done with.
    let mut blocks = args.multicast.blocks();
    // After a timeout a team's warp frees no more stages. Otherwise the producer could overwrite a tile's info while the team
    // reads it, and its warps would disagree about their steps.
    let wait_for_stage = |ring: Ring<N>, blocks: &mut u32| {
        if !ring.wait_until_full(&deadline) && P::TAKES_TURNS {
            *blocks = 0;
        }
    };
    let mut ring = Ring::<N>::default();
    let mut sums: Accumulators = [0.0; 128];
    if P::TAKES_TURNS {
        start_turns(warp);
    }

    for tiles in 0.. {
        let arrived = ring.wait_until_full(&deadline);
        let info = ring.tile_info();
        // A team gives up as one, or some of its warps would wait for the others for ever.
        let gives_up = if P::TAKES_TURNS {
            sync_named_any::<TEAM_BARRIER, TEAM_THREADS>(!arrived || blocks == 0)
        } else {
            warp_any(!arrived)
        };
        let steps = if gives_up { 0 } else { info.steps };
        let warp_rows = WarpRows::of(&info, warp);
        if !P::DEFERS_EPILOGUE {
            // Otherwise ptxas keeps the last tile's sums through its epilogue, for the paths that skip the steps.
            sums = [0.0; 128];
        }
        if warp / 4 * BOX >= info.rows {
            // The warpgroup has no rows in this tile, so it leaves the tensor cores to the other.
            for _ in 0..steps {
                wait_for_stage(ring, &mut blocks);
                ring.empty().arrive_in_cluster(blocks);
                product.skip_step(warp);
                ring.advance(args.stages);
            }
            sync_warp();
        } else if steps > 0 {
            product.begin(&args, &info, warp, &mut sums);
            let mut previous = ring;
            let expect_step = steps.saturating_sub(EXPECT_STEPS);
            // The steps before this one have nothing to do for the epilogue. A narrow tile's step has time for only one test.
            let mut busy_step = if P::DEFERS_EPILOGUE && !epilogue.is_empty() { 0 } else { expect_step };
            for step in 0..steps {
                wait_for_stage(ring, &mut blocks);
                let release = || previous.empty().arrive_in_cluster(if step > 0 { blocks } else { 0 });
                product.start_step(ring, warp, step, &mut sums, release);
                if step >= busy_step {
                    if step == expect_step {
                        epilogue.expect(warp_rows);
                    }
                    let mask = args.piece_interval_mask;
                    // The second warpgroup's pieces fall half an interval after the first's.
                    if P::DEFERS_EPILOGUE
                        && !epilogue.is_empty()
                        && step & mask == warp / 4 * mask.div_ceil(2)
                    {
                        epilogue.store_piece();
                        if epilogue.is_empty() {
                            link.stored(warp, tiles);
                            busy_step = expect_step;
                        }
                    }
                }
                previous = ring;
                ring.advance(args.stages);
            }
            product.finish(&mut sums);
            previous.empty().arrive_in_cluster(blocks);
        }
        if steps == 0 {
            if P::TAKES_TURNS {
                stop_turns(warp);
            }
            if P::DEFERS_EPILOGUE {
                // A link's kernel ends when its transfers do, and gains nothing from a burst.
                if !L::USES_IDLE_WARPS {
                    epilogue.store_in_one_burst();
                }
                epilogue.store_rest();
            }
            return link.stored(warp, tiles);
        }
        if P::DEFERS_EPILOGUE {
            epilogue.store_rest();
        }
        link.stored(warp, tiles);

        // A link's tiles are whole, which spares its kernel this path.
        let is_split = !L::USES_IDLE_WARPS && const { L::QUANTIZES.is_none() } && info.split != NOT_SPLIT;
        let complete =
            warp_rows.rows > 0 && (!is_split || reduce_split_k::<N>(&args.gemm, &info, warp, &mut sums));
        epilogue.fill(warp_rows, &sums, complete);
        if !P::DEFERS_EPILOGUE {
            epilogue.store_in_one_burst();
        }
        // A link that sends the results is idle until the first tile has been stored.
        if !P::DEFERS_EPILOGUE || (L::SENDS_RESULTS && tiles == 0) {
            epilogue.store_rest();
            link.stored(warp, tiles + 1);
        }
    }
}
