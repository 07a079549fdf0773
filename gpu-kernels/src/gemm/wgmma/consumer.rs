//! The warps that multiply. Each holds 16 rows of the tile.

use super::outbox::{Outbox, Strip};
use super::ring::{Order, Ring, WHOLE};
use super::{BOX_BYTES, CONSUMER_WARPS, Link};
use crate::gemm::Gemm;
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
    let (parameter, args) = (link.core(), link.core().read());
    let (watch, blocks) = (args.gemm.watch, args.pairing.blocks());
    let mut ring = Ring::<N>::default();
    let mut outbox = Outbox::<N>::new(parameter, warp);
    let mut sums: Accumulators = [0.0; 128];

    for tiles in 0.. {
        let arrived = ring.wait_until_full(&watch);
        let order = ring.order();
        let steps = if warp_any(!arrived) { 0 } else { order.steps };
        let strip = Strip::of(&order, warp);
        if steps > 0 {
            strip.prefetch_inputs(parameter.afresh(), 0);
            let mut previous = ring;
            for step in 0..steps {
                ring.wait_until_full(&watch);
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
                previous.empty().arrive_in_blocks(if step > 0 { blocks } else { 0 });
                previous = ring;
                ring.advance();
                if !outbox.is_empty() && step & args.rest == warp / 4 * args.rest.div_ceil(2) {
                    outbox.send_piece();
                    if outbox.is_empty() {
                        link.stored(warp, tiles);
                    }
                }
            }
            wgmma_drain::<N>(&mut sums);
            previous.empty().arrive_in_blocks(blocks);
        }
        while !outbox.is_empty() {
            outbox.send_piece();
        }
        link.stored(warp, tiles);
        if steps == 0 {
            return;
        }

        // A link's tiles are whole and in bf16, which spares its kernel these paths.
        let is_split = !L::HELPS && order.split != WHOLE;
        let is_f32 = !L::HELPS && args.gemm.parts[0].output.out.dtype == DType::F32;
        let complete = strip.rows > 0 && (!is_split || join_shares::<N>(&args.gemm, &order, warp, &mut sums));
        if complete && is_f32 {
            strip.write_f32::<N>(parameter, &sums);
        }
        outbox.fill(strip, &sums, complete && !is_f32);
    }
}

/// Stores this warp's share of a split tile. The last warp to do so gets the whole sums, and `true`.
#[inline(always)]
unsafe fn join_shares<const N: u32>(gemm: &Gemm, order: &Order, warp: u32, sums: &mut Accumulators) -> bool {
    let (counter, shares) = (order.split * CONSUMER_WARPS + warp, gemm.schedule.shares);
    let partial = |share: u32, vector: usize| {
        gemm.scratch.partials
            + u64::from((counter * shares + share) * 16 * N * 4 + lane() * 16)
            + 512 * vector as u64
    };
    for vector in 0..N as usize / 8 {
        store(partial(order.share, vector), 16, core::array::from_fn(|i| sums[4 * vector + i].to_bits()));
    }
    if !gemm.scratch.warp_is_last(counter, shares) {
        return false;
    }
    // Two shares add up alike in either order, so this warp's can stay where it is.
    if shares > 2 {
        *sums = [0.0; 128];
    }
    for share in (0..shares).filter(|&share| shares > 2 || share != order.share) {
        for batch in 0..N as usize / 64 {
            let fetched: [Raw; 8] =
                core::array::from_fn(|vector| load(partial(share, 8 * batch + vector), 16));
            for i in 0..32 {
                sums[32 * batch + i] += f32::from_bits(fetched[i / 4][i % 4]);
            }
        }
    }
    true
}
