//! Losses, which a model's last layer emits.

use crate::program::kernels::SquaredError;
use crate::program::{Accumulator, Builder, View};

/// One microbatch's term of a mean squared error.
pub struct MeanSquaredError {
    pub output: View,
    /// Without targets, the output is compared with zeros.
    pub targets: Option<View>,
    /// The tokens that the mean is taken over, in all microbatches.
    pub total_tokens: u64,
    /// The f32 that the step's terms add up in.
    pub loss: View,
}

impl MeanSquaredError {
    /// Emits the term, and returns its gradient with respect to the output.
    pub fn emit(self, builder: &mut Builder) -> View {
        let Self { output, targets, total_tokens, loss } = self;
        let Accumulator { out: loss, accumulate } = builder.accumulator(loss);
        let scale = (1.0 / (total_tokens * output.mat.cols) as f64) as f32;
        let gradient = builder.like(output);
        builder.kernel(SquaredError {
            input: output,
            target: targets,
            scale,
            loss,
            accumulate,
            gradient: Some(gradient),
        });
        gradient
    }
}
