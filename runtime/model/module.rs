//! What a model is made of: a [`Module`] owns weights, and makes a [`Layer`] for each [`Microbatch`].

use super::Inspection;
use super::optimizer::StepTotals;
use super::params::{ParamId, Params};
use crate::program::{Accumulator, Builder, Tag, View};
use std::ops::Range;

/// A part of a model on one rank. It declares its weights when it is constructed, and serves every microbatch and
/// every routine.
pub trait Module {
    /// Makes the layer that takes one microbatch forward and backward. It may allocate temporaries, and emits no op.
    fn layer(&self, ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer>;
}

/// A layer that needs nothing from the microbatch is its own module: each microbatch gets a copy.
impl<L: Layer + Clone + 'static> Module for L {
    fn layer(&self, _ctx: &mut Context, _microbatch: &Microbatch) -> Box<dyn Layer> {
        Box::new(self.clone())
    }
}

/// A function `y = f(x)` of a `[tokens, features]` matrix, with its backward pass written beside it.
///
/// One value serves one microbatch, and keeps the views that its later passes need. Its methods are called at most once
/// each, in this order. It may emit ops whose results go unused, since they are dropped later.
///
/// A model's first layer ignores `x` and reads the microbatch. Its last layer is the loss, which ignores `dy`.
pub trait Layer {
    /// Emits work that does not need `x`. It is called only where the stage would otherwise wait for `x` to arrive.
    fn prefetch(&mut self, _ctx: &mut Context) {}

    /// Emits `y = f(x)` and returns `y`.
    fn forward(&mut self, ctx: &mut Context, x: View) -> View;

    /// Emits the loss's gradient with respect to `x`, given that with respect to `y`, and returns it.
    fn input_gradient(&mut self, ctx: &mut Context, dy: View) -> View;

    /// Emits the gradients of its weights, into [`Context::gradient`].
    fn weight_gradient(&self, _ctx: &mut Context) {}
}

/// The tokens that pass through the model together, and what modules may read of them beside their input.
#[derive(Clone, Debug, Default)]
pub struct Microbatch {
    /// Its place among the replica's microbatches.
    pub index: usize,
    /// Its tokens, counted from the start of the step's whole batch.
    pub tokens: Range<u64>,
    /// Those of them that this rank holds between blocks: all of them, unless the run is sequence-parallel.
    pub local_tokens: Range<u64>,
    /// With sequence parallelism, how many tokens each member of the tensor-parallel group holds between blocks.
    pub sequence_counts: Option<Vec<u64>>,
    /// How many tokens each member of the expert-parallel group has in its microbatch of this index.
    pub expert_group_counts: Vec<u64>,
    /// The model's input, on a stage that reads it: a stack's rows for the local tokens, or the ids of all tokens.
    pub inputs: Option<View>,
    /// The targets or labels of the same tokens, if the host supplies them.
    pub targets: Option<View>,
    /// In a language model, where its tokens stand in their documents.
    pub positions: Positions,
    /// See [`super::Feed::LossScale`]. Only a training step has it.
    pub loss_scale: Option<View>,
    /// See [`super::Feed::LogitsRow`].
    pub logits_row: Option<View>,
}

/// The positions of all of a microbatch's tokens, and what a stage's first attention layer derives from them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Positions {
    /// See [`super::Feed::Positions`].
    pub fed: View,
    /// `[tokens, head width]`: RoPE's cosines and sines.
    pub angles: View,
    /// Attention's list of tiles.
    pub tiles: View,
}

impl Microbatch {
    /// The number of its tokens.
    pub fn count(&self) -> u64 {
        self.tokens.end - self.tokens.start
    }

    /// The rows of an activation between blocks.
    pub fn local_count(&self) -> u64 {
        self.local_tokens.end - self.local_tokens.start
    }
}

/// The state that layers emit their ops through: the builder, the weights and the step's totals.
pub struct Context {
    pub builder: Builder,
    pub params: Params,
    /// Where layers add up the step's losses and routing counts. It is empty in a preset, which reports its own.
    pub totals: StepTotals,
    /// Where layers list the results that the host will read back, if it asked for them.
    pub inspection: Option<Inspection>,
}

impl Context {
    pub fn new(builder: Builder, params: Params) -> Self {
        Self { builder, params, totals: StepTotals::default(), inspection: None }
    }

    /// Where the next op writes a weight's gradient. The first write in a step stores, and later ones add.
    pub fn gradient(&mut self, id: ParamId) -> Accumulator {
        self.builder.accumulator(self.params.gradient(id))
    }

    /// Emits ops under a tag, and then goes back to the tag before.
    pub fn tagged<T>(&mut self, tag: Tag, emit: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.builder.tag, tag);
        let result = emit(self);
        self.builder.tag = before;
        result
    }
}

/// A module in a pipeline stage's list. [`super::params::WeightTable::end_module`] makes one that has weights.
pub struct StageModule {
    /// The layer number in the tags of its ops. A module that has one is a *block*, which can be recomputed.
    pub layer: Option<usize>,
    /// Its place among the rank's modules that declared weights. See [`Params::buckets_of`].
    pub ordinal: Option<usize>,
    pub module: Box<dyn Module>,
}

impl StageModule {
    /// A module that is not a block and has no gradients for the pipeline to sum over the replicas.
    pub fn new(module: impl Module + 'static) -> Self {
        Self { layer: None, ordinal: None, module: Box::new(module) }
    }
}
