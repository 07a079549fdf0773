//! The presets' forward passes, unsharded and in float64. They share no code with the layers or the kernels.

use super::{InitialWeights, Mode, Preset};
use crate::program::DType;
use crate::values::{round, worse};
use gpu_kernels::random::normal;
use serde::{Deserialize, Serialize};

/// The most tokens of a rank's output that are compared.
const MAX_TOKENS: u64 = 128;

/// How far an output is from the reference.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ForwardCheck {
    pub max_abs: f64,
    pub bound: f64,
}

impl ForwardCheck {
    pub(super) fn new(dtype: DType, actual: &[f32], expected: &[f64]) -> Self {
        let errors =
            actual.iter().zip(expected).map(|(&actual, expected)| (f64::from(actual) - expected).abs());
        let max_abs = if actual.len() == expected.len() { errors.fold(0.0, worse) } else { f64::NAN };
        let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        let bound =
            if dtype == DType::F32 { 2e-5 * (largest / 4.0).max(1.0) } else { largest.max(0.01) / 64.0 };
        Self { max_abs, bound }
    }

    /// Whether the output is within the bound. NaN is not.
    pub fn holds(&self) -> bool {
        self.max_abs <= self.bound
    }
}

/// Evenly spaced tokens, the first and the last among them.
pub(super) fn sampled_tokens(tokens: u64) -> Vec<u64> {
    let count = tokens.min(MAX_TOKENS);
    (0..count).map(|index| index * (tokens - 1) / (count - 1).max(1)).collect()
}

/// What a rank should put out for these tokens of the check's input.
pub(super) fn output(preset: &Preset, weights: &InitialWeights, rank: usize, tokens: &[u64]) -> Vec<f64> {
    let seed = preset.input_seeds(rank).check;
    let width = preset.d_model;
    let dtype = preset.dtype;
    let input = |tokens: &[u64]| -> Vec<f64> {
        let elements = tokens.iter().flat_map(|token| token * width..(token + 1) * width);
        elements.map(|index| round(dtype, normal(seed, 0, index)).into()).collect()
    };
    let activated = |tokens: &[u64], index: usize| -> Vec<f64> {
        let gelu = |x: f64| 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2);
        linear(&input(tokens), weights, index, dtype).into_iter().map(gelu).collect()
    };
    match preset.mode {
        Mode::EpBalanced | Mode::EpSkewed => {
            let (first, second) =
                tokens.split_at(tokens.partition_point(|&token| token < preset.expert_counts()[0]));
            [activated(first, 0), activated(second, 1)].concat()
        }
        Mode::Pp if rank.is_multiple_of(2) => activated(tokens, 0),
        Mode::TpAr | Mode::TpSp | Mode::Pp => linear(&activated(tokens, 0), weights, 1, dtype),
    }
}

/// `x W^T`, with the weight as the model sees it in `dtype`. It is widened a block of rows at a time.
fn linear(x: &[f64], weights: &InitialWeights, index: usize, dtype: DType) -> Vec<f64> {
    const BLOCK: usize = 256;
    let (weight, values) = weights.get(index);
    let n = weight.rows() as usize;
    let k = weight.cols() as usize;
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
