//! A program's memory: buffers, and views of matrices inside them.

use super::Mat;
use std::sync::Arc;

/// Memory of known size and, until an [`super::Arena`] is laid out, no address.
#[derive(Clone)]
pub struct Buffer {
    pub bytes: u64,
    /// Whether it keeps its content between steps, where the host can read and write it.
    pub persistent: bool,
    /// Makes its initial content. It is called only when the program is loaded, so lowering allocates nothing large.
    pub initial: Option<Arc<dyn Fn() -> Vec<u8> + Send + Sync>>,
}

/// A matrix inside a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// An index into [`super::Program::buffers`].
    pub buffer: usize,
    /// Its address is the offset in that buffer.
    pub mat: Mat,
}

impl View {
    /// `count` rows from `first` on.
    pub fn rows(self, first: u64, count: u64) -> Self {
        Self { mat: self.mat.slice_rows(first, count), ..self }
    }

    /// `count` columns from `first` on.
    pub fn cols(self, first: u64, count: u64) -> Self {
        Self { mat: self.mat.slice_cols(first, count), ..self }
    }

    /// The same elements, which must have no gaps between them, in another shape.
    pub fn shaped(self, rows: u64, cols: u64) -> Self {
        Self { mat: Mat::dense(self.mat.address, self.mat.dtype, rows, cols), ..self }
    }
}
