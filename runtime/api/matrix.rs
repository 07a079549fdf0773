//! Typed views of cudarc buffers.

use crate::Result;
use crate::error::require;
use crate::program::{DType, Mat};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use half::{bf16, f16};
use std::ops::Range;
use std::sync::Arc;

mod sealed {
    pub trait Sealed {
        const DTYPE: crate::program::DType;
    }
}

/// A type that a buffer can hold: `f32`, [`bf16`], `u32` for indices and counts, or [`f16`](struct@f16) for collectives.
pub trait Element: sealed::Sealed + 'static {}

/// A type that kernels compute on: `f32` or [`bf16`]. Sums are always taken in `f32`.
pub trait Float: Element {}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => { $(
        impl sealed::Sealed for $type {
            const DTYPE: DType = DType::$dtype;
        }
        impl Element for $type {}
    )* };
}
elements!(f32: F32, bf16: Bf16, f16: F16, u32: U32);
impl Float for f32 {}
impl Float for bf16 {}

/// A shape inside a buffer. Its address is its offset in bytes.
#[derive(Clone, Copy, Debug)]
struct Shape(Mat);

impl Shape {
    fn new(dtype: DType, length: usize, rows: usize, cols: usize, stride: usize) -> Result<Self> {
        require!(stride >= cols, "a stride of {stride} is less than the {cols} columns");
        let needed =
            if rows == 0 || cols == 0 { 0 } else { (rows as u128 - 1) * stride as u128 + cols as u128 };
        require!(
            needed <= length as u128,
            "a {rows} x {cols} matrix takes {needed} elements, and its buffer has {length}"
        );
        require!(
            rows.max(stride) < 1 << 44,
            "a {rows} x {cols} matrix with a stride of {stride} is too large"
        );
        Ok(Self(Mat { address: 0, rows: rows as u64, cols: cols as u64, stride: stride as u64, dtype }))
    }

    fn slice(self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        let inside = |range: &Range<usize>, size: u64| range.start <= range.end && range.end as u64 <= size;
        let Mat { rows: height, cols: width, .. } = self.0;
        require!(
            inside(&rows, height) && inside(&cols, width),
            "[{rows:?}, {cols:?}] is outside a {height} x {width} matrix"
        );
        Ok(Self(
            self.0
                .slice_rows(rows.start as u64, rows.len() as u64)
                .slice_cols(cols.start as u64, cols.len() as u64),
        ))
    }
}

/// A row-major matrix that a kernel reads.
///
/// ```no_run
/// # use warpweave::{Matrix, cudarc::driver::CudaContext};
/// # let stream = CudaContext::new(0)?.default_stream();
/// let buffer = stream.alloc_zeros::<f32>(8 * 96)?;
/// let middle_third = Matrix::new(&buffer, 8, 96)?.slice(0..8, 32..64)?;
/// assert!(Matrix::new(&buffer, 9, 96).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Matrix<'a, T> {
    buffer: &'a dyn DevicePtr<T>,
    shape: Shape,
}

impl<T> Clone for Matrix<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Matrix<'_, T> {}

impl<T> Matrix<'_, T> {
    pub(super) fn rows(&self) -> u64 {
        self.shape.0.rows
    }
}

/// A row-major matrix that a kernel writes.
pub struct MatrixMut<'a, T> {
    buffer: &'a mut dyn DevicePtrMut<T>,
    shape: Shape,
}

macro_rules! view {
    ($view:ident, $buffer:ty, $pointer:ident) => {
        impl<'a, T: Element> $view<'a, T> {
            /// The first `rows * cols` elements of a buffer. It is an error if it has fewer.
            pub fn new(buffer: $buffer, rows: usize, cols: usize) -> Result<Self> {
                Self::with_stride(buffer, rows, cols, cols)
            }

            /// A matrix whose rows start `stride` elements apart.
            pub fn with_stride(buffer: $buffer, rows: usize, cols: usize, stride: usize) -> Result<Self> {
                Ok(Self { shape: Shape::new(T::DTYPE, buffer.len(), rows, cols, stride)?, buffer })
            }

            /// Some of its rows and columns.
            pub fn slice(self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
                Ok(Self { shape: self.shape.slice(rows, cols)?, ..self })
            }

            /// Its address, for use on a call's stream.
            pub(super) fn bind(self, uses: &mut BufferUses<'a>) -> Result<Mat> {
                let same = self.buffer.stream().context().cu_ctx() == uses.stream.context().cu_ctx();
                require!(same, "a matrix belongs to another CUDA context than the stream");
                let (address, guard) = self.buffer.$pointer(uses.stream);
                uses.guards.push(guard);
                Ok(Mat { address: address + self.shape.0.address, ..self.shape.0 })
            }
        }

        impl<T> std::fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let Mat { rows, cols, stride, dtype, .. } = self.shape.0;
                write!(f, "{rows} x {cols} {} matrix with a stride of {stride}", dtype.name())
            }
        }
    };
}
view!(Matrix, &'a impl DevicePtr<T>, device_ptr);
view!(MatrixMut, &'a mut impl DevicePtrMut<T>, device_ptr_mut);

/// The buffers of one call. Dropping it, after the launch, tells cudarc's event tracking that they were used.
pub(super) struct BufferUses<'a> {
    pub stream: &'a Arc<CudaStream>,
    guards: Vec<SyncOnDrop<'a>>,
}

impl<'a> BufferUses<'a> {
    pub fn new(stream: &'a Arc<CudaStream>) -> Self {
        Self { stream, guards: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_cannot_leave_its_buffer() {
        let shape = |length, rows, cols, stride| Shape::new(DType::Bf16, length, rows, cols, stride);
        assert!(shape(23, 3, 3, 10).is_ok() && shape(0, 0, 5, 5).is_ok());
        for wrong in [
            shape(22, 3, 3, 10),
            shape(100, 3, 3, 2),
            shape(100, usize::MAX, 2, 2),
            shape(9, 1, 1, usize::MAX),
        ] {
            assert_eq!(wrong.unwrap_err().kind(), crate::ErrorKind::Input);
        }
        let whole = shape(30, 3, 10, 10).unwrap();
        assert_eq!(whole.slice(1..3, 4..6).unwrap().0, Mat { address: 28, rows: 2, cols: 2, ..whole.0 });
        assert!(whole.slice(1..4, 0..1).is_err() && whole.slice(0..1, 9..11).is_err());
    }
}
