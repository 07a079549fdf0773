//! The operations of one device, each as the list of kernels that computes it.

use crate::Result;
use crate::api::head::{ChunkedHead, HeadBackward};
use crate::program::kernels::{
    Attention, AttentionBackward, AttentionTiles, ExpertCounts, Over, Pack, Packing, Regroup, ScaledLoss,
    Sum, Targets,
};
use crate::program::{DType, Epilogue, Function, Gemm, Kernel, Layout, Mat, padded_rows};
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;

/// Lays out an operation's temporary matrices in one allocation of the caller's.
///
/// Describe the operation at address 0 to learn the size, and then again at the allocation's address.
pub struct Temporaries(u64);

impl Temporaries {
    /// Each matrix starts at a multiple of this from the first.
    pub(super) const ALIGNMENT: u64 = 256;

    /// `address` must be aligned to 16 bytes.
    pub fn at(address: u64) -> Self {
        Self(address)
    }

    /// The address after the last matrix.
    pub fn end(&self) -> u64 {
        self.0
    }

    pub(super) fn matrix(&mut self, dtype: DType, rows: u64, cols: u64) -> Mat {
        let mat = Mat::dense(self.0, dtype, rows, cols);
        self.0 += mat.extent().next_multiple_of(Self::ALIGNMENT);
        mat
    }
}

/// A GEMM with its bias and its activation.
pub struct ForeignLinear {
    pub layout: Layout,
    pub a: Mat,
    pub b: Mat,
    pub bias: Option<Mat>,
    pub gelu: bool,
    /// If present, it receives GELU's argument, for the backward pass.
    pub before_gelu: Option<Mat>,
    pub out: Mat,
}

impl ForeignLinear {
    pub fn kernels(&self) -> Vec<Kernel<Mat>> {
        let function = if self.gelu { Function::Gelu } else { Function::Store };
        let epilogue =
            Epilogue { bias: self.bias, second: self.before_gelu, ..Epilogue::new(function, self.out, &[]) };
        vec![Gemm::new(self.layout, self.a, self.b, epilogue).into()]
    }
}

/// A GEMM for each expert, on tokens that are sorted by expert with no padding between them.
pub struct ForeignExperts {
    pub layout: Layout,
    /// A row for each token.
    pub a: Mat,
    /// The stacked weights or, for their gradient, a row for each token.
    pub b: Mat,
    /// Each expert's number of tokens, as a column of i32 or of i64 in two words. They are cut off at the last token.
    pub counts: Mat,
    /// The stacked weight gradients, or a row for each token. A token that has no expert gets zeros.
    pub out: Mat,
}

impl ForeignExperts {
    /// The grouped GEMM needs each expert's rows padded with zeros, so the tokens are copied in and out.
    pub fn kernels(&self, temporaries: &mut Temporaries) -> Vec<Kernel<Mat>> {
        let Self { layout, a, b, counts: given, out } = *self;
        let counts = temporaries.matrix(DType::U32, 1, given.rows);
        let padded_row_of_token = temporaries.matrix(DType::U32, a.rows, 1);
        let clamp = ExpertCounts { given, counts, row_of_token: padded_row_of_token };
        let rows = padded_rows(a.rows, counts.cols, GROUP_ALIGNMENT);
        let regroup = Regroup {
            all_counts: counts,
            extents: temporaries.matrix(DType::U32, 2, 2),
            counts: temporaries.matrix(DType::U32, 1, counts.cols),
            lengths: temporaries.matrix(DType::U32, 1, 2),
            row_of_arrival: padded_row_of_token,
            arrival_of_row: temporaries.matrix(DType::U32, rows, 1),
            origins: temporaries.matrix(DType::U32, rows, 2),
            me: 0,
        };
        let mut padded = |like: Mat| temporaries.matrix(like.dtype, rows, like.cols);
        let limit = Some(regroup.lengths.slice_cols(1, 1));
        let pad = |input, out| Pack { input, index: regroup.arrival_of_row, limit, out }.into();
        let padded_a = padded(a);
        let gemm = |b, out| {
            Gemm { counts: Some(counts), ..Gemm::new(layout, padded_a, b, Epilogue::store(out)) }.into()
        };
        let rest = if layout == Layout::WeightGradient {
            let padded_b = padded(b);
            [pad(b, padded_b), gemm(padded_b, out)]
        } else {
            let padded_out = padded(out);
            [
                gemm(b, padded_out),
                Pack { input: padded_out, index: padded_row_of_token, limit: None, out }.into(),
            ]
        };
        [clamp.into(), regroup.into(), pad(a, padded_a)].into_iter().chain(rest).collect()
    }
}

