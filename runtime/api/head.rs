//! A language model's head with its cross-entropy, a chunk of tokens at a time.

use super::{Float, KernelWorkspace, Kernels, Matrix, MatrixMut, Output};
use crate::Result;
use crate::error::require;
use crate::program::kernels::checks::{expect, expect_like};
use crate::program::kernels::{CrossEntropy, CrossEntropyLoss, IGNORED, LogitStatistics, STATISTICS};
use crate::program::{DType, Epilogue, Gemm, Kernel, Layout, Mat};

/// The label of a token that has no target. Its loss and its gradients are 0.
pub const IGNORED_LABEL: u32 = IGNORED;

/// The most memory that a chunk's logits take, unless [`CHUNK_STEP`] tokens need more.
const CHUNK_BYTES: u64 = 512 << 20;

/// A chunk's tokens are a multiple of this, which is the height of a GEMM's tile.
const CHUNK_STEP: u64 = 128;

/// What [`Kernels::linear_cross_entropy`] needs for its backward pass.
#[derive(Debug)]
pub struct CrossEntropyGradients<'a, T> {
    /// The gradient of each token's loss: `[1, 1]` for all, such as 1 / the number of targets, or `[tokens, 1]`.
    pub scale: Matrix<'a, f32>,
    /// Takes the gradient of `x`.
    pub dx: MatrixMut<'a, T>,
    /// Takes the gradient of `w`: [`Output::store`] or [`Output::accumulate`].
    pub dw: Output<'a, f32>,
}

impl Kernels {
    /// Each token's cross-entropy between the logits `x w^T` and its label, and optionally the gradients. `w` is
    /// `[vocabulary, width]`, and the labels and losses are `[tokens, 1]`. The losses are not scaled.
    ///
    /// It holds only a chunk of the logits at a time, rounded to `T`: 512 MiB, or 128 tokens' if that is more. A label
    /// outside the vocabulary, other than [`IGNORED_LABEL`], gives an infinite loss.
    pub fn linear_cross_entropy<'a, T: Float>(
        &'a self,
        x: Matrix<'a, T>,
        w: Matrix<'a, T>,
        labels: Matrix<'a, u32>,
        losses: MatrixMut<'a, f32>,
        gradients: Option<CrossEntropyGradients<'a, T>>,
        workspace: &'a mut KernelWorkspace,
    ) -> Result<()> {
        self.run_all(|uses| {
            let mut head = ChunkedHead {
                x: x.bind(uses)?,
                w: w.bind(uses)?,
                labels: labels.bind(uses)?,
                losses: losses.bind(uses)?,
                backward: None,
            };
            if let Some(CrossEntropyGradients { scale, dx, dw }) = gradients {
                let (dw, accumulate) = dw.bind_sum(uses)?;
                let scale = scale.bind(uses)?;
                head.backward =
                    Some(HeadBackward { scale, dx: Some(dx.bind(uses)?), dw: Some(dw), accumulate });
            }
            head.validate()?;
            Ok(head.kernels(head.chunk(), workspace.bind(uses, head.workspace_length())?.address))
        })
    }
}

/// The operands of [`Kernels::linear_cross_entropy`], once they have addresses.
#[derive(Clone, Copy)]
pub(super) struct ChunkedHead {
    pub x: Mat,
    pub w: Mat,
    pub labels: Mat,
    pub losses: Mat,
    pub backward: Option<HeadBackward>,
}

/// The operands of the backward pass. The GEMM of a gradient that is `None` is skipped.
#[derive(Clone, Copy)]
pub(super) struct HeadBackward {
    pub scale: Mat,
    pub dx: Option<Mat>,
    pub dw: Option<Mat>,
    /// Whether to add to `dw`.
    pub accumulate: bool,
}

impl ChunkedHead {
    /// Checks the matrices that are cut into chunks. The kernels check the rest.
    pub(super) fn validate(&self) -> Result<()> {
        let Mat { rows: tokens, cols: width, dtype, .. } = self.x;
        require!(
            (1..1 << 31).contains(&self.w.rows),
            "the vocabulary has {} tokens, and must have from 1 to 2^31 - 1",
            self.w.rows
        );
        require!(tokens < 1 << 31, "{tokens} tokens are too many");
        expect("weight", &self.w, dtype, self.w.rows, width)?;
        expect("column of labels", &self.labels, DType::U32, tokens, 1)?;
        expect("column of losses", &self.losses, DType::F32, tokens, 1)?;
        let Some(HeadBackward { scale, dx, .. }) = &self.backward else { return Ok(()) };
        expect("gradient's scale", scale, DType::F32, if scale.rows == 1 { 1 } else { tokens }, 1)?;
        expect_like("input's gradient", dx, &self.x)
    }

