//! The three kernels: the forward pass, dQ, and dK with dV.

use super::tile::PaddedTile;
use super::{OWN_TOKENS, THREADS};
use crate::attention::softmax::{OnlineSoftmax, mask_scores, mask_transposed, row_of, row_sum, scale_rows};
use crate::attention::tiles::device::zero_row;
use crate::attention::tiles::{DocumentTile, TILE_TOKENS, work_item};
use crate::attention::{AttentionArgs, AttentionBackwardArgs};
use crate::element::Scalar;
use crate::ptx::*;
use core::f32::consts::LOG2_E;
use core::ops::Range;

/// A block's own tokens and head.
struct OwnTokens {
    document: DocumentTile,
    /// Within the document.
    first: u32,
    head: u32,
}

impl OwnTokens {
    /// The document's tokens from `first` on, counted among all.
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

/// Calls `visit` with each half of a tile, and each head, that falls to this block.
#[inline(always)]
unsafe fn for_each_own(
    args: &AttentionArgs,
    heads: u32,
    section: u32,
    first_of: impl Fn(&DocumentTile) -> u32,
    visit: impl Fn(OwnTokens),
) {
    const HALVES: u32 = TILE_TOKENS / OWN_TOKENS;
    let tiles = args.tile_count();
    let mut item = block();
    while item / HALVES < tiles * heads {
        let (tile, head) = work_item(item / HALVES, tiles, heads, section);
        let document = args.tile(tile);
        let first = first_of(&document) + item % HALVES * OWN_TOKENS;
        if first < document.length {
            visit(OwnTokens { document, first, head });
            sync_block();
        }
        item += blocks();
    }
}

#[inline(always)]
unsafe fn for_each_spare_token(args: &AttentionArgs, visit: impl Fn(u32)) {
    args.for_each_spare_token(block() * (THREADS / 32) + thread() / 32, blocks() * (THREADS / 32), visit);
}

/// Runs `compute` on each step once `load` has filled its stage, while the next step's copies run. It also waits for
/// the copies that were started before it. The whole block calls it.
#[inline(always)]
unsafe fn stream(steps: u32, load: impl Fn(u32), mut compute: impl FnMut(u32)) {
    for ahead in 0..steps + 1 {
        if ahead < steps {
            load(ahead);
        }
        cp_async_commit();
        if ahead > 0 {
            cp_async_wait::<1>();
            sync_block();
            compute(ahead - 1);
            sync_block();
        }
    }
}

/// Streams the keys and values that a block's queries see. `compute` gets a stage's first key and its two tiles.
#[inline(always)]
unsafe fn stream_keys<T: Scalar, const WIDTH: u32>(
    args: &AttentionArgs,
    own: &OwnTokens,
    mut compute: impl FnMut(u32, [PaddedTile<T, WIDTH>; 2]),
) {
    let keys = PaddedTile::<T, WIDTH>::STAGE_TOKENS;
    stream(
        (own.first + OWN_TOKENS).min(own.document.length).div_ceil(keys),
        #[inline(always)]
        |step| {
            let [k, v] = PaddedTile::<T, WIDTH>::stage(step, args.width);
            k.load(keys, &args.k, own.head / args.group.max(1), own.tokens_from(step * keys));
            v.load(keys, &args.v, own.head / args.group.max(1), own.tokens_from(step * keys));
        },
        #[inline(always)]
        |step| {
            if step * keys < own.warp_first() + 16 {
                compute(step * keys, PaddedTile::stage(step, args.width));
            }
        },
    );
}

/// A number for each of two tokens, or 0 past the document's end.
#[inline(always)]
unsafe fn load_two(
    args: &AttentionArgs,
    array: u64,
    head: u32,
    tokens: Range<u32>,
    offsets: [u32; 2],
) -> [f32; 2] {
    offsets.map(|offset| {
        let token = tokens.start + offset;
        if token < tokens.end { load_f32(args.per_token(array, head, token)) } else { 0.0 }
    })
}

#[inline(always)]
pub unsafe fn forward<T: Scalar, const WIDTH: u32>(args: KernelParam<AttentionArgs>) {
    let args = &args.read();
    for_each_spare_token(args, |token| args.zero_output(token));
    for_each_own(
        args,
        args.heads,
        args.section * args.group,
        DocumentTile::first_query,
        #[inline(always)]
        |own| {
            let [q, _] = PaddedTile::<T, WIDTH>::own(args.width);
            q.load(OWN_TOKENS, &args.q, own.head, own.tokens_from(own.first));
            let mut out = [0.0; 128];
            let mut softmax = OnlineSoftmax::EMPTY;
            stream_keys::<T, WIDTH>(
                args,
                &own,
                #[inline(always)]
                |first_key, [k, v]| {
                    let mut scores = q.times_transposed(&k);
                    mask_scores(
                        &mut scores,
                        PaddedTile::<T, WIDTH>::STAGE_TOKENS,
                        own.warp_first(),
                        first_key,
                    );
                    let factors = softmax.update(
                        &mut scores,
                        PaddedTile::<T, WIDTH>::STAGE_TOKENS,
                        args.scale * LOG2_E,
                    );
                    scale_rows::<WIDTH>(&mut out, factors);
                    v.add_weighted_rows(&mut out, &scores);
                },
            );
            let tokens = own.tokens_from(own.warp_first());
            let log_sums = args.per_token(args.log_sums, own.head, tokens.start);
            scale_rows::<WIDTH>(&mut out, softmax.finish(log_sums, tokens.end.saturating_sub(tokens.start)));
            q.store(&out, &args.out, own.head, tokens);
        },
    );
}

/// It also leaves each query's delta for [`dkv`].
#[inline(always)]
pub unsafe fn dq<T: Scalar, const WIDTH: u32>(backward: KernelParam<AttentionBackwardArgs>) {
    let backward = &backward.read();
    let args = &backward.forward;
    for_each_spare_token(args, |token| zero_row(&backward.dq, token));
    for_each_own(
        args,
        args.heads,
        args.section * args.group,
        DocumentTile::first_query,
        #[inline(always)]
        |own| {
            // The output takes the place of Q until the deltas are known.
            let [q, d_out] = PaddedTile::<T, WIDTH>::own(args.width);
            q.load(OWN_TOKENS, &args.out, own.head, own.tokens_from(own.first));
            d_out.load(OWN_TOKENS, &backward.d_out, own.head, own.tokens_from(own.first));
            cp_async_commit();
            cp_async_wait::<0>();
            sync_block();
            let deltas = q.partial_dots(&d_out).map(|part| row_sum(part));
            sync_block();
            q.load(OWN_TOKENS, &args.q, own.head, own.tokens_from(own.first));

            let tokens = own.tokens_from(own.warp_first());
            let rows = [lane() / 4, lane() / 4 + 8];
            let log_sums = load_two(args, args.log_sums, own.head, tokens.clone(), rows);
            for half in 0..2 {
                if tokens.start + rows[half] < tokens.end && lane().is_multiple_of(4) {
                    store_f32(
                        args.per_token(backward.deltas, own.head, tokens.start + rows[half]),
                        deltas[half],
                    );
                }
            }
            let mut dq = [0.0; 128];
            stream_keys::<T, WIDTH>(
                args,
                &own,
                #[inline(always)]
                |first_key, [k, v]| {
                    let mut scores = q.times_transposed(&k);
                    let mut ds = d_out.times_transposed(&v);
                    mask_scores(
                        &mut scores,
                        PaddedTile::<T, WIDTH>::STAGE_TOKENS,
                        own.warp_first(),
                        first_key,
                    );
                    for i in 0..PaddedTile::<T, WIDTH>::STAGE_TOKENS as usize / 2 {
                        let p = exp2(fma_minus(scores[i], args.scale * LOG2_E, log_sums[row_of(i)]));
                        ds[i] = p * (ds[i] - deltas[row_of(i)]);
                    }
                    k.add_weighted_rows(&mut dq, &ds);
                },
            );
            scale_rows::<WIDTH>(&mut dq, [args.scale; 2]);
            q.store(&dq, &backward.dq, own.head, tokens);
        },
    );
}

/// Scores are transposed here: rows are keys and columns are queries.
#[inline(always)]
pub unsafe fn dkv<T: Scalar, const WIDTH: u32>(backward: KernelParam<AttentionBackwardArgs>) {
    let backward = &backward.read();
    let args = &backward.forward;
    let queries = PaddedTile::<T, WIDTH>::STAGE_TOKENS;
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
            let [k, v] = PaddedTile::<T, WIDTH>::own(args.width);
            k.load(OWN_TOKENS, &args.k, own.head, own.tokens_from(own.first));
            v.load(OWN_TOKENS, &args.v, own.head, own.tokens_from(own.first));
            // In f32 at the full width, dK and dV do not fit in registers together. Each then has its own sweep.
            let sweeps = if T::BYTES == 4 && WIDTH == 128 { 2 } else { 1 };
            for sweep in 0..sweeps {
                let makes_dk = sweep == 0;
                let makes_dv = sweep == sweeps - 1;
                let mut dk = [0.0; 128];
                let mut dv = [0.0; 128];
                for head in own.head * args.group..(own.head + 1) * args.group {
                    stream(
                        (own.document.length - own.first).div_ceil(queries),
                        #[inline(always)]
                        |step| {
                            let [q, d_out] = PaddedTile::<T, WIDTH>::stage(step, args.width);
                            q.load(queries, &args.q, head, own.tokens_from(own.first + step * queries));
                            d_out.load(
                                queries,
                                &backward.d_out,
                                head,
                                own.tokens_from(own.first + step * queries),
                            );
                        },
                        #[inline(always)]
                        |step| {
                            let [q, d_out] = PaddedTile::<T, WIDTH>::stage(step, args.width);
                            let first_query = own.first + step * queries;
                            let columns = |array, nth: usize| {
                                let col = 8 * nth as u32 + lane() % 4 * 2;
                                load_two(args, array, head, own.tokens_from(first_query), [col, col + 1])
                            };
                            let mut p = k.times_transposed(&q);
                            let mut ds = if makes_dk { v.times_transposed(&d_out) } else { [0.0; 128] };
                            for nth in 0..queries as usize / 8 {
                                let log_sums = columns(args.log_sums, nth);
                                (4 * nth..4 * nth + 4).for_each(|i| {
                                    p[i] = exp2(fma_minus(p[i], args.scale * LOG2_E, log_sums[i % 2]))
                                });
                            }
                            mask_transposed(
                                &mut p,
                                PaddedTile::<T, WIDTH>::STAGE_TOKENS,
                                own.warp_first(),
                                first_query,
                            );
                            if makes_dv {
                                d_out.add_weighted_rows(&mut dv, &p);
                            }
                            if makes_dk {
                                for nth in 0..queries as usize / 8 {
                                    let deltas = columns(backward.deltas, nth);
                                    (4 * nth..4 * nth + 4)
                                        .for_each(|i| ds[i] = p[i] * (ds[i] - deltas[i % 2]));
                                }
                                q.add_weighted_rows(&mut dk, &ds);
                            }
                        },
                    );
                }
                // dK leaves through V's tile, which a sweep for dV alone does not read.
                if makes_dk {
                    scale_rows::<WIDTH>(&mut dk, [args.scale; 2]);
                    v.store(&dk, &backward.dk, own.head, own.tokens_from(own.warp_first()));
                }
                if makes_dv {
                    k.store(&dv, &backward.dv, own.head, own.tokens_from(own.warp_first()));
                }
            }
        },
    );
}
