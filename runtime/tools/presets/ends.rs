//! The two ends of a preset: its random input and its loss.

use super::{INPUT_GRADIENT_SUM, LOSS, Mode, Preset};
use crate::model::layers::loss::MeanSquaredError;
use crate::model::module::{Context, Layer, Microbatch, Module};
use crate::program::kernels::{Normal, Sum};
use crate::program::{Accumulator, Builder, Draw, Over, View};
use std::cell::Cell;
use std::rc::Rc;

/// The normal random tokens that a routine draws anew in each step.
#[derive(Clone, Copy)]
pub(super) struct RandomTokens {
    pub preset: Preset,
    pub seed: u64,
    /// How many microbatches a step draws.
    pub microbatches: u64,
}

impl RandomTokens {
    fn emit(&self, builder: &mut Builder, microbatch: usize) -> View {
        let out = builder.temporary(self.preset.dtype, self.preset.tokens(), self.preset.d_model);
        let draw =
            Draw { per_step: self.microbatches, index: microbatch as u64, ..Draw::each_step(self.seed) };
        builder.kernel(Normal { out, step: builder.step(), draw });
        out
    }
}

/// The first module. The expert modes pass a gradient back to it, as if layers came before them.
#[derive(Clone)]
pub(super) struct PresetInput {
    tokens: RandomTokens,
    /// The backward pass stores the view of the input's gradient here.
    gradient: Rc<Cell<Option<View>>>,
}

impl PresetInput {
    pub fn new(tokens: RandomTokens) -> Self {
        Self { tokens, gradient: Rc::default() }
    }

    /// The input's gradient, once the backward pass of an expert mode has been emitted.
    pub fn gradient(&self) -> Option<View> {
        self.gradient.get()
    }
}

impl Module for PresetInput {
    fn layer(&self, _ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        Box::new(PresetInputLayer { module: self.clone(), microbatch: microbatch.index })
    }
}

struct PresetInputLayer {
    module: PresetInput,
    microbatch: usize,
}

impl Layer for PresetInputLayer {
    fn forward(&mut self, ctx: &mut Context, _x: View) -> View {
        self.module.tokens.emit(&mut ctx.builder, self.microbatch)
    }

    fn input_gradient(&mut self, ctx: &mut Context, dy: View) -> View {
        if self.module.tokens.preset.mode.has_experts() {
            let Accumulator { out, accumulate } =
                ctx.builder.accumulator(ctx.builder.metric(INPUT_GRADIENT_SUM));
            ctx.builder.kernel(Sum { input: dy, over: Over::All, out, accumulate });
            self.module.gradient.set(Some(ctx.builder.keep(dy)));
        }
        dy
    }
}

/// The last module: the mean square of the output. The pipeline mode learns to give back its input instead.
pub(super) struct PresetLoss(pub RandomTokens);

impl Module for PresetLoss {
    fn layer(&self, _ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        Box::new(PresetLossLayer {
            tokens: self.0,
            microbatch: microbatch.index,
            targets: None,
            gradient: View::default(),
        })
    }
}

struct PresetLossLayer {
    tokens: RandomTokens,
    microbatch: usize,
    targets: Option<View>,
    gradient: View,
}

impl Layer for PresetLossLayer {
    fn prefetch(&mut self, ctx: &mut Context) {
        if self.tokens.preset.mode == Mode::Pp && self.targets.is_none() {
            self.targets = Some(self.tokens.emit(&mut ctx.builder, self.microbatch));
        }
    }

    fn forward(&mut self, ctx: &mut Context, output: View) -> View {
        self.prefetch(ctx);
        let total_tokens = output.mat.rows * self.tokens.microbatches;
        let loss = ctx.builder.metric(LOSS);
        self.gradient =
            MeanSquaredError { output, targets: self.targets, total_tokens, loss }.emit(&mut ctx.builder);
        output
    }

    fn input_gradient(&mut self, _ctx: &mut Context, _dy: View) -> View {
        self.gradient
    }
}
