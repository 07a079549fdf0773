//! f32 GEMMs with so few rows, or such short sums, that tiles do not pay.
//!
//! Threads read their operands straight through L1 and use plain multiply-adds. Every matrix splits into vectors of four.

use crate::matrix::Mat;
use crate::pointwise::EpilogueArgs;

/// Threads in a block.
pub const THREADS: u32 = 128;
/// The most rows that `few_rows` takes.
pub const MAX_ROWS: u32 = 8;
/// The columns of a block of `few_rows`: two for each warp.
pub const FEW_ROWS_COLS: u32 = THREADS / 16;
/// The rows and columns of a block of `short_sums`: 4 x 4 for each thread.
pub const SHORT_SUMS_TILE: [u32; 2] = [THREADS / 8, 128];

/// The argument of both kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ThinArgs {
    /// The first operand.
    pub a: Mat,
    /// The second.
    pub b: Mat,
    /// The epilogue.
    pub output: EpilogueArgs,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{F32, Scalar};
    use crate::ptx::*;
    use core::array::from_fn;

    /// Four elements, or zeros outside the matrix.
    #[inline(always)]
    unsafe fn vector(mat: &Mat, row: u32, col: u32) -> [f32; 4] {
        let inside = row < mat.rows as u32 && col < mat.cols as u32;
        F32::widen(load_if(inside, F32::at(mat, row.into(), col.into())))
    }

    /// A forward GEMM. A warp's lanes divide `k` among them.
    #[inline(always)]
    pub unsafe fn few_rows(args: KernelParam<ThinArgs>) {
        const ROWS: usize = MAX_ROWS as usize;
        let ThinArgs { a, b, output } = args.read();
        let first_col = block() * FEW_ROWS_COLS + thread() / 32 * 2;
        let mut sums = [0.0; 2 * ROWS];
        griddep_wait();
        let mut first = 4 * lane();
        while first < a.cols as u32 {
            let fetched = [first, first + 128].map(|k| {
                let weights: [_; 2] = from_fn(|col| vector(&b, first_col + col as u32, k));
                (from_fn::<_, ROWS, _>(|row| vector(&a, row as u32, k)), weights)
            });
            for (rows, weights) in fetched {
                for at in 0..2 * ROWS {
                    sums[at] = (0..4).fold(sums[at], |sum, k| fma(rows[at / 2][k], weights[at % 2][k], sum));
                }
            }
            first += 256;
        }
        // Lane `at` finishes sum `at`.
        let sums = sums.map(|sum| warp_sum(sum));
        let own = (1..2 * ROWS).fold(sums[0], |own, at| if lane() == at as u32 { sums[at] } else { own });
        let row = u64::from(lane() / 2);
        let col = u64::from(first_col + lane() % 2);
        if row < a.rows && col < b.rows {
            output.write::<F32, 1>(row, col, [own]);
        }
    }

    /// A weight's gradient, as a sum of outer products.
    #[inline(always)]
    pub unsafe fn short_sums(args: KernelParam<ThinArgs>) {
        const AT_ONCE: usize = 8;
        let ThinArgs { a, b, output } = args.read();
        let [rows, cols] = SHORT_SUMS_TILE;
        let across = (b.cols as u32).div_ceil(cols).max(1);
        let row = block() / across * rows + thread() / 32 * 4;
        let col = block() % across * cols + 4 * lane();
        griddep_wait();
        if row >= a.cols as u32 || col >= b.cols as u32 {
            return;
        }
        let mut sums = [[0.0; 4]; 4];
        let mut first = 0;
        while first < a.rows as u32 {
            let fetched: [_; AT_ONCE] =
                from_fn(|k| (vector(&a, first + k as u32, row), vector(&b, first + k as u32, col)));
            for (down, along) in fetched {
                sums = from_fn(|i| from_fn(|j| fma(down[i], along[j], sums[i][j])));
            }
            first += AT_ONCE as u32;
        }
        let place = |i: usize| (u64::from(row) + i as u64, u64::from(col));
        let bias = output.fetch_bias::<F32, 4>(col.into());
        let inputs: [_; 4] = from_fn(|i| output.fetch_inputs::<F32, 4>(place(i).0, place(i).1));
        for i in 0..4 {
            output.finish::<F32, 4>(place(i), sums[i], bias, inputs[i]);
        }
    }
}
