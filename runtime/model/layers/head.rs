//! A language model's head: its logits, with their cross-entropy or for one token alone.

use super::embedding::VocabularyShard;
use super::mlp::ALIGNMENT;
use crate::model::module::{Context, Layer, Microbatch, Module};
use crate::program::kernels::{
    CrossEntropy, CrossEntropyGradient, CrossEntropyLoss, LogitStatistics, Pack, STATISTICS, Sum,
};
use crate::program::{Accumulator, Axis, Builder, DType, Epilogue, Gemm, Layout, Operation, Over, View};

/// The most tokens whose logits exist at once. It is halved where they would take more than [`CHUNK_BYTES`].
const CHUNK_TOKENS: u64 = 8192;
const CHUNK_BYTES: u64 = 1 << 30;
/// A chunk is a whole number of the GEMMs' tallest tiles.
const CHUNK_ALIGNMENT: u64 = 256;

/// The logits and their cross-entropy with the microbatch's labels. It takes all of the microbatch's tokens, and its
/// input gradient is a partial sum, to be added up over the tensor-parallel group.
///
/// It works through the tokens in chunks. Each chunk's logits become their own gradient, and both gradient GEMMs follow
/// at once, all in the forward pass. So no logits are kept for the backward pass.
pub struct CrossEntropyHead(pub VocabularyShard);

impl Module for CrossEntropyHead {
    fn layer(&self, _ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        Box::new(CrossEntropyHeadLayer {
            shard: self.0,
            labels: microbatch.targets.unwrap_or_default(),
            scale: microbatch.loss_scale,
            dx: View::default(),
        })
    }
}

struct CrossEntropyHeadLayer {
    shard: VocabularyShard,
    labels: View,
    /// The gradient of each token's loss. An evaluation has none, and emits no gradient.
    scale: Option<View>,
    dx: View,
}

impl CrossEntropyHeadLayer {
    /// The tokens in a chunk. It must be the same on every tensor-parallel rank, since they gather each chunk's
    /// statistics.
    fn chunk_tokens(&self, x: View, tp: usize) -> u64 {
        let bytes = CHUNK_TOKENS * self.shard.vocabulary.div_ceil(tp as u64) * x.mat.dtype.bytes();
        let most = if bytes > CHUNK_BYTES { CHUNK_TOKENS / 2 } else { CHUNK_TOKENS };
        x.mat.rows.div_ceil(x.mat.rows.div_ceil(most)).next_multiple_of(CHUNK_ALIGNMENT)
    }

    /// Emits a chunk's losses. In training it also turns the logits into their gradient.
    fn cross_entropy(&self, builder: &mut Builder, logits: View, labels: View, losses: View) {
        let tp = builder.group(Axis::Tp).size;
        let first_token = self.shard.first_token;
        if let Some(scale) = self.scale.filter(|_| tp == 1) {
            return builder.kernel(CrossEntropy { labels, scale, logits, losses });
        }
        let tokens = logits.mat.rows;
        let own = builder.temporary(DType::F32, tokens, STATISTICS);
        builder.kernel(LogitStatistics { logits, labels, out: own, first_token });
        let mut statistics = own;
        if tp > 1 {
            statistics = builder.temporary(DType::F32, tp as u64 * tokens, STATISTICS);
            let counts = vec![tokens; tp];
            builder.collective(Axis::Tp, Operation::AllGather { input: own, out: statistics, counts });
        }
        builder.kernel(CrossEntropyLoss { statistics, labels, losses });
        if let Some(scale) = self.scale {
            builder.kernel(CrossEntropyGradient { statistics, labels, scale, logits, first_token });
        }
    }