    /// The tokens in a chunk.
    pub(super) fn chunk(&self) -> u64 {
        (CHUNK_BYTES / self.logit_row_bytes() / CHUNK_STEP).max(1) * CHUNK_STEP
    }

    /// The workspace's size, in f32.
    pub(super) fn workspace_length(&self) -> u64 {
        self.chunk().min(self.x.rows) * (self.logit_row_bytes() / 4 + STATISTICS)
    }

    /// Rows of logits are padded to 16 bytes, so that an odd vocabulary runs on the fast GEMMs too.
    fn logit_row_bytes(&self) -> u64 {
        (self.w.rows * self.w.dtype.bytes()).next_multiple_of(16)
    }

    /// The kernels of all chunks, in order. `workspace` is the address of a chunk's logits, which their statistics
    /// follow.
    pub(super) fn kernels(&self, chunk: u64, workspace: u64) -> Vec<Kernel<Mat>> {
        let Self { w, backward, .. } = *self;
        let mut kernels = Vec::new();
        // With no tokens, one empty chunk still stores the weight's gradient.
        for first in (0..self.x.rows.max(1)).step_by(chunk as usize) {
            let tokens = chunk.min(self.x.rows - first);
            let [x, labels, losses] =
                [self.x, self.labels, self.losses].map(|mat| mat.slice_rows(first, tokens));
            let stride = self.logit_row_bytes() / w.dtype.bytes();
            let logits = Mat { stride, ..Mat::dense(workspace, w.dtype, tokens, w.rows) };
            kernels.push(Gemm::new(Layout::Forward, x, w, Epilogue::store(logits)).into());
            if let Some(HeadBackward { scale, dx, dw, accumulate }) = backward {
                let scale = if scale.rows == 1 { scale } else { scale.slice_rows(first, tokens) };
                let dx = dx.map(|dx| Epilogue::store(dx.slice_rows(first, tokens)));
                let dw = dw.map(if accumulate || first > 0 { Epilogue::accumulate } else { Epilogue::store });
                kernels.push(CrossEntropy { labels, scale, logits, losses }.into());
                kernels.extend(dx.map(|dx| Gemm::new(Layout::InputGradient, logits, w, dx).into()));
                kernels.extend(dw.map(|dw| Gemm::new(Layout::WeightGradient, logits, x, dw).into()));
            } else {
                let statistics = Mat::dense(logits.at(tokens, 0), DType::F32, tokens, STATISTICS);
                kernels.push(LogitStatistics { logits, labels, out: statistics, first_token: 0 }.into());
                kernels.push(CrossEntropyLoss { statistics, labels, losses }.into());
            }
        }
        kernels
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::kernels::HostMemory;

    /// The losses and both gradients of five tokens with weights of their own, or the losses alone.
    fn run_on_cpu(chunk: u64, with_gradients: bool) -> Vec<f32> {
        let mut memory = HostMemory::new(1 << 12).unwrap();
        let mut address = 0;
        let mut matrix = |dtype, rows, cols| {
            address += 256;
            let mat = Mat::dense(address, dtype, rows, cols);
            memory.write(&mat, &(0..rows * cols).map(|i| (i * i % 7) as f32).collect::<Vec<_>>());
            mat
        };
        let [x, dx, w, dw, losses, scale] = [(5, 1), (5, 1), (7, 1), (7, 1), (5, 1), (5, 1)]
            .map(|(rows, cols)| matrix(DType::F32, rows, cols));
        let labels = matrix(DType::U32, 5, 1);
        let backward =
            with_gradients.then_some(HeadBackward { scale, dx: Some(dx), dw: Some(dw), accumulate: false });
        let head = ChunkedHead { x, w, labels, losses, backward };
        head.validate().unwrap();
        head.kernels(chunk, 2048).iter().for_each(|kernel| kernel.run_on_cpu(&mut memory).unwrap());
        [losses, dx, dw][..if with_gradients { 3 } else { 1 }]
            .iter()
            .flat_map(|mat| memory.read(mat))
            .collect()
    }

    #[test]
    fn chunks_and_the_loss_alone_give_the_results_of_one_pass() {
        let with_gradients = |chunk| run_on_cpu(chunk, true);
        let losses_alone = |chunk| run_on_cpu(chunk, false);
        let whole = with_gradients(5);
        assert!((whole[0] - 7f32.ln()).abs() < 1e-6, "the first token's logits are all 0");
        for other in [with_gradients(2), losses_alone(2)] {
            assert!(other.iter().zip(&whole).all(|(a, b)| (a - b).abs() < 1e-5), "{other:?} {whole:?}");
        }
    }
}
