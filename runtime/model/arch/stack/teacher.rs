//! Data for a run that was given none. The inputs are normal random tokens, and the targets are `x + gelu(x A^T) B^T`
//! for fixed random `A` and `B`. A bare model's targets leave out `x`. A token depends only on the seed, the step and
//! its place in the batch.

use super::Stack;
use crate::model::{Recipe, TokenRows};
use crate::program::kernels::Normal;
use crate::program::{Builder, Draw, Epilogue, Function, Gemm, Layout, View};
use crate::values::encode;
use gpu_kernels::random::normal;

const HIDDEN: u64 = 64;
/// The seed is XORed with these, so that the inputs, the teacher's weights and the model's weights are independent.
const INPUTS_SALT: u64 = 1 << 63;
const WEIGHTS_SALT: u64 = 1 << 62;

#[derive(Clone, Copy)]
pub(super) struct RandomInputs {
    seed: u64,
}

impl RandomInputs {
    pub fn new(seed: u64) -> Self {
        Self { seed: seed ^ INPUTS_SALT }
    }

    /// Emits the draw of some tokens of the step's batch.
    pub fn emit(self, builder: &mut Builder, TokenRows { first, view }: TokenRows) {
        let draw = Draw { first: first * view.mat.cols, ..Draw::each_step(self.seed) };
        builder.kernel(Normal { out: view, step: builder.step(), draw });
    }
}

#[derive(Clone, Copy)]
pub(super) struct Teacher {
    /// `A`: `[HIDDEN, d_model]`.
    up: View,
    /// `B`: `[d_model, HIDDEN]`.
    down: View,
    bare: bool,
}

impl Teacher {
    pub fn new(builder: &mut Builder, stack: &Stack, recipe: &Recipe) -> Self {
        let dtype = recipe.dtype;
        let seed = recipe.seed ^ WEIGHTS_SALT;
        let mut matrix = |draw, rows: u64, cols: u64| {
            let element = move |index| normal(seed, draw, index) / (cols as f32).sqrt();
            builder.initialised(dtype, rows, cols, move || {
                encode(dtype, &(0..rows * cols).map(element).collect::<Vec<_>>())
            })
        };
        Self {
            up: matrix(0, HIDDEN, stack.d_model),
            down: matrix(1, stack.d_model, HIDDEN),
            bare: stack.bare,
        }
    }

    /// Emits the targets of some tokens, and returns them.
    pub fn emit_targets(&self, builder: &mut Builder, x: View) -> View {
        let hidden = builder.temporary(x.mat.dtype, x.mat.rows, HIDDEN);
        let y = builder.like(x);
        let last = if self.bare { Epilogue::store(y) } else { Epilogue::new(Function::Add, y, &[x]) };
        builder.kernel(Gemm::new(Layout::Forward, x, self.up, Epilogue::new(Function::Gelu, hidden, &[])));
        builder.kernel(Gemm::new(Layout::Forward, hidden, self.down, last));
        y
    }
}