    /// Adds the microbatch's losses to the step's, with their scale if there is one.
    fn report(&self, ctx: &mut Context, losses: View) {
        let builder = &mut ctx.builder;
        if builder.group(Axis::Tp).me > 0 {
            // Every member has the same losses, and only the first reports them. In an evaluation the others make
            // theirs persistent. Otherwise their side of the all-gathers would be dropped as dead code.
            if self.scale.is_none() {
                builder.keep(losses);
            }
            return;
        }
        let Accumulator { out, accumulate } = builder.accumulator(ctx.totals.loss());
        let Some(scale) = self.scale else {
            return builder.kernel(Sum { input: losses, over: Over::All, out, accumulate });
        };
        let sum = builder.temporary(DType::F32, 1, 1);
        builder.kernel(Sum { input: losses, over: Over::All, out: sum, accumulate: false });
        // The scale is on the device, so a GEMM of one element multiplies by it.
        builder.kernel(Gemm::new(Layout::Forward, sum, scale, Accumulator { out, accumulate }.epilogue()));
    }
}

/// Emits `x W^T`, and returns it. Its rows start at multiples of 16 bytes, and the columns that are left after the
/// aligned ones get a GEMM of their own. So the fastest kernels serve any vocabulary.
fn emit_logits(builder: &mut Builder, x: View, weight: View, dtype: DType) -> View {
    let width = weight.mat.rows;
    let logits = builder.temporary(dtype, x.mat.rows, width.next_multiple_of(ALIGNMENT)).cols(0, width);
    let aligned = width - width % ALIGNMENT;
    for (first, count) in [(0, aligned), (aligned, width - aligned)] {
        if count > 0 {
            let epilogue = Epilogue::store(logits.cols(first, count));
            builder.kernel(Gemm::new(Layout::Forward, x, weight.rows(first, count), epilogue));
        }
    }
    logits
}

impl Layer for CrossEntropyHeadLayer {
    fn forward(&mut self, ctx: &mut Context, x: View) -> View {
        let weight = ctx.params.value(self.shard.matrix);
        let tokens = x.mat.rows;
        let losses = ctx.builder.temporary(DType::F32, tokens, 1);
        self.dx = ctx.builder.like(x);
        let each = self.chunk_tokens(x, ctx.builder.group(Axis::Tp).size);
        for first in (0..tokens).step_by(each as usize) {
            let chunk = |view: View| view.rows(first, each.min(tokens - first));
            let logits = emit_logits(&mut ctx.builder, chunk(x), weight, x.mat.dtype);
            self.cross_entropy(&mut ctx.builder, logits, chunk(self.labels), chunk(losses));
            if self.scale.is_some() {
                // The input's gradient goes first, so it is never next to the reduce-scatter of the result. The two
                // could be fused only on the ranks whose shards are aligned.
                ctx.builder.kernel(Gemm::new(
                    Layout::InputGradient,
                    logits,
                    weight,
                    Epilogue::store(chunk(self.dx)),
                ));
                let epilogue = ctx.gradient(self.shard.matrix).epilogue();
                ctx.builder.kernel(Gemm::new(Layout::WeightGradient, logits, chunk(x), epilogue));
            }
        }
        self.report(ctx, losses);
        losses
    }

    fn input_gradient(&mut self, _ctx: &mut Context, _dy: View) -> View {
        self.dx
    }
}

/// The logits of the token that the microbatch names, in f32, on a rank that has the whole vocabulary. They are kept
/// for the host. There is no backward pass.
pub struct LogitsHead(pub VocabularyShard);

impl Module for LogitsHead {
    fn layer(&self, _ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        Box::new(LogitsHeadLayer { shard: self.0, row: microbatch.logits_row.unwrap_or_default() })
    }
}

struct LogitsHeadLayer {
    shard: VocabularyShard,
    row: View,
}

impl Layer for LogitsHeadLayer {
    fn forward(&mut self, ctx: &mut Context, x: View) -> View {
        let builder = &mut ctx.builder;
        let token = builder.like(x.rows(0, 1));
        builder.kernel(Pack { input: x, index: self.row, limit: None, out: token });
        let logits = emit_logits(builder, token, ctx.params.value(self.shard.matrix), DType::F32);
        builder.keep(logits.shaped(1, logits.mat.cols))
    }

    fn input_gradient(&mut self, _ctx: &mut Context, _dy: View) -> View {
        unreachable!("a program that generates has no backward pass")
    }
}
