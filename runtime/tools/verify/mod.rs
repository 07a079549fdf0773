//! One step of a layout, compared with the unsharded model in float64.

mod dense;
mod matrix;
mod observe;
mod verdict;

pub use dense::{Choices, Dense, Named, Pass};
pub use matrix::Matrix;
pub use observe::Observed;
pub use verdict::{Comparison, Verdict};

use crate::Result;
use crate::error::error;
use crate::files::Array;
use crate::model::{Fill, Model, Recipe, Source, Weight};
use crate::train::{Data, Part, Start};
use crate::values::round;
use gpu_kernels::random::normal;

/// The random generator's tensors, after those of the weights.
const INPUTS: u64 = 1 << 63;
const TARGETS: u64 = INPUTS + 1;
const SHARES: u64 = INPUTS + 2;

/// All that goes into one step. The weights and rows are exact in the recipe's type.
pub struct Case {
    pub recipe: Recipe,
    pub weights: Named,
    pub inputs: Matrix,
    pub targets: Matrix,
    /// Layers x experts, and far from uniform: uniform shares give the balance loss no gradient.
    pub shares: Matrix,
}

impl Case {
    /// Random weights and rows.
    pub fn random(recipe: Recipe) -> Self {
        let Recipe { model, seed, dtype, .. } = recipe;
        let rows = recipe.batch as usize;
        let exact = |matrix: Matrix| matrix.map(|value| round(dtype, value as f32).into());
        let weights = model.weights(seed).into_iter().zip(0..);
        let odds =
            random(seed, SHARES, model.layers, model.experts).map(|value| f64::from(value as f32).exp());
        Self {
            recipe: Recipe { source: Source::Host, inspect: true, ..recipe },
            weights: weights
                .map(|(weight, draw)| (weight.name.clone(), exact(test_weights(&model, &weight, seed, draw))))
                .collect(),
            inputs: exact(random(seed, INPUTS, rows, model.d_model as usize)),
            targets: exact(random(seed, TARGETS, rows, model.d_model as usize)),
            shares: odds
                .like(|row, col| f64::from((odds.at(row, col) / odds.row(row).iter().sum::<f64>()) as f32)),
        }
    }

    /// With a user's weights and next batch in place of the random ones, where there are any.
    pub fn new(recipe: Recipe, data: Option<&Data>, start: &Start) -> Result<Self> {
        let mut case = Self::random(recipe);
        let exact = |cols: u64, values: Vec<f32>| {
            Matrix::from_f32(cols as usize, &values).map(|value| round(recipe.dtype, value as f32).into())
        };
        for weight in recipe.model.weights(recipe.seed).into_iter().filter(|_| !matches!(start, Start::Fresh))
        {
            let values = start.block(&weight, Part::Master, [0, 0], [weight.rows, weight.cols])?;
            case.weights.insert(weight.name, exact(weight.cols, values));
        }
        if let Some(data @ Data { inputs, targets }) = data {
            if let Some((row, name)) = data.first_not_finite(start.progress().position, recipe.batch) {
                return Err(error!(Input, "row {row} of {name} is not finite in f32"));
            }
            let origin = [start.progress().position, 0];
            let size = [recipe.batch, recipe.model.d_model];
            let batch = |array: &Array| exact(size[1], array.block(origin, size));
            case.inputs = batch(inputs);
            case.targets = batch(targets);
        }
        Ok(case)
    }

    /// An upper estimate of the memory that a case and its verdict take.
    pub fn host_bytes(recipe: &Recipe) -> u64 {
        let model = recipe.model;
        let weights = model.layer_elements();
        let row = (5 * model.hidden + 4 * model.d_model) * model.top_k as u64 + 4 * model.d_model;
        let layer = 4.0 * weights as f64 + recipe.batch as f64 * (row + 8 * model.experts as u64) as f64;
        (8.0 * layer * (model.layers + 1) as f64).min(2f64.powi(43)) as u64
    }

    /// The float64 model, with its own routing.
    pub fn dense(&self) -> Dense<'_> {
        let Self { recipe, weights, shares, .. } = self;
        Dense { model: recipe.model, weights, shares, choices: None, store: &|value| value }
    }
}

fn random(seed: u64, draw: u64, rows: usize, cols: usize) -> Matrix {
    Matrix::from_fn(rows, cols, |row, col| normal(seed, draw, (row * cols + col) as u64).into())
}

/// Weights under which a fault shows. Training's own would hide some: its biases are 0, its gains 1, and its small
/// matrices keep every activation where it is nearly linear.
fn test_weights(model: &Model, weight: &Weight, seed: u64, draw: u64) -> Matrix {
    // Branches that shrink with the depth keep a deep stack from magnifying its rounding errors.
    let branches = if !model.bare && weight.name.ends_with("down_proj.weight") { model.layers } else { 1 };
    let (mean, deviation) = match weight.fill {
        Fill::Ones => (1.0, 0.25),
        Fill::Zeros => (0.0, 0.25),
        _ => (0.0, (weight.cols as f64 * branches as f64).sqrt().recip()),
    };
    random(seed, draw, weight.rows as usize, weight.cols as usize).map(|value| mean + deviation * value)
}
