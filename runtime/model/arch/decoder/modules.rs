//! A decoder's modules, and the names of their weights.
//!
//! The order in which a module declares its weights decides their random initial values, and their order in a
//! checkpoint.

use super::{Decoder, DecoderExperts, Family};
use crate::model::layers::attention::{AttentionConfig, self_attention};
use crate::model::layers::collectives::{TensorParallelEdge, tensor_parallel};
use crate::model::layers::embedding::{TokenEmbedding, VocabularyShard};
use crate::model::layers::experts::{Experts, ExpertsConfig};
use crate::model::layers::head::{CrossEntropyHead, LogitsHead};
use crate::model::layers::mlp::{MlpShape, ProjectionNames, swiglu_mlp};
use crate::model::layers::norm::RmsNorm;
use crate::model::layers::residual::{Residual, ResidualConfig, between_blocks};
use crate::model::layers::sequential::Sequential;
use crate::model::module::{Context, Layer, Microbatch, Module, StageModule};
use crate::model::params::{Copies, Init, WeightShape, WeightTable};
use crate::model::{Purpose, TokenRows, Weight};
use crate::program::kernels::ExpertWeighting;
use crate::program::{Axis, View};
use std::ops::Range;

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";

/// What the modules need to know of the run that they are built for. None of it changes the whole model's weights.
#[derive(Clone, Copy)]
pub(super) struct RunShape {
    pub purpose: Purpose,
    pub batch: u64,
    pub seq_len: u64,
    pub sequence_parallel: bool,
}

/// Builds one rank's modules, in the model's order.
pub(super) struct ModuleBuilder<'a> {
    decoder: &'a Decoder,
    run: RunShape,
    table: &'a mut WeightTable,
    /// The embedding's matrix, if this rank has declared it.
    embedding: Option<VocabularyShard>,
}

impl<'a> ModuleBuilder<'a> {
    pub fn new(decoder: &'a Decoder, run: RunShape, table: &'a mut WeightTable) -> Self {
        table.set_deviation(decoder.initial_deviation);
        table.join_small_buckets();
        Self { decoder, run, table, embedding: None }
    }

    pub fn embedding(&mut self) -> StageModule {
        self.table.begin_module(None, 0);
        let shard = self.vocabulary_matrix(EMBEDDING);
        self.embedding = Some(shard);
        let lookup = TokenEmbedding { shard, padding_token: self.decoder.padding_token };
        self.table.end_module(Sequential::default().then(lookup).then(TensorParallelEdge::Leave))
    }

    /// Two modules for each layer: its attention, and its MLP or experts.
    pub fn layers(&mut self, layers: Range<usize>) -> Vec<StageModule> {
        layers.flat_map(|layer| [self.attention(layer), self.feed_forward(layer)]).collect()
    }

    pub fn head(&mut self) -> StageModule {
        let Decoder { layers, d_model, epsilon, tied, .. } = *self.decoder;
        // A tied head on another stage declares the embedding again, and must draw the same values for it.
        self.table.begin_module(None, if tied { 0 } else { 2 * layers as u32 + 1 });
        let shard = match self.embedding {
            Some(shard) if tied => shard,
            _ => self.vocabulary_matrix(if tied { EMBEDDING } else { HEAD }),
        };
        let gain = Weight::new("model.norm.weight", WeightShape::Vector(d_model), Init::Ones);
        let summed_over = between_blocks(self.run.sequence_parallel);
        let gain = self.table.declare(Weight { summed_over, decays: false, ..gain });
        let normed = Sequential::default().then(InspectedOutput).then(RmsNorm::new(gain, epsilon));
        self.table.end_module(if self.run.purpose == Purpose::Generate {
            normed.then(LogitsHead(shard))
        } else {
            normed.then(TensorParallelEdge::Enter).then(CrossEntropyHead(shard))
        })
    }

    fn vocabulary_matrix(&mut self, name: &str) -> VocabularyShard {
        let Decoder { vocabulary, d_model, tied, .. } = *self.decoder;
        let stages = self.table.group(Axis::Pp).size;
        let shape = WeightShape::Matrix { rows: vocabulary, cols: d_model };
        let copies = (tied && stages > 1).then(|| Copies { axis: Axis::Pp, members: vec![0, stages - 1] });
        let weight = Weight { copies, ..Weight::new(name, shape, self.table.normal_init()) };
        VocabularyShard::declare(self.table, weight)
    }

    fn attention(&mut self, layer: usize) -> StageModule {
        let Decoder { d_model, heads, kv_heads, head_width, qkv_bias, qk_norm, epsilon, .. } = *self.decoder;
        let config = AttentionConfig {
            d_model,
            heads,
            kv_heads,
            head_width,
            qkv_bias,
            qk_norm,
            epsilon,
            frequencies: self.decoder.rope.frequencies(head_width).expect("the sizes were validated"),
            seq_len: self.run.seq_len,
        };
        self.table.begin_module(Some(layer), 2 * layer as u32 + 1);
        let prefix = format!("model.layers.{layer}.self_attn.");
        let inner = self_attention(self.table, config, &prefix);
        let bias_name = self.decoder.output_bias.then(|| format!("{prefix}o_proj.bias"));
        self.residual(inner, format!("model.layers.{layer}.input_layernorm.weight"), bias_name)
    }

