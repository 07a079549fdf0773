//! The three kernels: the forward pass, dQ, and dK with dV.

use super::tile::{HeadTile, HeldRows};
use super::{THREADS, tiles_bytes};
use crate::attention::softmax::{
    OnlineSoftmax, mask_scores, mask_transposed, row_of, row_sum, scale_rows, transposed_probabilities,
    transposed_score_gradients,
};
use crate::attention::tiles::device::zero_row;
use crate::attention::tiles::{DocumentTile, TILE_TOKENS};
use crate::attention::{AttentionArgs, AttentionBackwardArgs};
use crate::element::Scalar;
use crate::ptx::*;
use crate::sections::in_sections;
use core::f32::consts::LOG2_E;
use core::ops::Range;

/// A block's own tokens and head.
struct OwnTokens {
    document: DocumentTile,
    /// The tile's first token, counted from the document's start.
    first: u32,
    head: u32,
}

impl OwnTokens {
    /// The document's tokens from `first` on, as row indices of the whole batch.
    #[inline(always)]
    fn tokens_from(&self, first: u32) -> Range<u32> {
        self.document.start + first..self.document.start + self.document.length
    }

    /// This warp's first token within the document.
    #[inline(always)]
    fn warp_first(&self) -> u32 {
        self.first + thread() / 32 * 16
    }
}

/// Calls `visit` with each tile and head that falls to this block.
#[inline(always)]
unsafe fn for_each_own(
    args: &AttentionArgs,
    heads: u32,
    section: u32,
    first_of: impl Fn(&DocumentTile) -> u32,
    visit: impl Fn(OwnTokens),
) {
    let tiles = args.tile_count();
    let mut item = block();
    while item < tiles * heads {
        let (tile, head) = in_sections(item, tiles, heads, section);
        let document = args.tile(tile);
        visit(OwnTokens { document, first: first_of(&document), head });
        sync_block();
        item += blocks();
    }
}

/// Calls `visit` with this warp's part of the tokens that are in no document.
#[inline(always)]
unsafe fn for_each_spare_token(args: &AttentionArgs, visit: impl Fn(u32)) {
    args.for_each_spare_token(block() * (THREADS / 32) + thread() / 32, blocks() * (THREADS / 32), visit);
}

/// Runs `compute` on each step once `load` has filled its stage, while the next step's copies run. The caller has started
/// `load(0)`. The first step also waits for any other copies. The whole block calls it.
#[inline(always)]
unsafe fn stream(steps: u32, load: impl Fn(u32), mut compute: impl FnMut(u32)) {
    for step in 0..steps {
        cp_async_commit();
        cp_async_wait::<0>();
        // Past this barrier every warp is done with the other stage.
        sync_block();
        if step + 1 < steps {
            load(step + 1);
        }
        compute(step);
    }
}

/// Starts filling a step's stage with keys and values.
#[inline(always)]
unsafe fn load_keys<T: Scalar, const WIDTH: u32>(args: &AttentionArgs, own: &OwnTokens, step: u32) {
    let keys = HeadTile::<T, WIDTH>::STAGE_TOKENS;
    let [k, v] = HeadTile::<T, WIDTH>::stage(step, args.width);
    let kv_head = own.head / args.group.max(1);
    k.load(keys, &args.k, kv_head, own.tokens_from(step * keys));
    v.load(keys, &args.v, kv_head, own.tokens_from(step * keys));
}

/// Streams the keys and values that a block's queries see, after a first [`load_keys`]. `compute` gets the warp's masked
/// scores and the stage's two tiles.
#[inline(always)]
unsafe fn stream_keys<T: Scalar, const WIDTH: u32>(
    args: &AttentionArgs,
    own: &OwnTokens,
    q: &HeldRows,
    mut compute: impl FnMut(Accumulators, [HeadTile<T, WIDTH>; 2]),
) {
    let keys = HeadTile::<T, WIDTH>::STAGE_TOKENS;
    let first_query = broadcast(own.warp_first());
    stream(
        (own.first + TILE_TOKENS).min(own.document.length).div_ceil(keys),
        #[inline(always)]
        |step| load_keys::<T, WIDTH>(args, own, step),
        #[inline(always)]
        |step| {
            let first_key = step * keys;
            if first_key < first_query + 16 {
                let [k, v] = HeadTile::<T, WIDTH>::stage(step, args.width);
                let mut scores = k.dots_with(keys, |slice| q[slice]);
                if first_key + keys > first_query {
                    mask_scores(&mut scores, keys, computed_here(first_query), first_key);
                }
                compute(scores, [k, v]);
            }
        },
    );
}

