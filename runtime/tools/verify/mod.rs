//! One step of a layout, compared with the unsharded model in float64.

mod compare;
mod matrix;
mod observe;
mod reference;
mod text;

pub use compare::{TensorComparison, VerifyReport};
pub use matrix::MatrixF64;
pub use observe::ObservedStep;
pub use reference::{Choices, NamedMatrices, ReferenceModel, ReferenceStep};

use crate::Result;
use crate::error::error;
use crate::files::{Array, Region};
use crate::model::arch::ModelSizes;
use crate::model::{DataSource, Init, Model, Recipe, Weight};
use crate::train::{Dataset, InitialState, WeightSource};
use crate::values::round;
use gpu_kernels::random::normal;
use std::collections::BTreeSet;

/// The random generator's stream numbers for the tensors that are not weights. The weights count up from 0.
const INPUTS: u64 = 1 << 63;
const TARGETS: u64 = INPUTS + 1;
const EXPERT_LOAD: u64 = INPUTS + 2;

/// All that goes into one step. The weights and tokens are exact in the recipe's type.
pub struct TestStep {
    pub recipe: Recipe,
    pub weights: NamedMatrices,
    /// A row for each token. A language model's has the token's id and its position.
    pub inputs: MatrixF64,
    /// A row for each token. A language model's has the label.
    pub targets: MatrixF64,
    /// `[layers, experts]`. It is far from uniform, because a uniform load gives the balance loss no gradient.
    pub expert_load: MatrixF64,
}

impl TestStep {
    /// Random weights and tokens.
    pub fn random(recipe: Recipe) -> Self {
        let Recipe { model, seed, dtype, .. } = recipe;
        let ModelSizes { layers, d_model, .. } = recipe.architecture().sizes();
        let exact = |matrix: MatrixF64| matrix.map(|value| round(dtype, value as f32).into());
        // Branches that shrink with the depth keep a deep model from magnifying its rounding errors.
        let residual_projections: BTreeSet<String> = match model {
            Model::Stack(stack) => stack.residual_projections().collect(),
            Model::Decoder(decoder) => decoder.residual_projections().collect(),
        };
        let values = |(weight, draw): (Weight, u64)| {
            let branches = if residual_projections.contains(&weight.name) { layers } else { 1 };
            let values = exact(test_weights(&weight, branches, seed, draw));
            (weight.name, values)
        };
        let [expert_layers, experts] = recipe.architecture().expert_load_shape().unwrap_or([layers, 1]);
        let odds =
            random(seed, EXPERT_LOAD, expert_layers, experts).map(|value| f64::from(value as f32).exp());
        let mut step = Self {
            recipe: Recipe { source: DataSource::Host, inspect: true, ..recipe },
            weights: recipe.weights().into_iter().zip(0..).map(values).collect(),
            inputs: MatrixF64::zeros(0, 0),
            targets: MatrixF64::zeros(0, 0),
            expert_load: odds
                .like(|row, col| f64::from((odds.at(row, col) / odds.row(row).iter().sum::<f64>()) as f32)),
        };
        match model {
            Model::Stack(_) => {
                let rows = |draw| exact(random(seed, draw, recipe.batch as usize, d_model as usize));
                step.inputs = rows(INPUTS);
                step.targets = rows(TARGETS);
            }
            Model::Decoder(decoder) => step.set_random_text(&decoder),
        }
        step
    }

    /// With a user's weights and next batch in place of the random ones, where there are any.
    pub fn new(recipe: Recipe, data: Option<&Dataset>, initial: &InitialState) -> Result<Self> {
        let mut step = Self::random(recipe);
        let exact = |cols: u64, values: Vec<f32>| {
            MatrixF64::from_f32(cols as usize, &values).map(|value| round(recipe.dtype, value as f32).into())
        };
        initial.check_integrity(0, 1)?;
        if !matches!(initial, InitialState::Fresh) {
            for weight in recipe.weights() {
                let values = exact(weight.cols(), initial.master(&weight, weight.whole())?);
                step.weights.insert(weight.name, values);
            }
        }
        if let Some(data @ Dataset { inputs, targets }) = data {
            if let Some((row, name)) = data.first_not_finite(initial.progress().position, recipe.batch) {
                return Err(error!(Input, "row {row} of {name} is not finite in f32"));
            }
            let region = Region {
                first_row: initial.progress().position,
                ..Region::whole(recipe.batch, inputs.cols())
            };
            let batch = |array: &Array| exact(region.cols, array.read(region));
            step.inputs = batch(inputs);
            step.targets = batch(targets);
        }
        Ok(step)
    }

    /// An upper estimate of the memory that a test step and its comparison take.
    pub fn host_bytes(recipe: &Recipe) -> u64 {
        let ModelSizes { layers, d_model, experts, top_k } = recipe.architecture().sizes();
        let feed_forward =
            |hidden: u64| (5 * hidden + 4 * d_model) * top_k as u64 + 4 * d_model + 8 * experts as u64;
        let (per_layer, head) = match recipe.model {
            Model::Stack(stack) => (feed_forward(stack.hidden), 0),
            Model::Decoder(decoder) => {
                let hidden = decoder.experts.map_or(decoder.hidden, |experts| experts.hidden);
                let attention = 6 * d_model + 3 * (decoder.heads + decoder.kv_heads) * decoder.head_width;
                (feed_forward(hidden) + attention, 2 * decoder.vocabulary)
            }
        };
        let weights = 4.0 * recipe.architecture().elements() as f64 * (1.0 + 1.0 / layers as f64);
        let per_token = per_layer as f64 * (layers + 1) as f64 + head as f64;
        (8.0 * (weights + recipe.batch as f64 * per_token)).min(2f64.powi(43)) as u64
    }

    /// The float64 model, with its own routing.
    pub fn reference(&self) -> ReferenceModel<'_> {
        let Self { recipe, weights, expert_load, .. } = self;
        ReferenceModel {
            model: recipe.model,
            weights,
            expert_load,
            choices: None,
            store: &|value| value,
            gemm_operand: None,
        }
    }
}

fn random(seed: u64, draw: u64, rows: usize, cols: usize) -> MatrixF64 {
    MatrixF64::from_fn(rows, cols, |row, col| normal(seed, draw, (row * cols + col) as u64).into())
}

/// Weights under which a fault shows. Training's own would hide some: its biases are 0, its gains 1, and its small
/// matrices keep every activation where it is nearly linear.
fn test_weights(weight: &Weight, branches: usize, seed: u64, draw: u64) -> MatrixF64 {
    let (mean, deviation) = match weight.init {
        Init::Ones => (1.0, 0.25),
        Init::Zeros => (0.0, 0.25),
        Init::Normal { .. } | Init::Torch(_) => {
            (0.0, (weight.cols() as f64 * branches as f64).sqrt().recip())
        }
    };
    random(seed, draw, weight.rows() as usize, weight.cols() as usize).map(|value| mean + deviation * value)
}
