//! How a kernel describes its launches, and the grids that the memory-bound kernels have in common.

use super::Gemm;
use crate::Result;
use crate::error::error;
use crate::program::Mat;
use gpu_kernels::deadline::Deadline;
use gpu_kernels::fp8::Fp8Copies;
use gpu_kernels::gemm::wgmma::TensorMap;
use gpu_kernels::operands::{PerThread, PerWarp};
use gpu_kernels::rows::{self, ByRow};
use gpu_kernels::scratch::Scratch;
use gpu_kernels::sweep::{Sweep, THREADS};
use gpu_kernels::table::Entry;

/// Collects one kernel's launches. The GPU's launcher implements it, so nothing here calls the driver.
pub trait LaunchList {
    /// Adds a launch of `blocks` blocks.
    fn push<A: 'static>(&mut self, entry: Entry<A>, blocks: u64, argument: A) -> Result<()>;

    /// Adds a GEMM's launches, with tiles that suit the GPU.
    fn push_gemm(&mut self, gemm: &Gemm<Mat>) -> Result<()>;

    /// Adds the launch of a GEMM whose epilogue writes FP8 copies of its [`Gemm::roundable_result`].
    fn push_quantizing_gemm(&mut self, gemm: &Gemm<Mat>, copies: Fp8Copies) -> Result<()>;

    /// How many multiprocessors the kernel may take.
    fn multiprocessors(&self) -> u32;

    /// Whether the kernels that need Hopper may run.
    fn runs_wgmma(&self) -> bool;

    /// A TMA map of `groups` such matrices of bf16, each `spacing` rows below the last, in swizzled boxes of
    /// `box_rows` x 64.
    fn tensor_map(&self, mat: &Mat, groups_and_spacing: [u64; 2], box_rows: u32) -> Result<TensorMap>;

    /// Scratch memory for partial sums and counters.
    fn scratch(&self) -> Scratch;

    /// The deadline of this kernel's waits.
    fn deadline(&self) -> Deadline;

    /// Adds a launch with as many threads as the kernel asks for.
    fn push_per_thread<K: PerThread + 'static>(&mut self, entry: Entry<K>, kernel: K) -> Result<()> {
        self.push(entry, kernel.threads().div_ceil(THREADS.into()), kernel)
    }

    /// Adds a launch with as many warps as the kernel asks for.
    fn push_per_warp<K: PerWarp + 'static>(&mut self, entry: Entry<K>, kernel: K) -> Result<()> {
        self.push(entry, kernel.warps().div_ceil(rows::PER_BLOCK.into()), kernel)
    }

    /// Adds a launch with a warp for each row of the first of the matrices.
    fn push_by_row<A: 'static>(&mut self, entry: Entry<ByRow<A>>, operands: A, mats: &[Mat]) -> Result<()> {
        let blocks = mats[0].rows.div_ceil(rows::PER_BLOCK.into());
        self.push(entry, blocks, ByRow { operands, vector_width: vector_width(mats) })
    }
}

/// The elements in one vector load: 16 bytes of the widest type if every matrix is aligned for that, and otherwise one.
pub fn vector_width(mats: &[Mat]) -> u32 {
    let given = || mats.iter().filter(|mat| **mat != Mat::default());
    let vector_width = 16 / given().map(|mat| mat.dtype.bytes()).max().unwrap_or(4);
    if given().all(|mat| mat.splits_into(vector_width)) { vector_width as u32 } else { 1 }
}

/// The grid of an elementwise kernel over the first of the matrices, with a vector width that suits them all.
pub fn sweep(mats: &[Mat], depth: usize) -> Result<Sweep> {
    let Mat { rows, cols, .. } = mats[0];
    Sweep::new(rows, cols, vector_width(mats), depth as u32)
        .ok_or_else(|| error!(Input, "{rows} x {cols} is too large"))
}

/// Flattens matrices of one shape to a single row each, if all are dense. Their rows then need not be whole vectors.
pub fn flat<const N: usize>(mats: [Mat; N]) -> [Mat; N] {
    let flatten = |mat: Mat| if mat == Mat::default() { mat } else { mat.flattened() };
    if mats.iter().all(Mat::is_dense) { mats.map(flatten) } else { mats }
}
