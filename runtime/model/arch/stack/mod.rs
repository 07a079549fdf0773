//! A stack of equal feed-forward or expert blocks under a mean squared error: `--model mlp`, `swiglu` and `moe`.

mod ends;
mod names;
mod pretrained;
mod teacher;

pub use pretrained::StackSettings;

use super::{Architecture, CheckpointKey, ModelSizes, ModuleImport};
use crate::Result;
use crate::error::require;
use crate::model::layers::collectives::tensor_parallel;
use crate::model::layers::experts::{Experts, ExpertsConfig};
use crate::model::layers::mlp::{MlpShape, gelu_mlp, swiglu_mlp};
use crate::model::layers::residual::{Residual, ResidualConfig};
use crate::model::module::{Microbatch, StageModule};
use crate::model::params::WeightTable;
use crate::model::pipeline::PipelineStage;
use crate::model::recipe::{
    MAX_LAYERS, MAX_TOP_K, MAX_WIDTH, require_fp8_widths, require_not_negative, require_within,
};
use crate::model::{Feed, Parallelism, Purpose, Recipe, RoutineKind, Weight, split_range};
use crate::program::kernels::ExpertWeighting;
use crate::program::{Axis, Builder, CollectivePolicy, Mesh};
use ends::{StackInput, StackLoss};
use gpu_kernels::routing::MAX_EXPERTS;
use names::{BlockNames, NamingScheme};
use std::ops::Range;

/// The function `f` of a block `x + f(rmsnorm(x))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "tools", derive(clap::ValueEnum))]
pub enum Block {
    /// down(gelu(up(x))), with biases
    Mlp,
    /// down(silu(gate(x)) * up(x)), as in Llama
    Swiglu,
    /// A weighted sum of the top-k SwiGLU experts that a learned router picks
    Moe,
}

impl Block {
    /// Its value of `--model`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mlp => "mlp",
            Self::Swiglu => "swiglu",
            Self::Moe => "moe",
        }
    }
}

/// The sizes and settings of a stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stack {
    pub block: Block,
    pub layers: usize,
    pub d_model: u64,
    /// The hidden width of a block, or of each of its experts.
    pub hidden: u64,
    /// This and `top_k` are 1 unless the block is [`Block::Moe`].
    pub experts: usize,
    pub top_k: usize,
    /// Whether a block is `f(x)` alone.
    pub bare: bool,
    /// Each expert layer adds `balance * experts * sum(load * mean probability)` to the loss. An expert's load is its
    /// fraction of all the choices in the step before, and carries no gradient.
    pub balance: f32,
    /// Added to the mean square in the norm.
    pub epsilon: f32,
}

/// What a block needs to know of the run that it is built for. None of it changes the whole model's weights.
#[derive(Clone, Copy, Default)]
struct BlockSettings {
    batch: u64,
    sequence_parallel: bool,
}

impl Stack {
    /// Builds one block. The order in which it declares its weights decides their random initial values, and their
    /// order in a checkpoint.
    fn block(
        &self,
        table: &mut WeightTable,
        layer: usize,
        names: &BlockNames,
        settings: BlockSettings,
    ) -> StageModule {
        let Self { experts, top_k, balance, .. } = *self;
        let shape = self.mlp_shape();
        table.begin_module(Some(layer), layer as u32);
        let f = match self.block {
            Block::Mlp => {
                tensor_parallel(gelu_mlp(table, shape, names.projections(), names.inside("up_proj.bias")))
            }
            Block::Swiglu => tensor_parallel(swiglu_mlp(table, shape, names.projections(), None)),
            Block::Moe => {
                // A single renormalised weight would be 1, and give the router no gradient.
                let weighting =
                    if top_k == 1 { ExpertWeighting::Probabilities } else { ExpertWeighting::Renormalized };
                let config =
                    ExpertsConfig { layer, shape, experts, top_k, weighting, balance, batch: settings.batch };
                tensor_parallel(Experts::new(table, config, names.router(), |expert| {
                    names.expert(expert).projections()
                }))
            }
        };
        let config = ResidualConfig {
            d_model: self.d_model,
            gain_name: (!self.bare).then(|| names.gain()),
            epsilon: self.epsilon,
            bias_name: (self.block == Block::Mlp).then(|| names.inside("down_proj.bias")),
            decays: true,
            sequence_parallel: settings.sequence_parallel,
        };
        let block = Residual::new(table, config, f);
        table.end_module(block)
    }

    /// The whole weights of one block, as a single rank would declare them.
    fn block_weights(&self, layer: usize, names: &BlockNames, seed: u64) -> Vec<Weight> {
        let mut table = WeightTable::new(Mesh::new(1, 1, 1), 0, seed);
        self.block(&mut table, layer, names, BlockSettings::default());
        table.into_weights()
    }

    fn mlp_shape(&self) -> MlpShape {
        MlpShape { d_model: self.d_model, hidden: self.hidden }
    }

    /// The number of elements in one block's weights.
    pub fn block_elements(&self) -> u64 {
        let weights = self.block_weights(0, &BlockNames::new(NamingScheme::Ours, 0), 0);
        weights.iter().map(|weight| weight.rows() * weight.cols()).sum()
    }

    /// Where to find its weights in a file of pretrained ones, from the file's layer `first_layer` on.
    pub fn imports(&self, first_layer: usize) -> impl Iterator<Item = ModuleImport> {
        (0..self.layers).map(move |layer| self.block_import(layer, first_layer.saturating_add(layer)))
    }
}