/// The forward kernel. A block owns a tile of queries of one head.
#[inline(always)]
pub unsafe fn forward<T: Scalar, const WIDTH: u32>(args: KernelParam<AttentionArgs>) {
    let args = &args.read();
    let keys = HeadTile::<T, WIDTH>::STAGE_TOKENS;
    for_each_spare_token(args, |token| args.zero_output(token));
    for_each_own(
        args,
        args.heads,
        args.section * args.group,
        DocumentTile::first_query,
        #[inline(always)]
        |own| {
            let tile = HeadTile::<T, WIDTH>::own(args.width);
            load_keys::<T, WIDTH>(args, &own, 0);
            let q = tile.hold(&args.q, own.head, own.tokens_from(own.first));
            let mut out = [0.0; 128];
            let mut softmax = OnlineSoftmax::EMPTY;
            stream_keys::<T, WIDTH>(
                args,
                &own,
                &q,
                #[inline(always)]
                |mut scores, [_, v]| {
                    scale_rows::<WIDTH>(&mut out, softmax.update(&mut scores, keys, args.scale * LOG2_E));
                    v.add_weighted_rows(keys, &mut out, &scores);
                },
            );
            let tokens = own.tokens_from(own.warp_first());
            let log_sums = args.per_token(args.log_sums, own.head, tokens.start);
            scale_rows::<WIDTH>(&mut out, softmax.finish(log_sums, tokens.end.saturating_sub(tokens.start)));
            tile.store(&out, &args.out, own.head, tokens);
        },
    );
}

/// The dQ kernel. It also stores each query's delta, the dot product of its output and that output's gradient, which
/// [`dkv`] reads.
#[inline(always)]
pub unsafe fn dq<T: Scalar, const WIDTH: u32>(backward: KernelParam<AttentionBackwardArgs>) {
    let backward = &backward.read();
    let args = &backward.forward;
    let keys = HeadTile::<T, WIDTH>::STAGE_TOKENS;
    for_each_spare_token(args, |token| zero_row(&backward.dq, token));
    for_each_own(
        args,
        args.heads,
        args.section * args.group,
        DocumentTile::first_query,
        #[inline(always)]
        |own| {
            let tile = HeadTile::<T, WIDTH>::own(args.width);
            load_keys::<T, WIDTH>(args, &own, 0);
            let q = tile.hold(&args.q, own.head, own.tokens_from(own.first));
            let out = tile.hold(&args.out, own.head, own.tokens_from(own.first));
            // The output's gradient stays in the tile.
            let d_out = tile.hold(&backward.d_out, own.head, own.tokens_from(own.first));
            let deltas = HeadTile::<T, WIDTH>::partial_dots(&out, &d_out).map(|part| row_sum(part));

            let tokens = own.tokens_from(own.warp_first());
            let mut log_sums = [0.0; 2];
            for half in 0..2 {
                let token = tokens.start + lane() / 4 + 8 * half as u32;
                if token < tokens.end {
                    log_sums[half] = load_f32(args.per_token(args.log_sums, own.head, token));
                    store_f32(args.per_token(backward.deltas, own.head, token), deltas[half]);
                }
            }
            let mut dq = [0.0; 128];
            stream_keys::<T, WIDTH>(
                args,
                &own,
                &q,
                #[inline(always)]
                |scores, [k, v]| {
                    let mut ds = v.dots_with(keys, |slice| tile.fragment(slice));
                    for i in 0..keys as usize / 2 {
                        let p = exp2(fma_minus(scores[i], args.scale * LOG2_E, log_sums[row_of(i)]));
                        ds[i] = p * (ds[i] - deltas[row_of(i)]);
                    }
                    k.add_weighted_rows(keys, &mut dq, &ds);
                },
            );
            scale_rows::<WIDTH>(&mut dq, [args.scale; 2]);
            tile.store(&dq, &backward.dq, own.head, tokens);
        },
    );
}

/// The queries that attend to a block's keys, in every query head that shares their KV head.
struct QueryStream<'a, T, const WIDTH: u32> {
    backward: &'a AttentionBackwardArgs,
    own: &'a OwnTokens,
    steps_a_head: u32,
    tile: HeadTile<T, WIDTH>,
}

