//! The backward pass: a block keeps dK and dV of 128 keys in registers, and walks over the queries that see them, in
//! every head of their group. So dK and dV need no sum across blocks. dQ does, and takes it in [`super::fixed_point`].
//!
//! Scores are transposed here: rows are keys and columns are queries.

use super::fixed_point::{STAGING_BYTES, add_to_dq};
use super::pipeline::{BlockWork, StageRing, Tensor, claim};
use super::tile::{SharedTile, start_a_bt, start_adding_a_b, start_at_b, to_bf16};
use super::{SHARED_BYTES, WithMaps, backward_queries};
use crate::attention::softmax::{
    mask_transposed, scale_rows, transposed_probabilities, transposed_score_gradients,
};
use crate::attention::tiles::TILE_TOKENS as KEYS;
use crate::attention::tiles::device::zero_row;
use crate::attention::{AttentionArgs, AttentionBackwardArgs};
use crate::gemm::wgmma::CONSUMER_WARPS;
use crate::ptx::*;
use core::f32::consts::LOG2_E;

type Param = KernelParam<WithMaps<AttentionBackwardArgs>>;

/// The barrier at which the two consumer warpgroups meet.
const CONSUMERS: u32 = 1;
const CONSUMER_THREADS: u32 = 32 * CONSUMER_WARPS;

/// Per-query values, in the order that a stage holds them.
#[derive(Clone, Copy)]
enum PerQuery {
    LogSum,
    Delta,
    Multiplier,
}

/// Shared memory: K and V, two tiles of dS, each warp's staging area, the ring of Q and dO, that ring's numbers for
/// each query, and the barriers.
struct Buffers<const WIDTH: u32>;

impl<const WIDTH: u32> Buffers<WIDTH> {
    const QUERIES: u32 = backward_queries(WIDTH);
    const STAGES: u32 = if WIDTH == 128 { 3 } else { 2 };
    const KEY_BYTES: u32 = KEYS * WIDTH * 2;
    const QUERY_BYTES: u32 = Self::QUERIES * WIDTH * 2;
    const DS_BYTES: u32 = KEYS * Self::QUERIES * 2;
    const DS: u32 = 2 * Self::KEY_BYTES;
    const STAGING: u32 = Self::DS + 2 * Self::DS_BYTES;
    const RING: u32 = Self::STAGING + CONSUMER_WARPS * STAGING_BYTES;
    const PER_QUERY: u32 = Self::RING + Self::STAGES * 2 * Self::QUERY_BYTES;
    const KV: StageRing =
        StageRing { offset: Self::PER_QUERY + Self::STAGES * 12 * Self::QUERIES, stages: 1 };
    const Q: StageRing = Self::KV.next(Self::STAGES);

    #[inline(always)]
    fn k_and_v() -> [SharedTile; 2] {
        const { assert!(Self::Q.end() <= SHARED_BYTES) };
        [0, Self::KEY_BYTES].map(|offset| SharedTile::new(offset, KEYS))
    }

    #[inline(always)]
    fn q_and_d_out(turn: u32) -> [SharedTile; 2] {
        let stage = Self::RING + Self::Q.stage(turn) * 2 * Self::QUERY_BYTES;
        [stage, stage + Self::QUERY_BYTES].map(|offset| SharedTile::new(offset, Self::QUERIES))
    }

    #[inline(always)]
    fn per_query(turn: u32, kind: PerQuery) -> u32 {
        shared() + Self::PER_QUERY + (Self::Q.stage(turn) * 3 + kind as u32) * 4 * Self::QUERIES
    }
}

#[inline(always)]
pub unsafe fn backward<const WIDTH: u32>(param: Param) {
    Buffers::<WIDTH>::KV.init(1);
    // Each lane of the producer arrives for its `cp.async` copies, and one more for TMA.
    Buffers::<WIDTH>::Q.init(33);
    sync_block();
    let warp = warp();
    if warp < 4 {
        setmaxnreg_dec::<24>();
        griddep_wait();
        if warp == 0 {
            produce::<WIDTH>(param);
        } else {
            let args = param.args();
            args.forward.for_each_spare_token(3 * block() + warp - 1, 3 * blocks(), |token| {
                zero_row(&args.dk, token);
                zero_row(&args.dv, token);
            });
        }
    } else {
        setmaxnreg_inc::<240>();
        griddep_wait();
        if WIDTH == 128 {
            consume::<WIDTH, { backward_queries(128) }>(param, warp - 4);
        } else {
            consume::<WIDTH, { backward_queries(64) }>(param, warp - 4);
        }
    }
}

