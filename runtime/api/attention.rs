//! Causal attention over packed documents.

use super::matrix::BufferUses;
use super::workspace::bind_growing;
use super::{Float, KernelWorkspace, Kernels, Matrix, MatrixMut};
use crate::Result;
use crate::error::{error, require};
use crate::program::kernels::checks::expect;
use crate::program::kernels::{Attention, AttentionBackward, AttentionTiles, Packing};
use crate::program::{Kernel, Mat};
use cudarc::driver::CudaSlice;

/// Where a batch's documents lie, in the form that attention reads. Fill it once for each batch, with
/// [`Kernels::documents_from_positions`] or [`Kernels::documents_from_bounds`], and it serves every layer.
///
/// It keeps its device memory while the number of tokens does not grow, so a graph can fill it again.
#[derive(Debug, Default)]
pub struct PackedDocuments {
    tiles: Option<CudaSlice<u32>>,
    /// `None` until a call has filled the tiles.
    tokens: Option<u64>,
}

/// The operands of one attention. Q, K and V may be column slices of one matrix.
#[derive(Clone, Copy, Debug)]
pub struct AttentionInputs<'a, T> {
    qkv: [Matrix<'a, T>; 3],
    head_width: usize,
    scale: f32,
    documents: &'a PackedDocuments,
}

impl<'a, T: Float> AttentionInputs<'a, T> {
    /// Q is `[tokens, heads * head_width]`, and K and V are `[tokens, kv_heads * head_width]`. Query head `h` uses KV
    /// head `h / (heads / kv_heads)`. The head width is at most 128.
    pub fn new(qkv: [Matrix<'a, T>; 3], head_width: usize, documents: &'a PackedDocuments) -> Self {
        Self { qkv, head_width, scale: (head_width as f64).sqrt().recip() as f32, documents }
    }

    /// Multiplies the scores by this, in place of `1 / sqrt(head_width)`.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    fn bind(self, uses: &mut BufferUses<'a>, out: Mat, log_sums: Mat) -> Result<Attention> {
        let PackedDocuments { tiles: Some(tiles), tokens: Some(tokens) } = self.documents else {
            return Err(error!(Input, "the documents have not been filled from positions or from bounds"));
        };
        let [q, k, v] = self.qkv.map(|matrix| matrix.bind(uses));
        let q = q?;
        require!(
            q.rows == *tokens,
            "the documents were made for {tokens} tokens, but there are {} queries",
            q.rows
        );
        let [rows, cols] = AttentionTiles::shape(*tokens);
        let tiles = Matrix::new(tiles, rows as usize, cols as usize)?.bind(uses)?;
        let width = self.head_width as u64;
        Ok(Attention {
            q,
            k: k?,
            v: v?,
            tiles,
            out,
            log_sums,
            width,
            scale: self.scale,
            sequence_length: *tokens,
        })
    }
}

/// Flash attention, in which a token sees itself and the earlier tokens of its own document. No matrix of scores is
/// stored, and the backward pass is deterministic too.
impl Kernels {
    fn list_tiles(
        &self,
        packing: Packing,
        list: Matrix<u32>,
        tokens: u64,
        documents: &mut PackedDocuments,
    ) -> Result<()> {
        require!(tokens < 1 << 31, "{tokens} tokens are too many");
        documents.tokens = None;
        self.run(|uses| {
            let list = list.bind(uses)?;
            let tiles = bind_growing(&mut documents.tiles, uses, AttentionTiles::shape(tokens))?;
            Ok(AttentionTiles { documents: list, tiles, packing }.into())
        })?;
        documents.tokens = Some(tokens);
        Ok(())
    }

    /// Fills `documents` from each token's position in its document, `[tokens, 1]`. A document starts at each 0.
    pub fn documents_from_positions(
        &self,
        positions: Matrix<u32>,
        documents: &mut PackedDocuments,
    ) -> Result<()> {
        self.list_tiles(Packing::Positions, positions, positions.rows(), documents)
    }

    /// Fills `documents` from a column with each document's first token and then the end of the last, in rising order:
    /// FlashAttention's `cu_seqlens`. Those of the `tokens` that are in no document get outputs and gradients of 0.
    pub fn documents_from_bounds(
        &self,
        bounds: Matrix<u32>,
        tokens: usize,
        documents: &mut PackedDocuments,
    ) -> Result<()> {
        self.list_tiles(Packing::Bounds, bounds, tokens as u64, documents)
    }

    /// `y = softmax(scale * q k^T) v` for each head, shaped like Q. `log_sums` is `[heads, tokens]`, and takes the
    /// base-2 logarithm of each softmax's denominator for the backward pass.
    pub fn attention<'a, T: Float>(
        &'a self,
        inputs: AttentionInputs<'a, T>,
        y: MatrixMut<'a, T>,
        log_sums: MatrixMut<'a, f32>,
    ) -> Result<()> {
        self.run(|uses| {
            let out = y.bind(uses)?;
            let log_sums = log_sums.bind(uses)?;
            Ok(inputs.bind(uses, out, log_sums)?.into())
        })
    }

    /// The gradients of Q, K and V, side by side in the columns of `d_qkv`. `y` and `log_sums` are what
    /// [`attention`](Self::attention) wrote for the same inputs.
    pub fn attention_gradients<'a, T: Float>(
        &'a self,
        inputs: AttentionInputs<'a, T>,
        y: Matrix<'a, T>,
        log_sums: Matrix<'a, f32>,
        dy: Matrix<'a, T>,
        d_qkv: MatrixMut<'a, T>,
        workspace: &'a mut KernelWorkspace,
    ) -> Result<()> {
        self.run(|uses| {
            let out = y.bind(uses)?;
            let log_sums = log_sums.bind(uses)?;
            let forward @ Attention { q, k, width, .. } = inputs.bind(uses, out, log_sums)?;
            Kernel::from(forward).validate()?;
            let d_qkv = d_qkv.bind(uses)?;
            expect("matrix of Q's, K's and V's gradients", &d_qkv, q.dtype, q.rows, q.cols + 2 * k.cols)?;
            let gradients = [(0, q.cols), (q.cols, k.cols), (q.cols + k.cols, k.cols)]
                .map(|(first, count)| d_qkv.slice_cols(first, count));
            let scratch = workspace.bind(uses, AttentionBackward::scratch_length(&q, width))?;
            Ok(forward.backward(dy.bind(uses)?, gradients, scratch).into())
        })
    }
}
