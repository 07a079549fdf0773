//! The forward pass: a block takes 128 queries of one head, and walks over their keys from the diagonal back.
//!
//! The softmax of one tile of scores runs while the tensor cores multiply the tile before by its values.

use super::pipeline::{BlockWork, StageRing, Tensor, claim};
use super::tile::{SharedTile, start_a_bt, start_adding_a_b, to_bf16};
use super::{SHARED_BYTES, WithMaps};
use crate::attention::AttentionArgs;
use crate::attention::softmax::{OnlineSoftmax, mask_scores, scale_rows};
use crate::attention::tiles::TILE_TOKENS as TILE;
use crate::ptx::*;
use core::f32::consts::LOG2_E;

/// Shared memory: the rings of Q, K and V, a tile for the output, and then the rings' barriers.
struct Buffers<const WIDTH: u32>;

impl<const WIDTH: u32> Buffers<WIDTH> {
    const TILE_BYTES: u32 = TILE * WIDTH * 2;
    const STAGES: u32 = 256 / WIDTH;
    const OUTPUT: u32 = (2 + 2 * Self::STAGES) * Self::TILE_BYTES;
    const Q: StageRing = StageRing { offset: Self::OUTPUT + Self::TILE_BYTES, stages: 2 };
    const K: StageRing = Self::Q.next(Self::STAGES);
    const V: StageRing = Self::K.next(Self::STAGES);

    #[inline(always)]
    fn q(round: u32) -> SharedTile {
        const { assert!(Self::V.end() <= SHARED_BYTES) };
        SharedTile::new(Self::Q.stage(round) * Self::TILE_BYTES, TILE)
    }

    #[inline(always)]
    fn k(turn: u32) -> SharedTile {
        SharedTile::new((2 + Self::K.stage(turn)) * Self::TILE_BYTES, TILE)
    }

    #[inline(always)]
    fn v(turn: u32) -> SharedTile {
        SharedTile::new((2 + Self::STAGES + Self::V.stage(turn)) * Self::TILE_BYTES, TILE)
    }
}

#[inline(always)]
pub unsafe fn forward<const WIDTH: u32>(param: KernelParam<WithMaps<AttentionArgs>>) {
    for ring in [Buffers::<WIDTH>::Q, Buffers::<WIDTH>::K, Buffers::<WIDTH>::V] {
        ring.init(1);
    }
    sync_block();
    let warp = warp();
    if warp < 4 {
        setmaxnreg_dec::<40>();
        griddep_wait();
        if warp == 0 {
            produce::<WIDTH>(param);
        } else {
            let args = param.args();
            args.for_each_spare_token(3 * block() + warp - 1, 3 * blocks(), |token| args.zero_output(token));
        }
    } else {
        setmaxnreg_inc::<232>();
        griddep_wait();
        consume::<WIDTH>(param, warp - 4);
    }
}

#[inline(always)]
unsafe fn produce<const WIDTH: u32>(param: KernelParam<WithMaps<AttentionArgs>>) {
    let args = param.args();
    let q_ring = Buffers::<WIDTH>::Q;
    let tokens = args.q.rows as u32;
    let mut turn = 0;
    for round in 0.. {
        let claimed = claim(&args, args.heads, args.section * args.group);
        if !q_ring.wait_until_empty(round, &args.deadline) {
            return;
        }
        let Some((tile, head)) = claimed else {
            if elect() {
                q_ring.send(round, BlockWork::default());
                q_ring.full(round).arrive_expect_tx(0);
            }
            return;
        };
        let load = |to: SharedTile, tensor, first, head, full: MBarrier| {
            full.arrive_expect_tx(Buffers::<WIDTH>::TILE_BYTES);
            to.load::<WIDTH>(param.tensor_map(tensor), tokens, tile, first, head, full);
        };
        let first = tile.first_query();
        if elect() {
            let work = BlockWork {
                steps: tile.work,
                head,
                first_token: tile.start + first,
                tokens_left: tile.length - first,
            };
            q_ring.send(round, work);
            load(Buffers::<WIDTH>::q(round), Tensor::Q, first, head, q_ring.full(round));
        }
        let kv_head = head / args.group.max(1);
        for step in 0..tile.work {
            let k = (Buffers::<WIDTH>::K, Buffers::<WIDTH>::k(turn), Tensor::K);
            let v = (Buffers::<WIDTH>::V, Buffers::<WIDTH>::v(turn), Tensor::V);
            for (ring, to, tensor) in [k, v] {
                if !ring.wait_until_empty(turn, &args.deadline) {
                    return;
                }
                if elect() {
                    load(to, tensor, first - step * TILE, kv_head, ring.full(turn));
                }
            }
            turn += 1;
        }
    }
}

