//! Temporary device memory for the public API's calls.

use super::MatrixMut;
use super::matrix::{BufferUses, Element};
use crate::Result;
use crate::error::error;
use crate::program::Mat;
use cudarc::driver::{CudaSlice, DeviceRepr, ValidAsZeroBits};

/// Temporary device memory for the calls that need more than [`Kernels`](super::Kernels) holds. One serves them all.
///
/// It starts empty, and a call that needs more replaces its memory. So make every call once before capturing any
/// of them in a graph.
#[derive(Debug, Default)]
pub struct KernelWorkspace(Option<CudaSlice<f32>>);

impl KernelWorkspace {
    /// A row of `length` f32, aligned to 16 bytes.
    pub(super) fn bind<'a>(&'a mut self, uses: &mut BufferUses<'a>, length: u64) -> Result<Mat> {
        bind_growing(&mut self.0, uses, [1, length])
    }
}

/// A dense matrix at the start of a buffer, which is first replaced if it is too short.
pub(super) fn bind_growing<'a, T: Element + DeviceRepr + ValidAsZeroBits>(
    buffer: &'a mut Option<CudaSlice<T>>,
    uses: &mut BufferUses<'a>,
    [rows, cols]: [u64; 2],
) -> Result<Mat> {
    let length = rows.saturating_mul(cols).max(1) as usize;
    // A buffer that is too short is freed before the new one is allocated.
    let long_enough = match buffer.take().filter(|old| old.len() >= length) {
        Some(old) => old,
        None => uses.stream.alloc_zeros(length).map_err(|cause| {
            error!(Failed, "{length} words of temporary memory could not be allocated: {cause}")
        })?,
    };
    MatrixMut::new(buffer.insert(long_enough), rows as usize, cols as usize)?.bind(uses)
}
