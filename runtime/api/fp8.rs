//! FP8 matrices and their GEMM.

use super::matrix::BufferUses;
use super::{Float, Kernels, Matrix, MatrixMut, Output};
use crate::error::{error, require};
use crate::program::kernels::{
    FP8_ALIGNMENT, Fp8Scaling, Fp8Shape, Quantize, Quantized, require_fp8_kernels,
};
use crate::program::{Epilogue, Gemm, Mat};
use crate::{Result, bf16};
use cudarc::driver::CudaSlice;

/// The most elements along a side.
const MAX_SIDE: usize = 1 << 30;

/// A matrix of E4M3 values on a Hopper GPU, with their scales.
///
/// FP8's tensor cores sum only along rows, so every GEMM has the form `a b^T`, and gradients use transposed copies:
///
/// | Result | `a` | `b` |
/// | --- | --- | --- |
/// | `y` | `x` | `w` |
/// | `dx` | `dy` | The transpose of `w` |
/// | `dw` | The transpose of `dy` | The transpose of `x` |
///
/// ```no_run
/// use warpweave::cudarc::driver::CudaContext;
/// use warpweave::{Fp8Scaling, Kernels, Matrix, MatrixMut, bf16};
///
/// let stream = CudaContext::new(0)?.default_stream();
/// let kernels = Kernels::new(&stream)?;
/// let x = stream.alloc_zeros::<bf16>(512 * 576)?;
/// let w = stream.alloc_zeros::<bf16>(1536 * 576)?;
/// let mut y = stream.alloc_zeros::<bf16>(512 * 1536)?;
/// let mut x8 = kernels.fp8_matrix(512, 576, Fp8Scaling::Rows)?;
/// let mut w8 = kernels.fp8_matrix(1536, 576, Fp8Scaling::Blocks)?;
/// kernels.quantize(Matrix::new(&x, 512, 576)?, Some(&mut x8), None)?;
/// kernels.quantize(Matrix::new(&w, 1536, 576)?, Some(&mut w8), None)?;
/// kernels.linear_fp8(&x8, [(&w8, MatrixMut::new(&mut y, 512, 1536)?.into())])?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Fp8Matrix {
    storage: CudaSlice<f32>,
    shape: Fp8Shape,
}

/// An [`Fp8Matrix`] at its address.
pub(super) struct BoundFp8 {
    pub storage: Mat,
    pub matrix: Quantized,
}

impl Fp8Matrix {
    pub(super) fn bind<'a>(&'a self, uses: &mut BufferUses<'a>) -> Result<BoundFp8> {
        let address = Matrix::new(&self.storage, 1, 1)?.bind(uses)?.address;
        Ok(BoundFp8 { storage: self.shape.storage(address), matrix: self.shape.at(address) })
    }

    pub(super) fn bind_mut<'a>(&'a mut self, uses: &mut BufferUses<'a>) -> Result<BoundFp8> {
        let address = MatrixMut::new(&mut self.storage, 1, 1)?.bind(uses)?.address;
        Ok(BoundFp8 { storage: self.shape.storage(address), matrix: self.shape.at(address) })
    }
}

/// Binds each weight and its output.
pub(super) fn bind_parts<'a, O: Float>(
    weights: impl IntoIterator<Item = (&'a Fp8Matrix, Output<'a, O>)>,
    uses: &mut BufferUses<'a>,
) -> Result<Vec<(Quantized, Epilogue<Mat>)>> {
    weights.into_iter().map(|(w, output)| Ok((w.bind(uses)?.matrix, output.bind(uses)?))).collect()
}

/// FP8 needs a Hopper GPU. Widths are multiples of 8, and the rows of other matrices are aligned to 16 bytes.
impl Kernels {
    /// Allocates an FP8 matrix of zeros. `cols` is rounded up to a multiple of 8, so that it can hold the transpose of
    /// a matrix with any number of rows.
    pub fn fp8_matrix(&self, rows: usize, cols: usize, scaling: Fp8Scaling) -> Result<Fp8Matrix> {
        require_fp8_kernels(self.launcher.runs_wgmma())?;
        require!(rows.max(cols) <= MAX_SIDE, "{rows} x {cols} has a side over {MAX_SIDE}");
        let shape =
            Fp8Shape { rows: rows as u64, cols: (cols as u64).next_multiple_of(FP8_ALIGNMENT), scaling };
        let words = shape.storage(0).flattened().cols.max(1);
        let storage = self.stream.alloc_zeros(words as usize).map_err(|cause| {
            error!(Failed, "an FP8 matrix of {rows} x {cols} could not be allocated: {cause}")
        })?;
        Ok(Fp8Matrix { storage, shape })
    }

    /// Rounds `x` into `out`, and its transpose into `transposed`, in one pass. `transposed` must have
    /// [`Fp8Scaling::Blocks`]. Elements that share a scale with an infinity or a NaN all become NaN.
    pub fn quantize<'a>(
        &'a self,
        x: Matrix<'a, bf16>,
        out: Option<&'a mut Fp8Matrix>,
        transposed: Option<&'a mut Fp8Matrix>,
    ) -> Result<()> {
        self.run(|uses| {
            let input = x.bind(uses)?;
            let mut bind = |out: Option<&'a mut Fp8Matrix>| {
                out.map(|out| out.bind_mut(uses).map(|bound| bound.matrix)).transpose()
            };
            Ok(Quantize { input, input_scales: None, out: bind(out)?, transposed: bind(transposed)? }.into())
        })
    }

    /// Transposes a matrix with [`Fp8Scaling::Rows`], such as a gathered one, into one with [`Fp8Scaling::Blocks`].
    pub fn transpose_fp8<'a>(&'a self, x: &'a Fp8Matrix, transposed: &'a mut Fp8Matrix) -> Result<()> {
        self.run(|uses| {
            let Quantized { values, scales } = x.bind(uses)?.matrix;
            let transposed = Some(transposed.bind_mut(uses)?.matrix);
            Ok(Quantize { input: values, input_scales: Some(scales), out: None, transposed }.into())
        })
    }

    /// `a b^T` for each `b`, which must have [`Fp8Scaling::Blocks`]. Sums of more than 128 terms are taken in `f32`. An
    /// `f32` output can only be stored or accumulated.
    pub fn linear_fp8<'a, O: Float>(
        &'a self,
        a: &'a Fp8Matrix,
        weights: impl IntoIterator<Item = (&'a Fp8Matrix, Output<'a, O>)>,
    ) -> Result<()> {
        self.run(|uses| Ok(Gemm::in_fp8(a.bind(uses)?.matrix, bind_parts(weights, uses)?).into()))
    }
}