#[inline(always)]
unsafe fn consume<const WIDTH: u32>(param: KernelParam<WithMaps<AttentionArgs>>, warp: u32) {
    let AttentionArgs { deadline, scale, .. } = param.args();
    let [q_ring, k_ring, v_ring] = [Buffers::<WIDTH>::Q, Buffers::<WIDTH>::K, Buffers::<WIDTH>::V];
    let scale_log2 = scale * LOG2_E;
    let mut turn = 0;
    for round in 0.. {
        let work = q_ring.receive(round, &deadline);
        if work.steps == 0 {
            return;
        }
        let q = Buffers::<WIDTH>::q(round).rows_from(warp / 4 * 64);
        let mut scores: Accumulators = [0.0; 128];
        let mut out: Accumulators = [0.0; 128];
        let mut softmax = OnlineSoftmax::EMPTY;

        // The diagonal tile comes first, and is the only one with a mask.
        k_ring.wait_until_full(turn, &deadline);
        start_a_bt::<TILE, WIDTH>(&mut scores, q, Buffers::<WIDTH>::k(turn));
        wgmma_wait_all::<TILE>(&mut scores);
        k_ring.release(turn);
        mask_scores(&mut scores, TILE, 16 * warp, 0);
        softmax.update(&mut scores, TILE, scale_log2);
        let mut weights = to_bf16::<TILE>(&scores);
        v_ring.wait_until_full(turn, &deadline);

        for _ in 1..work.steps {
            let next = turn + 1;
            k_ring.wait_until_full(next, &deadline);
            start_a_bt::<TILE, WIDTH>(&mut scores, q, Buffers::<WIDTH>::k(next));
            start_adding_a_b::<WIDTH, TILE>(&mut out, &weights, Buffers::<WIDTH>::v(turn));
            wgmma_wait::<1>();
            fence_registers::<TILE>(&mut scores);
            k_ring.release(next);
            let factors = softmax.update(&mut scores, TILE, scale_log2);
            fence_registers::<TILE>(&mut scores);
            // This wait's loop also ends a basic block. Without one here, ptxas moves the `wgmma` wait above the softmax.
            v_ring.wait_until_full(next, &deadline);
            wgmma_wait_all::<WIDTH>(&mut out);
            fence_registers::<TILE>(&mut scores);
            v_ring.release(turn);
            weights = to_bf16::<TILE>(&scores);
            scale_rows::<WIDTH>(&mut out, factors);
            fence_registers::<WIDTH>(&mut out);
            turn = next;
        }
        q_ring.release(round);
        start_adding_a_b::<WIDTH, TILE>(&mut out, &weights, Buffers::<WIDTH>::v(turn));
        let args = param.reload().args();
        let first_token = work.first_token + 16 * warp;
        let rows = work.tokens_left.saturating_sub(16 * warp);
        let factors = softmax.finish(args.per_token(args.log_sums, work.head, first_token), rows);
        wgmma_wait_all::<WIDTH>(&mut out);
        v_ring.release(turn);
        turn += 1;
        scale_rows::<WIDTH>(&mut out, factors);
        let staging = SharedTile::new(Buffers::<WIDTH>::OUTPUT + warp * 32 * WIDTH, 16);
        staging.store_head::<WIDTH>(&out, &args.out, work.head, first_token, rows);
    }
}
