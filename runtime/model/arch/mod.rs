//! Architectures. Each one builds its modules, and owns its weights' names and its keys in a checkpoint.

pub mod decoder;
pub mod stack;

use super::module::Microbatch;
use super::params::WeightTable;
use super::pipeline::PipelineStage;
use super::{Feed, Parallelism, Recipe, RoutineKind, Weight};
use crate::Result;
use crate::program::{Builder, CollectivePolicy};
use decoder::Decoder;
use stack::Stack;
use std::ops::Range;

/// A model of any architecture.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Model {
    Stack(Stack),
    Decoder(Decoder),
}

/// The sizes that every architecture has.
#[derive(Clone, Copy, Debug)]
pub struct ModelSizes {
    pub layers: usize,
    pub d_model: u64,
    /// This and `top_k` are 1 in a model that has no experts.
    pub experts: usize,
    pub top_k: usize,
}

/// What lowering, checkpoints and plans ask of a model.
pub trait Architecture {
    /// Checks the model's sizes, and that it supports the recipe. The caller has checked the layout's sizes against
    /// their limits.
    fn validate(&self, recipe: &Recipe) -> Result<()>;

    fn sizes(&self) -> ModelSizes;

    /// The number of elements in all of its weights.
    fn elements(&self) -> u64;

    /// The whole model's weights, in the order of a checkpoint.
    fn weights(&self, seed: u64) -> Vec<Weight>;

    /// The length of [`Self::weights`], without listing them.
    fn weight_count(&self) -> usize;

    /// The FLOPs of one token's GEMMs and attention in a step, counted as usual: three times those of the forward pass.
    fn flops_per_token(&self, seq_len: u64) -> f64;

    /// With experts, the number of layers that have them and the number in each.
    fn expert_load_shape(&self) -> Option<[usize; 2]>;

    /// The layers of each of the model's chunks, in order. Chunk `c` is on stage `c % pp`.
    fn chunk_layers(&self, recipe: &Recipe) -> Vec<Range<usize>>;

    /// Builds the modules of the table's rank, and declares their weights in it.
    fn stage(&self, recipe: &Recipe, table: &mut WeightTable, builder: &mut Builder) -> PipelineStage;

    /// Gives each microbatch the views of its data, and returns those that the host must fill.
    fn attach_data(
        &self,
        recipe: &Recipe,
        kind: RoutineKind,
        builder: &mut Builder,
        microbatches: &mut [Microbatch],
    ) -> Vec<Feed>;

    /// How its collectives run under a layout. It must be the same for all ranks.
    fn collective_policy(&self, layout: &Parallelism) -> CollectivePolicy;

    /// What a checkpoint's header records of it. Opening a checkpoint requires each of these keys, so a key that is
    /// added here makes this architecture's earlier checkpoints unreadable.
    fn checkpoint_keys(&self) -> Vec<CheckpointKey>;
}

/// A setting that a checkpoint records, under the name of its flag, or of its key in `config.json`.
pub struct CheckpointKey {
    pub name: &'static str,
    pub value: String,
    pub rule: ResumeRule,
}

/// Whether a resumed run must have a setting's value, because it decides which tensors there are or what they mean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResumeRule {
    MayChange,
    /// The value must stay the same, and comes from a flag.
    SameFlag,
    /// The value must stay the same, and comes from `config.json`.
    SameConfigKey,
}

impl CheckpointKey {
    /// A flag that a resumed run must keep.
    pub fn fixed(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: value.to_string(), rule: ResumeRule::SameFlag }
    }

    /// A key of `config.json` that a resumed run must keep.
    pub fn of_config(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: value.to_string(), rule: ResumeRule::SameConfigKey }
    }

    /// A setting that a resumed run may change.
    pub fn changeable(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: value.to_string(), rule: ResumeRule::MayChange }
    }
}

/// Where one module's weights may be in a file of pretrained ones.
pub struct ModuleImport {
    /// Each weight, and the names that it may have there, in the order to try them.
    pub weights: Vec<(Weight, Vec<String>)>,
    /// A tensor whose name starts with one of these belongs to the module. If such a tensor is not among `weights`, the
    /// file is refused, because ignoring the tensor would change what the model computes.
    pub exclusive_prefixes: Vec<String>,
}