/// Where the documents lie among the tokens.
#[derive(Clone, Copy)]
pub enum ForeignDocuments {
    /// A column with each one's first token, and then the end of the last.
    Bounds(Mat),
    /// This many documents, all of the same length.
    Even(u64),
}

/// The operands of [`crate::Kernels::attention`].
pub struct ForeignAttention {
    pub qkv: [Mat; 3],
    pub documents: ForeignDocuments,
    pub head_width: u64,
    pub scale: f32,
    pub out: Mat,
    pub log_sums: Mat,
}

impl ForeignAttention {
    fn tiles_and_forward(&self, temporaries: &mut Temporaries) -> (Kernel<Mat>, Attention) {
        let Self { qkv: [q, k, v], documents, head_width: width, scale, out, log_sums } = *self;
        let (documents, packing) = match documents {
            ForeignDocuments::Bounds(bounds) => (bounds, Packing::Bounds),
            ForeignDocuments::Even(count) => (temporaries.matrix(DType::U32, count, 0), Packing::Even),
        };
        let [rows, cols] = AttentionTiles::shape(q.rows);
        let tiles = temporaries.matrix(DType::U32, rows, cols);
        (
            AttentionTiles { documents, tiles, packing }.into(),
            Attention { q, k, v, tiles, out, log_sums, width, scale, sequence_length: q.rows },
        )
    }

    pub fn forward(&self, temporaries: &mut Temporaries) -> Vec<Kernel<Mat>> {
        let (tiles, forward) = self.tiles_and_forward(temporaries);
        vec![tiles, forward.into()]
    }

    /// The kernels that write `d_qkv`. `out` and `log_sums` must hold what [`Self::forward`] wrote.
    pub fn backward(&self, d_out: Mat, d_qkv: [Mat; 3], temporaries: &mut Temporaries) -> Vec<Kernel<Mat>> {
        let (tiles, forward) = self.tiles_and_forward(temporaries);
        let scratch =
            temporaries.matrix(DType::F32, 1, AttentionBackward::scratch_length(&forward.q, forward.width));
        vec![tiles, forward.backward(d_out, d_qkv, scratch).into()]
    }
}

/// [`crate::Kernels::linear_cross_entropy`], with the mean or the sum of its losses.
pub struct ForeignHead {
    pub x: Mat,
    pub w: Mat,
    /// A column of i32, or of i64 in two words.
    pub labels: Mat,
    pub ignore_index: i64,
    pub mean: bool,
    /// One f32.
    pub loss: Mat,
    pub dx: Option<Mat>,
    pub dw: Option<Mat>,
}

impl ForeignHead {
    pub fn kernels(&self, temporaries: &mut Temporaries) -> Result<Vec<Kernel<Mat>>> {
        let Self { x, w, labels, ignore_index, mean, loss, dx, dw } = *self;
        let targets = temporaries.matrix(DType::U32, x.rows, 1);
        let losses = temporaries.matrix(DType::F32, x.rows, 1);
        let scale = temporaries.matrix(DType::F32, 1, 1);
        let sum = temporaries.matrix(DType::F32, 1, 1);
        let backward = dx.or(dw).map(|_| HeadBackward { scale, dx, dw, accumulate: false });
        let head = ChunkedHead { x, w, labels: targets, losses, backward };
        head.validate()?;
        let workspace = temporaries.matrix(DType::F32, 1, head.workspace_length());

        let mut kernels = vec![Targets { labels, targets, scale, ignore_index, mean }.into()];
        kernels.extend(head.kernels(head.chunk(), workspace.address));
        kernels.push(Sum { input: losses, over: Over::All, out: sum, accumulate: false }.into());
        kernels.push(ScaledLoss { sum, scale, loss }.into());
        Ok(kernels)
    }
}
