//! The presets' forward passes, unsharded and in float64. They share no code with the layers or the kernels.

use super::Weights;
use crate::program::DType;
use crate::tools::presets::{Mode, Preset};
use crate::values::{round, worse};
use gpu_kernels::random::normal;
use serde::{Deserialize, Serialize};

/// Up to this many rows all are compared, and beyond it this many.
const MAX_ROWS: u64 = 128;

/// How far an output is from the reference.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Agreement {
    pub max_abs: f64,
    pub bound: f64,
}

impl Agreement {
    pub(super) fn new(dtype: DType, actual: &[f32], expected: &[f64]) -> Self {
        let errors =
            actual.iter().zip(expected).map(|(&actual, expected)| (f64::from(actual) - expected).abs());
        let max_abs = if actual.len() == expected.len() { errors.fold(0.0, worse) } else { f64::NAN };
        let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        let bound =
            if dtype == DType::F32 { 2e-5 * (largest / 4.0).max(1.0) } else { largest.max(0.01) / 64.0 };
        Self { max_abs, bound }
    }

    /// NaN does not.
    pub fn holds(&self) -> bool {
        self.max_abs <= self.bound
    }
}

/// Evenly spaced rows, the first and the last among them.
pub(super) fn sampled_rows(rows: u64) -> Vec<u64> {
    let count = rows.min(MAX_ROWS);
    (0..count).map(|index| index * (rows - 1) / (count - 1).max(1)).collect()
}

/// These rows of what a rank should put out for the check's input.
pub(super) fn output(preset: &Preset, weights: &Weights, rank: usize, rows: &[u64]) -> Vec<f64> {
    let seed = preset.input_seeds(rank)[1];
    let width = preset.d_model;
    let dtype = preset.dtype;
    let input = |rows: &[u64]| -> Vec<f64> {
        let elements = rows.iter().flat_map(|row| row * width..(row + 1) * width);
        elements.map(|index| round(dtype, normal(seed, 0, index)).into()).collect()
    };
    let activated = |rows: &[u64], index: usize| -> Vec<f64> {
        let gelu = |x: f64| 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2);
        linear(&input(rows), weights, index, dtype).into_iter().map(gelu).collect()
    };
    match preset.mode {
        Mode::EpBalanced | Mode::EpSkewed => {
            let (first, second) = rows.split_at(rows.partition_point(|&row| row < preset.expert_counts()[0]));
            [activated(first, 0), activated(second, 1)].concat()
        }
        Mode::Pp if rank.is_multiple_of(2) => activated(rows, 0),
        Mode::TpAr | Mode::TpSp | Mode::Pp => linear(&activated(rows, 0), weights, 1, dtype),
    }
}

/// `x W^T`, with the weight as the model sees it in `dtype`. It is widened a block of rows at a time.
fn linear(x: &[f64], weights: &Weights, index: usize, dtype: DType) -> Vec<f64> {
    const BLOCK: usize = 256;
    let (weight, values) = weights.get(index);
    let n = weight.rows as usize;
    let k = weight.cols as usize;
    let m = x.len() / k;
    let mut y = vec![0.0; m * n];
    for (block, values) in values.chunks(BLOCK * k).enumerate().filter(|_| m > 0) {
        let w: Vec<f64> = values.iter().map(|&value| round(dtype, value).into()).collect();
        let to = y[BLOCK * block..].as_mut_ptr();
        let cols = w.len() / k;
        // SAFETY: `x` is m x k, `w` is cols x k, and the result is `cols` of the n columns of `y`.
        unsafe {
            matrixmultiply::dgemm(
                m,
                k,
                cols,
                1.0,
                x.as_ptr(),
                k as isize,
                1,
                w.as_ptr(),
                1,
                k as isize,
                0.0,
                to,
                n as isize,
                1,
            )
        };
    }
    y
}
