//! Data for a run that was given none: normal random rows, and `x + gelu(x A^T) B^T` for fixed random `A` and `B`.
//! A bare model's targets leave out `x`. A row depends on the seed, the step and its place in the batch alone.

use super::Recipe;
use crate::program::kernels::Normal;
use crate::program::{Builder, Draw, Epilogue, Function, Gemm, Layout, View};
use crate::values::encode;
use gpu_kernels::random::normal;
use std::ops::Range;

const WIDTH: u64 = 64;
/// They set these generators apart from that of the model's weights.
const ROWS_SALT: u64 = 1 << 63;
const WEIGHTS_SALT: u64 = 1 << 62;

/// Emits some rows of the step's batch.
pub fn rows(builder: &mut Builder, recipe: &Recipe, rows: Range<u64>) -> View {
    let out = builder.temporary(recipe.dtype, rows.end - rows.start, recipe.model.d_model);
    let draw = Draw { first: rows.start * out.mat.cols, ..Draw::each_step(recipe.seed ^ ROWS_SALT) };
    builder.kernel(Normal { out, step: builder.step(), draw });
    out
}

pub struct Teacher {
    weights: [View; 2],
    bare: bool,
}

impl Teacher {
    pub fn new(builder: &mut Builder, recipe: &Recipe) -> Self {
        let dtype = recipe.dtype;
        let seed = recipe.seed ^ WEIGHTS_SALT;
        let d_model = recipe.model.d_model;
        let weights = [(0, WIDTH, d_model), (1, d_model, WIDTH)].map(|(draw, rows, cols)| {
            let element = move |index| normal(seed, draw, index) / (cols as f32).sqrt();
            builder.initialised(dtype, rows, cols, move || {
                encode(dtype, &(0..rows * cols).map(element).collect::<Vec<_>>())
            })
        });
        Self { weights, bare: recipe.model.bare }
    }

    /// Emits the targets of some rows.
    pub fn targets(&self, builder: &mut Builder, x: View) -> View {
        let hidden = builder.temporary(x.mat.dtype, x.mat.rows, WIDTH);
        let y = builder.like(x);
        let last = if self.bare { Epilogue::store(y) } else { Epilogue::new(Function::Add, y, &[x]) };
        for (input, weight, epilogue) in
            [(x, 0, Epilogue::new(Function::Gelu, hidden, &[])), (hidden, 1, last)]
        {
            builder.kernel(Gemm::new(Layout::Forward, input, self.weights[weight], epilogue));
        }
        y
    }
}