#[inline(always)]
unsafe fn produce<const WIDTH: u32>(param: Param) {
    let kv_ring = Buffers::<WIDTH>::KV;
    let q_ring = Buffers::<WIDTH>::Q;
    let queries = Buffers::<WIDTH>::QUERIES;
    let mut turn = 0;
    for round in 0.. {
        let args = param.reload().args().forward;
        let tokens = args.q.rows as u32;
        let claimed = claim(&args, args.kv_heads, args.section);
        if !kv_ring.wait_until_empty(round, &args.deadline) {
            return;
        }
        let Some((tile, kv_head)) = claimed else {
            if elect() {
                kv_ring.send(round, BlockWork::default());
                kv_ring.full(round).arrive_expect_tx(0);
            }
            return;
        };
        let first_key = tile.first_key();
        if elect() {
            let tokens_left = tile.length - first_key;
            let steps = tokens_left.div_ceil(queries);
            let full = kv_ring.full(round);
            kv_ring.send(
                round,
                BlockWork { steps, head: kv_head, first_token: tile.start + first_key, tokens_left },
            );
            full.arrive_expect_tx(2 * Buffers::<WIDTH>::KEY_BYTES);
            let [k, v] = Buffers::<WIDTH>::k_and_v();
            k.load::<WIDTH>(param.tensor_map(Tensor::K), tokens, tile, first_key, kv_head, full);
            v.load::<WIDTH>(param.tensor_map(Tensor::V), tokens, tile, first_key, kv_head, full);
        }
        for head in kv_head * args.group..(kv_head + 1) * args.group {
            let mut first = first_key;
            while first < tile.length {
                if !q_ring.wait_until_empty(turn, &args.deadline) {
                    return;
                }
                let full = q_ring.full(turn);
                if elect() {
                    full.arrive_expect_tx(2 * Buffers::<WIDTH>::QUERY_BYTES);
                    let [q, d_out] = Buffers::<WIDTH>::q_and_d_out(turn);
                    q.load::<WIDTH>(param.tensor_map(Tensor::Q), tokens, tile, first, head, full);
                    d_out.load::<WIDTH>(param.tensor_map(Tensor::DOut), tokens, tile, first, head, full);
                }
                load_per_query::<WIDTH>(param, turn, head, tile.start + first, tile.length - first);
                full.arrive_after_cp_async();
                first += queries;
                turn += 1;
            }
        }
    }
}

/// Starts copying a stage's numbers for each query. Past the document's end they are 0, as are Q and dO, and such a
/// query adds nothing to any gradient.
#[inline(always)]
unsafe fn load_per_query<const WIDTH: u32>(
    param: Param,
    turn: u32,
    head: u32,
    first_token: u32,
    tokens_left: u32,
) {
    let args = param.reload().args();
    let arrays = [
        (PerQuery::LogSum, args.forward.log_sums),
        (PerQuery::Delta, args.deltas),
        (PerQuery::Multiplier, args.fixed_point.multipliers),
    ];
    for pass in 0..Buffers::<WIDTH>::QUERIES / 32 {
        let query = 32 * pass + lane();
        let offset = args.forward.per_token(0, head, first_token + query.min(tokens_left - 1));
        for (kind, array) in arrays {
            cp_async_word_or_zero(
                query < tokens_left,
                Buffers::<WIDTH>::per_query(turn, kind) + 4 * query,
                array + offset,
            );
        }
    }
}

