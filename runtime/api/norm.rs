//! RMSNorm and its gradients.

use super::{Float, Kernels, Matrix, MatrixMut, Output};
use crate::Result;
use crate::error::require;
use crate::program::kernels::{FinalNormInputGradient, Norm, NormInputGradient, NormWeightGradient};

pub(super) fn expect_epsilon(epsilon: f32) -> Result<()> {
    require!(epsilon >= 0.0 && epsilon.is_finite(), "epsilon is {epsilon}, and must be a number from 0 up");
    Ok(())
}

/// RMSNorm over each row of `x`, which is `[tokens, width]`. The gain is `[1, width]`.
impl Kernels {
    /// `y = x * scale * gain`, where `scale = 1 / sqrt(mean(x^2) + epsilon)`. `scales` is `[tokens, 1]`, and takes each
    /// token's scale for the backward pass.
    pub fn rms_norm<'a, T: Float>(
        &'a self,
        x: Matrix<'a, T>,
        gain: Matrix<'a, T>,
        epsilon: f32,
        y: MatrixMut<'a, T>,
        scales: MatrixMut<'a, f32>,
    ) -> Result<()> {
        expect_epsilon(epsilon)?;
        self.run(|uses| {
            let input = x.bind(uses)?;
            let gain = gain.bind(uses)?;
            Ok(Norm { input, gain, out: y.bind(uses)?, scales: scales.bind(uses)?, epsilon }.into())
        })
    }

    /// The gradient of `x`. `residual` is added to it: the gradient that reaches `x` along a skip connection.
    pub fn rms_norm_input_gradient<'a, T: Float>(
        &'a self,
        dy: Matrix<'a, T>,
        x: Matrix<'a, T>,
        gain: Matrix<'a, T>,
        scales: Matrix<'a, f32>,
        residual: Option<Matrix<'a, T>>,
        dx: MatrixMut<'a, T>,
    ) -> Result<()> {
        self.run(|uses| {
            let gradient = dy.bind(uses)?;
            let input = x.bind(uses)?;
            let gain = gain.bind(uses)?;
            let scales = scales.bind(uses)?;
            let out = dx.bind(uses)?;
            Ok(match residual.map(|residual| residual.bind(uses)).transpose()? {
                Some(residual) => NormInputGradient { input, gain, scales, gradient, residual, out }.into(),
                None => FinalNormInputGradient { input, gain, scales, gradient, out }.into(),
            })
        })
    }

    /// The gain's gradient, into [`Output::store`] or [`Output::accumulate`].
    pub fn rms_norm_weight_gradient<'a, T: Float>(
        &'a self,
        dy: Matrix<'a, T>,
        x: Matrix<'a, T>,
        scales: Matrix<'a, f32>,
        d_gain: impl Into<Output<'a, f32>>,
    ) -> Result<()> {
        self.run(|uses| {
            let gradient = dy.bind(uses)?;
            let input = x.bind(uses)?;
            let scales = scales.bind(uses)?;
            let (out, accumulate) = d_gain.into().bind_sum(uses)?;
            Ok(NormWeightGradient { input, scales, gradient, out, accumulate: accumulate.into() }.into())
        })
    }
}
