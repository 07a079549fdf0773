//! RMSNorm and its gradients.

use super::{Float, Kernels, Matrix, MatrixMut};
use crate::Result;
use crate::error::require;
use crate::program::kernels::{Norm, NormGradient};

pub(super) fn expect_epsilon(epsilon: f32) -> Result<()> {
    require!(epsilon >= 0.0 && epsilon.is_finite(), "epsilon is {epsilon}, and must be a number from 0 up");
    Ok(())
}

/// What RMSNorm's backward pass needs of its forward pass.
#[derive(Clone, Copy)]
pub struct NormInputs<'a, T> {
    /// `[tokens, width]`.
    pub x: Matrix<'a, T>,
    /// `[1, width]`.
    pub gain: Matrix<'a, T>,
    /// `[tokens, 1]`, as [`Kernels::rms_norm`] wrote it.
    pub scales: Matrix<'a, f32>,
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

    /// The gradient of `x`, and partial sums of the gain's gradient. `residual` is the gradient that reaches `x` along
    /// a skip connection, and is added to `dx`.
    ///
    /// `gain_terms` is `[runs, width]`, and its [`column_sums`](Self::column_sums) are the gain's gradient. `runs` may
    /// be any number from 1 up. Each run is one thread block's work, so a few hundred are fastest.
    pub fn rms_norm_gradients<'a, T: Float>(
        &'a self,
        forward: NormInputs<'a, T>,
        dy: Matrix<'a, T>,
        residual: Option<Matrix<'a, T>>,
        dx: MatrixMut<'a, T>,
        gain_terms: MatrixMut<'a, f32>,
    ) -> Result<()> {
        self.run(|uses| {
            let kernel = NormGradient {
                input: forward.x.bind(uses)?,
                gain: forward.gain.bind(uses)?,
                scales: forward.scales.bind(uses)?,
                gradient: dy.bind(uses)?,
                residual: residual.map(|residual| residual.bind(uses)).transpose()?,
                out: dx.bind(uses)?,
                gain_terms: gain_terms.bind(uses)?,
            };
            Ok(kernel.into())
        })
    }
}
