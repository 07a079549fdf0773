//! The consumer warps: the main loop's `wgmma`, with the previous tile's epilogue between its steps. Each warp holds 16
//! rows of the tile.

use super::epilogue::{EpilogueStage, WarpRows};
use super::ring::{NOT_SPLIT, Ring, TileInfo};
use super::{BOX_BYTES, CONSUMER_WARPS, Link};
use crate::gemm::GemmArgs;
use crate::matrix::DType;
use crate::ptx::*;

/// Describes the `slice`th 16 steps along `k` of swizzled boxes that start at `address`.
#[inline(always)]
fn descriptor(address: u32, transposed: bool, slice: u32) -> u64 {
    const SWIZZLE_128: u64 = 1 << 62;
    const EIGHT_ROWS: u64 = (1024 / 16) << 32;
    const NEXT_BOX: u32 = (BOX_BYTES / 16) << 16;
    let start = (address & 0x3ffff) / 16 + slice * if transposed { 16 * 128 / 16 } else { 32 / 16 };
    SWIZZLE_128 | EIGHT_ROWS | u64::from(start + NEXT_BOX)
}

#[inline(always)]
pub unsafe fn consume<const N: u32, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool, L: Link>(
    link: L,
    warp: u32,
) {
    let parameter = link.core();
    let args = link.core().read();
    let deadline = args.gemm.deadline;
    let blocks = args.multicast.blocks();
    let mut ring = Ring::<N>::default();
    let mut epilogue = EpilogueStage::<N>::new(parameter, warp);
    let mut sums: Accumulators = [0.0; 128];

    for tiles in 0.. {
        let arrived = ring.wait_until_full(&deadline);
        let info = ring.tile_info();
        let steps = if warp_any(!arrived) { 0 } else { info.steps };
        let warp_rows = WarpRows::of(&info, warp);
        if steps > 0 {
            warp_rows.prefetch_inputs(parameter.reload(), 0);
            let mut previous = ring;
            for step in 0..steps {
                ring.wait_until_full(&deadline);
                wgmma_fence();
                for slice in 0..4 {
                    let a = descriptor(ring.operand(warp / 4), A_TRANSPOSED, slice);
                    let b = descriptor(ring.operand(2), B_TRANSPOSED, slice);
                    wgmma::<N, A_TRANSPOSED, B_TRANSPOSED>(
                        &mut sums,
                        a,
                        b,
                        if slice == 0 { step } else { 1 },
                    );
                }
                wgmma_commit_and_wait_for_previous();
                previous.empty().arrive_in_cluster(if step > 0 { blocks } else { 0 });
                previous = ring;
                ring.advance();
                let mask = args.piece_interval_mask;
                // The second warpgroup's pieces fall half an interval after the first's.
                if !epilogue.is_empty() && step & mask == warp / 4 * mask.div_ceil(2) {
                    epilogue.store_piece();
                    if epilogue.is_empty() {
                        link.stored(warp, tiles);
                    }
                }
            }
            wgmma_wait_all::<N>(&mut sums);
            previous.empty().arrive_in_cluster(blocks);
        }
        while !epilogue.is_empty() {
            epilogue.store_piece();
        }
        link.stored(warp, tiles);
        if steps == 0 {
            return;
        }

        // A link's tiles are whole and in bf16, which spares its kernel these paths.
        let is_split = !L::USES_IDLE_WARPS && info.split != NOT_SPLIT;
        let is_f32 = !L::USES_IDLE_WARPS && args.gemm.parts[0].output.out.dtype == DType::F32;
        let complete =
            warp_rows.rows > 0 && (!is_split || reduce_split_k::<N>(&args.gemm, &info, warp, &mut sums));
        if complete && is_f32 {
            warp_rows.write_f32::<N>(parameter, &sums);
        }
        epilogue.fill(warp_rows, &sums, complete && !is_f32);
    }
}

/// Stores this warp's partial sums of a split-K tile. The last warp to do so gets the whole sums, and `true`.
#[inline(always)]
unsafe fn reduce_split_k<const N: u32>(
    gemm: &GemmArgs,
    info: &TileInfo,
    warp: u32,
    sums: &mut Accumulators,
) -> bool {
    let counter = info.split * CONSUMER_WARPS + warp;
    let k_splits = gemm.schedule.k_splits;
    let partial = |k_split: u32, vector: usize| {
        gemm.scratch.partials
            + u64::from((counter * k_splits + k_split) * 16 * N * 4 + lane() * 16)
            + 512 * vector as u64
    };
    for vector in 0..N as usize / 8 {
        store(partial(info.k_split, vector), 16, core::array::from_fn(|i| sums[4 * vector + i].to_bits()));
    }
    if !gemm.scratch.warp_is_last(counter, k_splits) {
        return false;
    }
    // Two partial sums add up alike in either order, so this warp's can stay where it is.
    if k_splits > 2 {
        *sums = [0.0; 128];
    }
    for k_split in (0..k_splits).filter(|&k_split| k_splits > 2 || k_split != info.k_split) {
        for batch in 0..N as usize / 64 {
            let fetched: [Raw; 8] =
                core::array::from_fn(|vector| load(partial(k_split, 8 * batch + vector), 16));
            for i in 0..32 {
                sums[32 * batch + i] += f32::from_bits(fetched[i / 4][i % 4]);
            }
        }
    }
    true
}