impl<T: Scalar, const WIDTH: u32> QueryStream<'_, T, WIDTH> {
    const QUERIES: u32 = HeadTile::<T, WIDTH>::STAGE_TOKENS;
    /// Beside dK and dV at the full width, there are registers for the scores of only 32 queries.
    const AT_ONCE: u32 = if WIDTH == 128 && Self::QUERIES > 32 { 32 } else { Self::QUERIES };

    /// A step's first query within the document.
    #[inline(always)]
    fn first_query(&self, step: u32) -> u32 {
        self.own.first + step % self.steps_a_head.max(1) * Self::QUERIES
    }

    /// The shared-memory address of a stage's log-sum-exp for each query. The queries' deltas follow them.
    #[inline(always)]
    fn numbers(step: u32) -> u32 {
        shared() + const { tiles_bytes(T::BYTES as u32, WIDTH) } + step % 2 * 8 * Self::QUERIES
    }

    /// Starts filling a step's stage. Queries past the document's end are loaded as zeros, so they add nothing to any
    /// gradient.
    #[inline(always)]
    unsafe fn load(&self, step: u32) {
        let args = &self.backward.forward;
        let head = self.own.head * args.group + step / self.steps_a_head.max(1);
        let tokens = self.own.tokens_from(self.first_query(step));
        let [q, d_out] = HeadTile::<T, WIDTH>::stage(step, args.width);
        q.load(Self::QUERIES, &args.q, head, tokens.clone());
        d_out.load(Self::QUERIES, &self.backward.d_out, head, tokens.clone());
        if thread() < 2 * Self::QUERIES {
            let array = if thread() < Self::QUERIES { args.log_sums } else { self.backward.deltas };
            let token = tokens.start + thread() % Self::QUERIES;
            let from = args.per_token(array, head, token.min(tokens.end - 1));
            cp_async_word_or_zero(token < tokens.end, Self::numbers(step) + 4 * thread(), from);
        }
    }

    /// Computes dK, dV or both in one pass over the queries. The caller has started `load(0)`. Scores are transposed
    /// here: rows are keys and columns are queries.
    #[inline(always)]
    unsafe fn sweep<const MAKES_DK: bool, const MAKES_DV: bool>(&self, k: &HeldRows) -> [Accumulators; 2] {
        let args = &self.backward.forward;
        let queries = Self::AT_ONCE;
        let first_key = broadcast(self.own.warp_first());
        let mut dk = [0.0; 128];
        let mut dv = [0.0; 128];
        if MAKES_DK {
            self.tile.load(TILE_TOKENS, &args.v, self.own.head, self.own.tokens_from(self.own.first));
        }
        stream(
            args.group * self.steps_a_head,
            #[inline(always)]
            |step| self.load(step),
            #[inline(always)]
            |step| {
                let stage_first = self.first_query(step);
                // The queries before the warp's first key see none of its keys.
                let mut first = first_key.saturating_sub(stage_first) / queries * queries;
                while first < Self::QUERIES {
                    let [q, d_out] =
                        HeadTile::<T, WIDTH>::stage(step, args.width).map(|tile| tile.rows_from(first));
                    let log_sums = Self::numbers(step) + 4 * first;
                    let mut p = q.dots_with(queries, |slice| k[slice]);
                    transposed_probabilities(&mut p, queries, args.scale * LOG2_E, log_sums);
                    if stage_first + first < first_key + 16 {
                        mask_transposed(&mut p, queries, computed_here(first_key), stage_first + first);
                    }
                    if MAKES_DV {
                        d_out.add_weighted_rows(queries, &mut dv, &p);
                    }
                    if MAKES_DK {
                        let mut ds = d_out.dots_with(queries, |slice| self.tile.fragment(slice));
                        transposed_score_gradients(&mut ds, &p, queries, log_sums + 4 * Self::QUERIES);
                        q.add_weighted_rows(queries, &mut dk, &ds);
                    }
                    first += queries;
                }
            },
        );
        scale_rows::<WIDTH>(&mut dk, [args.scale; 2]);
        [dk, dv]
    }
}

/// The dK and dV kernel. A block owns a tile of keys of one KV head. It must run after [`dq`].
#[inline(always)]
pub unsafe fn dkv<T: Scalar, const WIDTH: u32>(backward: KernelParam<AttentionBackwardArgs>) {
    let backward = &backward.read();
    let args = &backward.forward;
    for_each_spare_token(args, |token| {
        zero_row(&backward.dk, token);
        zero_row(&backward.dv, token);
    });
    for_each_own(
        args,
        args.kv_heads,
        args.section,
        DocumentTile::first_key,
        #[inline(always)]
        |own| {
            let steps_a_head = (own.document.length - own.first).div_ceil(HeadTile::<T, WIDTH>::STAGE_TOKENS);
            let queries = QueryStream::<T, WIDTH> {
                backward,
                own: &own,
                steps_a_head,
                tile: HeadTile::own(args.width),
            };
            let tokens = || own.tokens_from(own.warp_first());
            queries.load(0);
            let k = queries.tile.hold(&args.k, own.head, own.tokens_from(own.first));
            // In f32 at the full width, dK and dV do not fit in registers together. Each then has its own sweep.
            if T::BYTES == 4 && WIDTH == 128 {
                queries.tile.store(&queries.sweep::<false, true>(&k)[1], &backward.dv, own.head, tokens());
                sync_block();
                queries.load(0);
                queries.tile.store(&queries.sweep::<true, false>(&k)[0], &backward.dk, own.head, tokens());
            } else {
                let [dk, dv] = queries.sweep::<true, true>(&k);
                queries.tile.store(&dk, &backward.dk, own.head, tokens());
                queries.tile.store(&dv, &backward.dv, own.head, tokens());
            }
        },
    );
}
