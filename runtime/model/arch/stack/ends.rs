//! The two ends of a stack: the module that gives it its input, and the one that takes its loss.

use super::Stack;
use super::teacher::{RandomInputs, Teacher};
use crate::model::layers::loss::MeanSquaredError;
use crate::model::module::{Context, Layer, Microbatch, Module};
use crate::model::{DataSource, Feed, Recipe, TokenRows};
use crate::program::{Axis, Builder, DType, View};

/// Gives the microbatches of the first and the last stage their inputs and targets. See
/// [`crate::model::arch::Architecture::attach_data`].
pub(super) fn attach_data(
    stack: &Stack,
    recipe: &Recipe,
    builder: &mut Builder,
    microbatches: &mut [Microbatch],
) -> Vec<Feed> {
    let pipeline = builder.group(Axis::Pp);
    let is_first = pipeline.me == 0;
    let is_last = pipeline.me + 1 == pipeline.size;
    let mut feeds = Vec::new();
    if !is_first && !is_last {
        return feeds;
    }
    if recipe.source == DataSource::Teacher {
        // The last stage draws the inputs too, and makes the targets from them.
        for microbatch in microbatches {
            microbatch.inputs =
                Some(builder.temporary(recipe.dtype, microbatch.local_count(), stack.d_model));
        }
        return feeds;
    }

    let tokens: u64 = microbatches.iter().map(Microbatch::local_count).sum();
    let buffer =
        builder.feed(recipe.dtype, tokens * (u64::from(is_first) + u64::from(is_last)), stack.d_model);
    let mut rows_used = 0;
    for microbatch in microbatches {
        let first = microbatch.local_tokens.start;
        let count = microbatch.local_count();
        let mut add_feed = |feed: fn(TokenRows) -> Feed| {
            let view = buffer.rows(rows_used, count);
            rows_used += count;
            feeds.push(feed(TokenRows { first, view }));
            view
        };
        microbatch.inputs = is_first.then(|| add_feed(Feed::Inputs));
        microbatch.targets = is_last.then(|| add_feed(Feed::Targets));
    }
    feeds
}

/// The first module: the tokens that the host fed, or random ones.
#[derive(Clone, Copy)]
pub(super) struct StackInput {
    random: Option<RandomInputs>,
}

impl StackInput {
    pub fn new(recipe: &Recipe) -> Self {
        Self { random: (recipe.source == DataSource::Teacher).then(|| RandomInputs::new(recipe.seed)) }
    }

    fn of(self, microbatch: &Microbatch) -> InputLayer {
        let view = microbatch.inputs.unwrap_or_default();
        InputLayer { random: self.random, inputs: TokenRows { first: microbatch.local_tokens.start, view } }
    }
}

impl Module for StackInput {
    fn layer(&self, _ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        Box::new(self.of(microbatch))
    }
}

struct InputLayer {
    random: Option<RandomInputs>,
    inputs: TokenRows,
}

impl InputLayer {
    /// A stage that has both ends of the model draws random inputs once, and uses them at both.
    fn emit(&self, builder: &mut Builder) -> View {
        if let Some(random) = self.random
            && builder.is_first_write(self.inputs.view)
        {
            random.emit(builder, self.inputs);
        }
        self.inputs.view
    }
}

impl Layer for InputLayer {
    fn forward(&mut self, ctx: &mut Context, _x: View) -> View {
        self.emit(&mut ctx.builder)
    }

    fn input_gradient(&mut self, _ctx: &mut Context, dy: View) -> View {
        dy
    }
}

/// The last module: the mean squared error against the targets that the host fed, or against the teacher's.
#[derive(Clone, Copy)]
pub(super) struct StackLoss {
    input: StackInput,
    teacher: Option<Teacher>,
    batch: u64,
    /// Whether this rank's loss counts. Of the tensor-parallel ranks that hold the same tokens, only the first's does.
    reports: bool,
}

impl StackLoss {
    pub fn new(stack: &Stack, recipe: &Recipe, builder: &mut Builder) -> Self {
        Self {
            input: StackInput::new(recipe),
            teacher: (recipe.source == DataSource::Teacher).then(|| Teacher::new(builder, stack, recipe)),
            batch: recipe.batch,
            reports: recipe.parallelism.sp || builder.group(Axis::Tp).me == 0,
        }
    }
}

impl Module for StackLoss {
    fn layer(&self, _ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        let input = self.input.of(microbatch);
        Box::new(LossLayer { module: *self, input, targets: microbatch.targets, gradient: View::default() })
    }
}

struct LossLayer {
    module: StackLoss,
    input: InputLayer,
    targets: Option<View>,
    gradient: View,
}

impl LossLayer {
    /// Emits the teacher's targets, unless the host feeds the targets or they have been emitted already.
    fn make_targets(&mut self, builder: &mut Builder) {
        if let Some(teacher) = self.module.teacher.filter(|_| self.targets.is_none()) {
            let inputs = self.input.emit(builder);
            self.targets = Some(teacher.emit_targets(builder, inputs));
        }
    }
}

impl Layer for LossLayer {
    fn prefetch(&mut self, ctx: &mut Context) {
        self.make_targets(&mut ctx.builder);
    }

    fn forward(&mut self, ctx: &mut Context, output: View) -> View {
        let builder = &mut ctx.builder;
        self.make_targets(builder);
        if let Some(inspection) = &mut ctx.inspection {
            inspection.outputs.push(TokenRows { first: self.input.inputs.first, view: builder.keep(output) });
        }
        let loss = if self.module.reports { ctx.totals.loss() } else { builder.temporary(DType::F32, 1, 1) };
        self.gradient =
            MeanSquaredError { output, targets: self.targets, total_tokens: self.module.batch, loss }
                .emit(builder);
        output
    }

    fn input_gradient(&mut self, _ctx: &mut Context, _dy: View) -> View {
        self.gradient
    }
}