impl Architecture for Stack {
    fn validate(&self, recipe: &Recipe) -> Result<()> {
        let Self { layers, hidden, experts, top_k, .. } = *self;
        require_within("--layers", self.layers as u64, MAX_LAYERS)?;
        require_within("--d-model", self.d_model, MAX_WIDTH)?;
        require_within("--hidden", self.hidden, MAX_WIDTH)?;
        require_within("--experts", experts as u64, MAX_EXPERTS.into())?;
        require_within("--top-k", top_k as u64, MAX_TOP_K)?;
        require!(top_k <= experts, "--top-k {top_k} is more than the {experts} of --experts");
        require!(self.block == Block::Moe || experts == 1, "--experts is only for --model moe");
        require_not_negative("--balance", self.balance)?;
        require_not_negative("--norm-eps", self.epsilon)?;

        let Parallelism { tp, pp, dp, ep, chunks, .. } = recipe.parallelism;
        require!(tp as u64 <= hidden, "--tp {tp} is more than the {hidden} of --hidden");
        require!(ep == 1 || self.block == Block::Moe, "--ep is only for --model moe");
        require!(dp % ep == 0, "--ep {ep} does not divide --dp {dp}");
        require!(experts % ep == 0, "--ep {ep} does not divide --experts {experts}");
        require!(
            layers >= pp * chunks,
            "--layers {layers} is too few for {pp} stages (--pp) of {chunks} chunks: each needs a layer"
        );
        if recipe.fp8 {
            require!(
                self.block != Block::Moe,
                "--dtype fp8 is for dense GEMMs, and --model moe has none: use bf16"
            );
            require_fp8_widths([("--d-model", self.d_model, 1), ("--hidden", hidden, tp)])?;
        }
        require!(recipe.seq_len == 1, "--seq-len is only for a language model");
        require!(
            recipe.purpose == Purpose::Train,
            "only a language model can be evaluated, or generate text"
        );
        Ok(())
    }

    fn sizes(&self) -> ModelSizes {
        ModelSizes { layers: self.layers, d_model: self.d_model, experts: self.experts, top_k: self.top_k }
    }

    fn elements(&self) -> u64 {
        self.block_elements().saturating_mul(self.layers as u64)
    }

    fn weights(&self, seed: u64) -> Vec<Weight> {
        let of_layer = |layer| self.block_weights(layer, &BlockNames::new(NamingScheme::Ours, layer), seed);
        (0..self.layers).flat_map(of_layer).collect()
    }

    fn weight_count(&self) -> usize {
        self.layers * self.block_weights(0, &BlockNames::new(NamingScheme::Ours, 0), 0).len()
    }

    fn flops_per_token(&self, _seq_len: u64) -> f64 {
        let width = match self.block {
            Block::Mlp => 2 * self.hidden,
            Block::Swiglu => 3 * self.hidden,
            Block::Moe => 3 * self.hidden * self.top_k as u64 + self.experts as u64,
        };
        6.0 * self.layers as f64 * self.d_model as f64 * width as f64
    }

    fn expert_load_shape(&self) -> Option<[usize; 2]> {
        (self.block == Block::Moe).then_some([self.layers, self.experts])
    }

    fn chunk_layers(&self, recipe: &Recipe) -> Vec<Range<usize>> {
        let count = recipe.parallelism.pp * recipe.parallelism.chunks;
        let of_chunk = |chunk| split_range(0..self.layers as u64, count, chunk);
        (0..count).map(of_chunk).map(|layers| layers.start as usize..layers.end as usize).collect()
    }

    fn stage(&self, recipe: &Recipe, table: &mut WeightTable, builder: &mut Builder) -> PipelineStage {
        let layout = &recipe.parallelism;
        let stage = table.group(Axis::Pp).me;
        let settings = BlockSettings { batch: recipe.batch, sequence_parallel: layout.sp };
        let mut chunks = Vec::new();
        for layers in self.chunk_layers(recipe).into_iter().skip(stage).step_by(layout.pp) {
            let mut modules = Vec::new();
            if layers.start == 0 {
                modules.push(StageModule::new(StackInput::new(recipe)));
            }
            for layer in layers.clone() {
                modules.push(self.block(table, layer, &BlockNames::new(NamingScheme::Ours, layer), settings));
            }
            if layers.end == self.layers {
                modules.push(StageModule::new(StackLoss::new(self, recipe, builder)));
            }
            chunks.push(modules);
        }
        PipelineStage { chunks, dtype: recipe.dtype, width: self.d_model }
    }

    fn attach_data(
        &self,
        recipe: &Recipe,
        _kind: RoutineKind,
        builder: &mut Builder,
        microbatches: &mut [Microbatch],
    ) -> Vec<Feed> {
        ends::attach_data(self, recipe, builder, microbatches)
    }

    fn collective_policy(&self, layout: &Parallelism) -> CollectivePolicy {
        // With unaligned shards the fused kernels might suit only some members of a group.
        if self.mlp_shape().has_aligned_shards(layout.tp) {
            CollectivePolicy::Fused
        } else {
            CollectivePolicy::Unfused
        }
    }

    fn checkpoint_keys(&self) -> Vec<CheckpointKey> {
        let Self { block, layers, d_model, hidden, experts, top_k, bare, balance, epsilon } = *self;
        vec![
            CheckpointKey::fixed("model", block.name()),
            CheckpointKey::fixed("layers", layers),
            CheckpointKey::fixed("d-model", d_model),
            CheckpointKey::fixed("hidden", hidden),
            CheckpointKey::fixed("experts", experts),
            CheckpointKey::fixed("top-k", top_k),
            CheckpointKey::fixed("bare", bare),
            CheckpointKey::changeable("balance", balance),
            CheckpointKey::changeable("norm-eps", epsilon),
        ]
    }
}
