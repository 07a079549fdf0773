//! One step of a layout, compared with the unsharded model in float64.

mod compare;
mod matrix;
mod observe;
mod reference;

pub use compare::{TensorComparison, VerifyReport};
pub use matrix::MatrixF64;
pub use observe::ObservedStep;
pub use reference::{Choices, NamedMatrices, ReferenceModel, ReferenceStep};

use crate::Result;
use crate::error::error;
use crate::files::{Array, Region};
use crate::model::{DataSource, Init, Recipe, Weight};
use crate::train::{Dataset, InitialState, WeightSource};
use crate::values::round;
use gpu_kernels::random::normal;
use std::collections::BTreeSet;

/// The random generator's tensors, after those of the weights.
const INPUTS: u64 = 1 << 63;
const TARGETS: u64 = INPUTS + 1;
const EXPERT_LOAD: u64 = INPUTS + 2;

/// All that goes into one step. The weights and tokens are exact in the recipe's type.
pub struct TestStep {
    pub recipe: Recipe,
    pub weights: NamedMatrices,
    pub inputs: MatrixF64,
    pub targets: MatrixF64,
    /// `[layers, experts]`. It is far from uniform, because a uniform load gives the balance loss no gradient.
    pub expert_load: MatrixF64,
}

impl TestStep {
    /// Random weights and tokens.
    pub fn random(recipe: Recipe) -> Self {
        let Recipe { seed, dtype, .. } = recipe;
        let model = stack(&recipe);
        let tokens = recipe.batch as usize;
        let exact = |matrix: MatrixF64| matrix.map(|value| round(dtype, value as f32).into());
        // Branches that shrink with the depth keep a deep stack from magnifying its rounding errors.
        let residual_projections: BTreeSet<String> = model.residual_projections().collect();
        let values = |(weight, draw): (Weight, u64)| {
            let branches = if residual_projections.contains(&weight.name) { model.layers } else { 1 };
            let values = exact(test_weights(&weight, branches, seed, draw));
            (weight.name, values)
        };
        let odds =
            random(seed, EXPERT_LOAD, model.layers, model.experts).map(|value| f64::from(value as f32).exp());
        Self {
            recipe: Recipe { source: DataSource::Host, inspect: true, ..recipe },
            weights: recipe.weights().into_iter().zip(0..).map(values).collect(),
            inputs: exact(random(seed, INPUTS, tokens, model.d_model as usize)),
            targets: exact(random(seed, TARGETS, tokens, model.d_model as usize)),
            expert_load: odds
                .like(|row, col| f64::from((odds.at(row, col) / odds.row(row).iter().sum::<f64>()) as f32)),
        }
    }

    /// With a user's weights and next batch in place of the random ones, where there are any.
    pub fn new(recipe: Recipe, data: Option<&Dataset>, initial: &InitialState) -> Result<Self> {
        let mut step = Self::random(recipe);
        let exact = |cols: u64, values: Vec<f32>| {
            MatrixF64::from_f32(cols as usize, &values).map(|value| round(recipe.dtype, value as f32).into())
        };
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
                ..Region::whole(recipe.batch, stack(&recipe).d_model)
            };
            let batch = |array: &Array| exact(region.cols, array.read(region));
            step.inputs = batch(inputs);
            step.targets = batch(targets);
        }
        Ok(step)
    }

    /// An upper estimate of the memory that a test step and its comparison take.
    pub fn host_bytes(recipe: &Recipe) -> u64 {
        let model = stack(recipe);
        let weights = model.block_elements();
        let per_token = (5 * model.hidden + 4 * model.d_model) * model.top_k as u64 + 4 * model.d_model;
        let layer =
            4.0 * weights as f64 + recipe.batch as f64 * (per_token + 8 * model.experts as u64) as f64;
        (8.0 * layer * (model.layers + 1) as f64).min(2f64.powi(43)) as u64
    }

    /// The float64 model, with its own routing.
    pub fn reference(&self) -> ReferenceModel<'_> {
        let Self { recipe, weights, expert_load, .. } = self;
        ReferenceModel { model: stack(recipe), weights, expert_load, choices: None, store: &|value| value }
    }
}

fn stack(recipe: &Recipe) -> crate::model::Stack {
    let crate::model::Model::Stack(stack) = recipe.model else { todo!() };
    stack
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