    fn feed_forward(&mut self, layer: usize) -> StageModule {
        let Decoder { d_model, hidden, mlp_bias, .. } = *self.decoder;
        self.table.begin_module(Some(layer), 2 * layer as u32 + 2);
        let gain_name = format!("model.layers.{layer}.post_attention_layernorm.weight");
        if let Some(experts) = self.decoder.experts_of(layer) {
            let inner = self.experts(layer, experts);
            return self.residual(inner, gain_name, None);
        }
        let prefix = format!("model.layers.{layer}.mlp.");
        let bias_name = |projection| format!("{prefix}{projection}.bias");
        let biases = mlp_bias.then(|| ["gate_proj", "up_proj"].map(bias_name));
        let inner = swiglu_mlp(self.table, MlpShape { d_model, hidden }, projections(&prefix), biases);
        self.residual(inner, gain_name, mlp_bias.then(|| bias_name("down_proj")))
    }

    fn experts(&mut self, layer: usize, experts: DecoderExperts) -> Experts {
        let decoder = self.decoder;
        let config = ExpertsConfig {
            layer: decoder.expert_layers_before(layer),
            shape: MlpShape { d_model: decoder.d_model, hidden: experts.hidden },
            experts: experts.count,
            top_k: experts.top_k,
            weighting: if experts.renormalize {
                ExpertWeighting::Renormalized
            } else {
                ExpertWeighting::Probabilities
            },
            // transformers takes a mean over the layers, and its loads add up to top-k where ours add up to 1.
            balance: experts.balance * experts.top_k as f32
                / decoder.expert_layers_before(decoder.layers) as f32,
            batch: self.run.batch,
        };
        Experts::new(self.table, config, decoder.router_name(layer), |expert| {
            decoder.expert_names(layer, expert)
        })
    }

    /// Ends a module as `x + inner(rmsnorm(x)) + bias`.
    fn residual(
        &mut self,
        inner: impl Module + 'static,
        gain_name: String,
        bias_name: Option<String>,
    ) -> StageModule {
        let config = ResidualConfig {
            d_model: self.decoder.d_model,
            gain_name: Some(gain_name),
            epsilon: self.decoder.epsilon,
            bias_name,
            decays: false,
            sequence_parallel: self.run.sequence_parallel,
        };
        let block = Residual::new(self.table, config, tensor_parallel(inner));
        self.table.end_module(block)
    }
}

fn projections(prefix: &str) -> ProjectionNames {
    let [gate, up, down] = ["gate_proj", "up_proj", "down_proj"].map(|name| format!("{prefix}{name}.weight"));
    ProjectionNames { gate, up, down }
}

impl Decoder {
    fn experts_prefix(&self, layer: usize) -> String {
        let block = if self.family == Family::Mixtral { "block_sparse_moe" } else { "mlp" };
        format!("model.layers.{layer}.{block}.")
    }

    /// The names of the matrices whose outputs are added to the residual stream.
    pub fn residual_projections(&self) -> impl Iterator<Item = String> {
        (0..self.layers).flat_map(move |layer| {
            let experts = 0..self.experts_of(layer).map_or(0, |experts| experts.count);
            let own = ["self_attn.o_proj", "mlp.down_proj"]
                .map(|name| format!("model.layers.{layer}.{name}.weight"));
            experts.map(move |expert| self.expert_names(layer, expert).down).chain(own)
        })
    }

    pub(super) fn router_name(&self, layer: usize) -> String {
        self.experts_prefix(layer) + "gate.weight"
    }

    pub(super) fn expert_names(&self, layer: usize, expert: usize) -> ProjectionNames {
        let prefix = format!("{}experts.{expert}.", self.experts_prefix(layer));
        if self.family != Family::Mixtral {
            return projections(&prefix);
        }
        let [gate, up, down] = ["w1", "w3", "w2"].map(|name| format!("{prefix}{name}.weight"));
        ProjectionNames { gate, up, down }
    }
}

/// Passes the last layer's output on, and keeps it for the host if the step is inspected.
struct InspectedOutput;

impl Module for InspectedOutput {
    fn layer(&self, _ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        Box::new(InspectedOutputLayer { first_token: microbatch.local_tokens.start })
    }
}

struct InspectedOutputLayer {
    first_token: u64,
}

impl Layer for InspectedOutputLayer {
    fn forward(&mut self, ctx: &mut Context, x: View) -> View {
        if let Some(inspection) = &mut ctx.inspection {
            inspection.outputs.push(TokenRows { first: self.first_token, view: ctx.builder.keep(x) });
        }
        x
    }

    fn input_gradient(&mut self, _ctx: &mut Context, dy: View) -> View {
        dy
    }
}
