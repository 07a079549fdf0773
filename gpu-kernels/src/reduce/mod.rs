//! Sums and losses. They add in f32, in an order that depends only on the shape and alignment.

use crate::matrix::Mat;
use crate::scratch::Scratch;
use crate::sweep::{Sweep, THREADS};

#[cfg(target_arch = "nvptx64")]
pub(crate) mod axis;
#[cfg(target_arch = "nvptx64")]
pub(crate) mod total;

/// Vectors that a thread has in flight.
pub const DEPTH: usize = 4;

/// Shared memory that the reductions need: a vector of eight sums for each thread.
pub const SHARED_BYTES: u32 = THREADS * 32;

/// The most blocks that share one total.
pub const MAX_PARTIALS: u32 = 4096;

/// The argument of `sum` and `squared_error`, which reduce a matrix to one number.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct TotalSumArgs {
    /// The values.
    pub input: Mat,
    /// `squared_error` subtracts it from the input, if it is present.
    pub target: Mat,
    /// `squared_error` stores its derivative with respect to the input here, if it is present.
    pub gradient: Mat,
    /// The address of the f32 result.
    pub out: u64,
    /// A factor of the result.
    pub scale: f32,
    /// 1 to add to the result, 0 to replace it.
    pub accumulate: u32,
    /// How the threads divide the input.
    pub sweep: Sweep,
    /// For the blocks' sums.
    pub scratch: Scratch,
}

/// Vectors across the strip of columns that one block of `sum_columns` takes.
pub const STRIP_VECTORS: u32 = 32;

/// The argument of `sum_rows` and `sum_columns`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AxisSumArgs {
    /// The values.
    pub input: Mat,
    /// The address of the dense f32 results.
    pub out: u64,
    /// 1 to add to the results, 0 to replace them.
    pub accumulate: u32,
    /// Elements in a vector.
    pub vector_width: u32,
    /// For rows, the threads that share one (32 or a whole block). For columns, the blocks that share a strip.
    pub splits: u32,
    /// For the blocks' sums.
    pub scratch: Scratch,
}

/// Vectors that a thread of `sum_ranks` takes.
pub const RANK_DEPTH: usize = 1;

/// The argument of `sum_ranks`, which adds matrices of one shape in rank order and rounds once.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankSumArgs {
    /// The first of the matrices.
    pub first: Mat,
    /// Bytes from one to the next.
    pub spacing: u64,
    /// How many there are.
    pub ranks: u32,
    /// The sum.
    pub out: Mat,
    /// How the threads divide the output.
    pub sweep: Sweep,
}
