//! Layers, schedules and the preset models. They lower to a [`crate::plan::Program`] and know no backend.

mod activation;
mod experts;
mod linear;
mod parallel;
mod parameter;
mod preset;
mod schedule;
mod spec;
mod step;
mod training;

pub use parameter::{Fill, Parameter, Weight};
pub use preset::{Mode, Preset, WORLD};
pub use spec::{Block, Model, Optimizer, OptimizerKind, Parallelism, Recipe, ScheduleKind, Source};
pub use step::{INPUT_GRADIENT_SUM, LOSS, Lowered};
pub use training::{Feed, Rows, State, Training, metric};

use crate::plan::{Builder, View};

/// A function of a matrix of rows, with its backward written beside it.
trait Layer {
    /// Emits `y = f(x)` and returns `y`.
    fn forward(&self, step: &mut Builder, x: View) -> View;

    /// Emits the loss's gradient with respect to `x`, given that with respect to `y`, and returns it.
    fn input_gradient(&self, step: &mut Builder, x: View, dy: View) -> View;

    /// Emits the gradients of its parameters, added to those of earlier microbatches if it is to `accumulate`.
    fn weight_gradient(&self, _step: &mut Builder, _x: View, _dy: View, _accumulate: bool) {}

    fn parameters(&self) -> &[Parameter] {
        &[]
    }
}
