//! The memory-bound kernels.

use super::{Float, Kernels, Matrix, MatrixMut, Output};
use crate::Result;
use crate::program::kernels::{Pack, Pointwise, Sgd, SquaredError, Sum, Unpack};
use crate::program::{Kernel, Over};
use half::bf16;

/// These move 16 bytes at a time where every row is aligned to that, and single elements otherwise.
impl Kernels {
    /// Passes `x` through an [`Output`]: GELU and the other epilogues on their own, or a cast.
    pub fn apply<'a, T: Float, O: Float>(
        &'a self,
        x: Matrix<'a, T>,
        y: impl Into<Output<'a, O>>,
    ) -> Result<()> {
        self.run(|uses| {
            Ok(Kernel::Pointwise(Pointwise { input: x.bind(uses)?, epilogue: y.into().bind(uses)? }))
        })
    }

    fn sum_over<'a, T: Float>(
        &'a self,
        over: Over,
        x: Matrix<'a, T>,
        sums: MatrixMut<'a, f32>,
    ) -> Result<()> {
        self.run(|uses| {
            Ok(Kernel::Sum(Sum { input: x.bind(uses)?, over, out: sums.bind(uses)?, accumulate: false }))
        })
    }

    /// The sum of all elements, into a 1 x 1 matrix.
    pub fn sum<'a, T: Float>(&'a self, x: Matrix<'a, T>, sum: MatrixMut<'a, f32>) -> Result<()> {
        self.sum_over(Over::All, x, sum)
    }

    /// The sum of each row.
    pub fn row_sums<'a, T: Float>(&'a self, x: Matrix<'a, T>, sums: MatrixMut<'a, f32>) -> Result<()> {
        self.sum_over(Over::EachRow, x, sums)
    }

    /// The sum of each column, which is a bias's gradient.
    pub fn column_sums<'a, T: Float>(&'a self, x: Matrix<'a, T>, sums: MatrixMut<'a, f32>) -> Result<()> {
        self.sum_over(Over::EachColumn, x, sums)
    }

    /// The mean of `(y - target)^2`, into a 1 x 1 matrix, and its gradient with respect to `y`.
    /// With no target it is the mean of `y^2`.
    pub fn mean_squared_error<'a, T: Float>(
        &'a self,
        y: Matrix<'a, T>,
        target: Option<Matrix<'a, T>>,
        loss: MatrixMut<'a, f32>,
        gradient: Option<MatrixMut<'a, T>>,
    ) -> Result<()> {
        self.run(|uses| {
            let input = y.bind(uses)?;
            let loss = loss.bind(uses)?;
            let target = target.map(|m| m.bind(uses)).transpose()?;
            let gradient = gradient.map(|m| m.bind(uses)).transpose()?;
            let scale = (1.0 / (input.rows * input.cols).max(1) as f64) as f32;
            Ok(Kernel::SquaredError(SquaredError { input, target, scale, loss, accumulate: false, gradient }))
        })
    }

    /// `packed[r] = x[index[r]]`. An index past the last row of `x` gives a row of zeros.
    pub fn pack<'a, T: Float>(
        &'a self,
        x: Matrix<'a, T>,
        index: Matrix<'a, u32>,
        packed: MatrixMut<'a, T>,
    ) -> Result<()> {
        self.run(|uses| {
            Ok(Kernel::Pack(Pack {
                input: x.bind(uses)?,
                index: index.bind(uses)?,
                limit: None,
                out: packed.bind(uses)?,
            }))
        })
    }

    /// `y[r] = sum over j of weights[r, j] * packed[index[r, j]]`. The weights default to 1, which makes this the
    /// backward of [`pack`](Self::pack). An index past the last row of `packed` adds nothing.
    pub fn unpack<'a, T: Float>(
        &'a self,
        packed: Matrix<'a, T>,
        index: Matrix<'a, u32>,
        weights: Option<Matrix<'a, f32>>,
        y: MatrixMut<'a, T>,
    ) -> Result<()> {
        self.run(|uses| {
            let weights = weights.map(|m| m.bind(uses)).transpose()?;
            Ok(Kernel::Unpack(Unpack {
                input: packed.bind(uses)?,
                index: index.bind(uses)?,
                weights,
                addend: None,
                out: y.bind(uses)?,
            }))
        })
    }

    /// `w -= learning_rate * gradient`, with a `bf16` copy of the result in `rounded`. The learning rate is a 1 x 1
    /// matrix, so that it can change between replays of a graph.
    pub fn sgd<'a>(
        &'a self,
        w: MatrixMut<'a, f32>,
        gradient: Matrix<'a, f32>,
        learning_rate: Matrix<'a, f32>,
        rounded: Option<MatrixMut<'a, bf16>>,
    ) -> Result<()> {
        self.run(|uses| {
            let master = w.bind(uses)?;
            let gradient = gradient.bind(uses)?;
            let learning_rate = learning_rate.bind(uses)?;
            Ok(Kernel::Sgd(Sgd {
                master,
                gradient,
                rounded: rounded.map(|m| m.bind(uses)).transpose()?,
                learning_rate,
                scale: 1.0,
            }))
        })
    }
}
