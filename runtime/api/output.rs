//! A kernel's output, with the epilogue that is applied on the way there.

use super::matrix::BufferUses;
use super::{Float, Matrix, MatrixMut};
use crate::Result;
use crate::error::require;
use crate::program::{Epilogue, Function, Mat};

/// Where the values `v` of a GEMM, or of [`Kernels::apply`](super::Kernels::apply), go and what is done to
/// them on the way. A plain [`MatrixMut`] converts into one that stores them.
///
/// `v` is rounded to `T` before the bias and before the function, so an epilogue gives the same bits as the plain
/// GEMM followed by `apply`. All its matrices have the output's shape, and the bias has one row.
///
/// ```no_run
/// # use warpweave::{Kernels, Matrix, MatrixMut, Output, bf16, cudarc::driver::CudaContext};
/// # let stream = CudaContext::new(0)?.default_stream();
/// # let kernels = Kernels::new(&stream)?;
/// # let zeros = |length| stream.alloc_zeros::<bf16>(length);
/// let x = zeros(128 * 512)?;
/// let w = zeros(1024 * 512)?;
/// let bias = zeros(1024)?;
/// let mut y = zeros(128 * 1024)?;
/// let mut before = zeros(128 * 1024)?;
///
/// // y = gelu(x w^T + bias), keeping gelu's argument for the backward pass.
/// let output = Output::gelu(MatrixMut::new(&mut y, 128, 1024)?, Some(MatrixMut::new(&mut before, 128, 1024)?))
///     .with_bias(Matrix::new(&bias, 1, 1024)?);
/// kernels.linear(Matrix::new(&x, 128, 512)?, Matrix::new(&w, 1024, 512)?, output)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Output<'a, T> {
    function: Function,
    out: MatrixMut<'a, T>,
    second: Option<MatrixMut<'a, T>>,
    inputs: [Option<Matrix<'a, T>>; 2],
    bias: Option<Matrix<'a, T>>,
}

impl<'a, T: Float> From<MatrixMut<'a, T>> for Output<'a, T> {
    fn from(out: MatrixMut<'a, T>) -> Self {
        Self::store(out)
    }
}

impl<'a, T: Float> Output<'a, T> {
    /// `out = v`.
    pub fn store(out: MatrixMut<'a, T>) -> Self {
        Self { function: Function::Store, out, second: None, inputs: [None; 2], bias: None }
    }

    /// `out += v`. With an `f32` output this sums weight gradients over microbatches.
    pub fn accumulate(out: MatrixMut<'a, T>) -> Self {
        Self { function: Function::Add, ..Self::store(out) }
    }

    /// `out = v + residual`.
    pub fn residual(out: MatrixMut<'a, T>, residual: Matrix<'a, T>) -> Self {
        Self { inputs: [Some(residual), None], ..Self::accumulate(out) }
    }

    /// `out = gelu(v)`, the exact one. `keep` takes `v`, which the backward pass needs.
    pub fn gelu(out: MatrixMut<'a, T>, keep: Option<MatrixMut<'a, T>>) -> Self {
        Self { function: Function::Gelu, second: keep, ..Self::store(out) }
    }

    /// `out = v * gelu'(kept)`, where `v` is the gradient of GELU's result.
    pub fn gelu_backward(out: MatrixMut<'a, T>, kept: Matrix<'a, T>) -> Self {
        Self { function: Function::GeluBackward, inputs: [Some(kept), None], ..Self::store(out) }
    }

    /// `out = silu(gate) * v`. `keep` takes `v`. [`Kernels::swiglu`](super::Kernels::swiglu) computes the gate too.
    pub fn swiglu(out: MatrixMut<'a, T>, gate: Matrix<'a, T>, keep: Option<MatrixMut<'a, T>>) -> Self {
        Self { function: Function::SwiGlu, second: keep, inputs: [Some(gate), None], ..Self::store(out) }
    }

    /// The gradients of `gate` and `up`, where `v` is the gradient of `silu(gate) * up`.
    pub fn swiglu_backward(
        d_gate: MatrixMut<'a, T>,
        d_up: MatrixMut<'a, T>,
        gate: Matrix<'a, T>,
        up: Matrix<'a, T>,
    ) -> Self {
        Self {
            function: Function::SwiGluBackward,
            out: d_gate,
            second: Some(d_up),
            inputs: [Some(gate), Some(up)],
            bias: None,
        }
    }

    /// Adds one row to every row of `v` first.
    pub fn with_bias(self, bias: Matrix<'a, T>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// For a kernel that can only store or accumulate: returns the output matrix, and whether to add to it.
    pub(super) fn bind_sum(self, uses: &mut BufferUses<'a>) -> Result<(Mat, bool)> {
        require!(
            self.inputs[0].is_none()
                && self.bias.is_none()
                && matches!(self.function, Function::Store | Function::Add),
            "this gradient takes only `Output::store` or `Output::accumulate`, with no bias"
        );
        Ok((self.out.bind(uses)?, self.function == Function::Add))
    }

    pub(super) fn bind(self, uses: &mut BufferUses<'a>) -> Result<Epilogue<Mat>> {
        let [a, b] = self.inputs.map(|input| input.map(|input| input.bind(uses)).transpose());
        let bias = self.bias.map(|bias| bias.bind(uses)).transpose()?;
        let out = self.out.bind(uses)?;
        let second = self.second.map(|m| m.bind(uses)).transpose()?;
        let a = a?.or((self.function == Function::Add).then_some(out));
        Ok(Epilogue { function: self.function, out, second, inputs: [a, b?], bias })
    }
}