#[inline(always)]
unsafe fn consume<const WIDTH: u32, const QUERIES: u32>(param: Param, warp: u32) {
    let AttentionArgs { group, scale, .. } = param.args().forward;
    // Read at each wait, since there are no registers to keep it in.
    let deadline = || param.reload().args().forward.deadline;
    let kv_ring = Buffers::<WIDTH>::KV;
    let q_ring = Buffers::<WIDTH>::Q;
    let scale_log2 = scale * LOG2_E;
    let warpgroup = warp / 4;
    let [k, v] = Buffers::<WIDTH>::k_and_v();
    let staging = Buffers::<WIDTH>::STAGING + warp * STAGING_BYTES;
    // A step's dQ is two blocks of 64 x 64, one for each warpgroup: side by side at width 128, and stacked at 64.
    let dq_slab = if WIDTH == 128 { warpgroup } else { 0 };
    let dq_block = if WIDTH == 128 { 0 } else { warpgroup };
    let dq_row = 64 * dq_block + warp % 4 * 16;
    let mut turn = 0;
    for round in 0.. {
        let work = kv_ring.receive(round, &deadline());
        // The warpgroups meet in every step, so after a timeout they must leave together.
        if warp_any(sync_named_any::<CONSUMERS, CONSUMER_THREADS>(work.steps == 0)) {
            return bulk_wait();
        }
        let mut dk: Accumulators = [0.0; 128];
        let mut dv: Accumulators = [0.0; 128];
        for head in work.head * group..(work.head + 1) * group {
            for step in 0..work.steps {
                let [q, d_out] = Buffers::<WIDTH>::q_and_d_out(turn);
                let first_query = step * QUERIES;
                let mut p: Accumulators = [0.0; 128];
                let mut ds: Accumulators = [0.0; 128];
                let mut dq: Accumulators = [0.0; 128];
                q_ring.wait_until_full(turn, &deadline());
                start_a_bt::<QUERIES, WIDTH>(&mut p, k.rows_from(64 * warpgroup), q);
                start_a_bt::<QUERIES, WIDTH>(&mut ds, v.rows_from(64 * warpgroup), d_out);

                // P = exp(K Q^T - log_sum)
                wgmma_wait::<1>();
                fence_registers::<QUERIES>(&mut p);
                let log_sums = Buffers::<WIDTH>::per_query(turn, PerQuery::LogSum);
                transposed_probabilities(&mut p, QUERIES, scale_log2, log_sums);
                if first_query < KEYS {
                    mask_transposed(&mut p, QUERIES, 16 * warp, first_query);
                    fence_registers::<QUERIES>(&mut p);
                }

                // dS = P (V dO^T - delta)
                fence_registers::<QUERIES>(&mut p);
                wgmma_wait_all::<QUERIES>(&mut ds);
                let deltas = Buffers::<WIDTH>::per_query(turn, PerQuery::Delta);
                transposed_score_gradients(&mut ds, &p, QUERIES, deltas);
                let p = to_bf16::<QUERIES>(&p);
                let ds = to_bf16::<QUERIES>(&ds);
                let shared_ds =
                    SharedTile::new(Buffers::<WIDTH>::DS + turn % 2 * Buffers::<WIDTH>::DS_BYTES, KEYS);
                shared_ds.rows_from(16 * warp).write::<QUERIES>(&ds);

                // dV += P dO, dQ = dS^T K, dK += dS Q
                // dQ needs both warpgroups' dS. They meet on either side of dV, which keeps the first one GEMM ahead.
                if warpgroup == 1 {
                    fence_proxy_async_shared();
                }
                sync_named_if::<CONSUMERS, CONSUMER_THREADS>(warpgroup == 1);
                start_adding_a_b::<WIDTH, QUERIES>(&mut dv, &p, d_out);
                fence_proxy_async_shared();
                sync_named_if::<CONSUMERS, CONSUMER_THREADS>(warpgroup == 0);
                start_at_b::<64, KEYS>(&mut dq, shared_ds.slabs_from(dq_block), k.slabs_from(dq_slab));
                start_adding_a_b::<WIDTH, QUERIES>(&mut dk, &ds, q);
                bulk_wait_read();
                sync_warp();
                wgmma_wait::<1>();
                fence_registers::<64>(&mut dq);
                let first = first_query + dq_row;
                add_to_dq(
                    &param.reload().args(),
                    &dq,
                    Buffers::<WIDTH>::per_query(turn, PerQuery::Multiplier) + 4 * dq_row,
                    shared() + staging,
                    head * (WIDTH / 64) + dq_slab,
                    work.first_token + first..work.first_token + kv_ring.tokens_left(round).min(first + 16),
                );
                wgmma_wait_all::<WIDTH>(&mut dk);
                fence_registers::<WIDTH>(&mut dv);
                q_ring.release(turn);
                turn += 1;
            }
        }
        let rows = kv_ring.tokens_left(round).saturating_sub(16 * warp);
        sync_warp();
        kv_ring.release(round);

        let args = param.reload().args();
        let staging = SharedTile::new(staging, 16);
        let first_token = work.first_token + 16 * warp;
        scale_rows::<WIDTH>(&mut dk, [scale; 2]);
        bulk_wait_read();
        staging.store_head::<WIDTH>(&dk, &args.dk, work.head, first_token, rows);
        staging.store_head::<WIDTH>(&dv, &args.dv, work.head, first_token, rows);
        // Without this, ptxas takes the loop for divergent and moves it out of the uniform registers.
        sync_warp();
    }
}
