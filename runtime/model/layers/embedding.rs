//! A matrix with a row for each token of the vocabulary, sharded by its rows over the tensor-parallel group, and the
//! lookup of tokens in it.

use super::mlp::ALIGNMENT;
use crate::model::module::{Context, Layer, Microbatch, Module};
use crate::model::params::{ParamId, Split, Weight, WeightTable};
use crate::model::split_range;
use crate::program::kernels::{Embedding, EmbeddingGradient, Pointwise, embedding_workspace};
use crate::program::{Accumulator, Axis, DType, Epilogue, View};

/// One rank's rows of an embedding's matrix, or of a head's.
#[derive(Clone, Copy)]
pub struct VocabularyShard {
    pub matrix: ParamId,
    /// The token of its first row.
    pub first_token: u32,
    /// The size of the whole vocabulary.
    pub vocabulary: u64,
}

impl VocabularyShard {
    /// Whether each of `tp` ranks can have at least `ALIGNMENT` rows, so that every shard starts at a multiple of that.
    pub fn is_aligned(vocabulary: u64, tp: usize) -> bool {
        vocabulary / ALIGNMENT >= tp as u64
    }

    /// Declares this rank's rows of a `[vocabulary, d_model]` weight. Nothing is padded: the last rank takes the rows
    /// that are left after the aligned ones.
    pub fn declare(table: &mut WeightTable, weight: Weight) -> Self {
        let tp = table.group(Axis::Tp);
        let vocabulary = weight.rows();
        let unit = if Self::is_aligned(vocabulary, tp.size) { ALIGNMENT } else { 1 };
        let units = split_range(0..vocabulary / unit, tp.size, tp.me);
        let start = units.start * unit;
        let end = if tp.me + 1 == tp.size { vocabulary } else { units.end * unit };
        let matrix = table.declare(weight.sharded(Split::Rows(start..end)));
        Self { matrix, first_token: start as u32, vocabulary }
    }
}

/// A model's first layer. Each rank looks up the tokens in its shard of the vocabulary and writes zeros for the rest,
/// so the ranks' results must be summed.
#[derive(Clone, Copy)]
pub struct TokenEmbedding {
    pub shard: VocabularyShard,
    /// The token whose lookups add nothing to the gradient.
    pub padding_token: Option<u32>,
}

impl Module for TokenEmbedding {
    fn layer(&self, _ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        let tokens = microbatch.inputs.unwrap_or_default();
        Box::new(TokenEmbeddingLayer { module: *self, tokens, dy: View::default() })
    }
}

struct TokenEmbeddingLayer {
    module: TokenEmbedding,
    tokens: View,
    dy: View,
}

impl Layer for TokenEmbeddingLayer {
    fn forward(&mut self, ctx: &mut Context, _x: View) -> View {
        let VocabularyShard { matrix, first_token, .. } = self.module.shard;
        let weight = ctx.params.value(matrix);
        let out = ctx.builder.temporary(weight.mat.dtype, self.tokens.mat.rows, weight.mat.cols);
        ctx.builder.kernel(Embedding { weight, tokens: self.tokens, out, first_token });
        out
    }

    fn input_gradient(&mut self, _ctx: &mut Context, dy: View) -> View {
        self.dy = dy;
        dy
    }

    fn weight_gradient(&self, ctx: &mut Context) {
        let VocabularyShard { matrix, first_token, .. } = self.module.shard;
        let Accumulator { out, accumulate } = ctx.gradient(matrix);
        let builder = &mut ctx.builder;
        let copy = |input, out| Pointwise { input, epilogue: Epilogue::store(out) };

        // The kernel also adds to the padding token's row, so that row is restored afterwards. It cannot simply be
        // zeroed, because it may hold a tied head's gradient.
        let padding =
            self.module.padding_token.and_then(|token| token.checked_sub(first_token)).map(u64::from);
        let restore = padding.filter(|&row| row < out.mat.rows).map(|row| {
            let row = out.rows(row, 1);
            if !accumulate {
                return copy(builder.filled(1, row.mat.cols, 0.0), row);
            }
            let before = builder.like(row);
            builder.kernel(copy(row, before));
            copy(before, row)
        });
        let workspace =
            builder.temporary(DType::F32, 1, embedding_workspace(self.dy.mat.rows, self.dy.mat.cols));
        builder.kernel(EmbeddingGradient {
            gradient: self.dy,
            tokens: self.tokens,
            out,
            workspace,
            first_token,
            accumulate,
        });
        restore.into_iter().for_each(|restore| builder.kernel(restore));
    }
}
