//! The token embedding and its gradient.

use super::{Float, KernelWorkspace, Kernels, Matrix, MatrixMut, Output};
use crate::Result;
use crate::program::kernels::{Embedding, EmbeddingGradient, embedding_workspace};

/// The weight is `[vocabulary, width]`, and the tokens are `[tokens, 1]`.
impl Kernels {
    /// `y[t] = w[tokens[t]]`. A token past the last row of `w` gives a row of zeros.
    pub fn embedding<'a, T: Float>(
        &'a self,
        w: Matrix<'a, T>,
        tokens: Matrix<'a, u32>,
        y: MatrixMut<'a, T>,
    ) -> Result<()> {
        self.run(|uses| {
            Ok(Embedding {
                weight: w.bind(uses)?,
                tokens: tokens.bind(uses)?,
                out: y.bind(uses)?,
                first_token: 0,
            }
            .into())
        })
    }

    /// The weight's gradient, into [`Output::store`] or [`Output::accumulate`]. The rows of equal tokens are added in
    /// an order that never varies, and a token past the last row adds nothing.
    pub fn embedding_gradient<'a, T: Float>(
        &'a self,
        dy: Matrix<'a, T>,
        tokens: Matrix<'a, u32>,
        dw: impl Into<Output<'a, f32>>,
        workspace: &'a mut KernelWorkspace,
    ) -> Result<()> {
        self.run(|uses| {
            let gradient = dy.bind(uses)?;
            let tokens = tokens.bind(uses)?;
            let (out, accumulate) = dw.into().bind_sum(uses)?;
            let workspace = workspace.bind(uses, embedding_workspace(gradient.rows, gradient.cols))?;
            Ok(EmbeddingGradient { gradient, tokens, out, workspace, first_token: 0, accumulate }.into())
        })
    }
}
