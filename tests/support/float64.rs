//! Float64 arithmetic to check kernels against. It shares no code with them.
#![allow(dead_code)] // Each test and benchmark uses only some of it.

use warpweave::program::{Function, Layout, Mat};
use warpweave::values::decode;

pub fn gelu(x: f64) -> f64 {
    0.5 * x * libm::erfc(-x / 2f64.sqrt())
}

pub fn gelu_slope(x: f64) -> f64 {
    0.5 * libm::erfc(-x / 2f64.sqrt()) + x * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()
}

/// An epilogue function's two results for the value `v` and the extra inputs `a` and `b`.
pub fn apply(function: Function, v: f64, a: f64, b: f64) -> [f64; 2] {
    let sigmoid = 1.0 / (1.0 + (-a).exp());
    match function {
        Function::Store => [v, v],
        Function::Add => [v + a, v],
        Function::Gelu => [gelu(v), v],
        Function::GeluBackward => [v * gelu_slope(a), v],
        Function::SwiGlu => [a * sigmoid * v, v],
        Function::SwiGluBackward => [v * b * sigmoid * (1.0 + a * (1.0 - sigmoid)), v * a * sigmoid],
    }
}

/// A matrix on the host. Its address is its offset in the bytes.
#[derive(Clone, Copy)]
pub struct HostMatrix<'a>(pub Mat, pub &'a [u8]);

impl HostMatrix<'_> {
    /// Its elements, row after row.
    pub fn values(&self) -> Vec<f64> {
        let Self(mat, bytes) = *self;
        let row = |row| decode(mat.dtype, &bytes[mat.at(row, 0) as usize..mat.at(row, mat.cols) as usize]);
        (0..if mat.is_empty() { 0 } else { mat.rows }).flat_map(row).map(f64::from).collect()
    }
}

/// Computes the given rows of a GEMM's result.
pub fn gemm(layout: Layout, a: HostMatrix, b: HostMatrix, rows: &[u64]) -> Vec<f64> {
    const BLOCK: u64 = 256;
    let line =
        |&row: &u64| if layout.a_transposed() { a.0.slice_cols(row, 1) } else { a.0.slice_rows(row, 1) };
    let left: Vec<f64> = rows.iter().flat_map(|row| HostMatrix(line(row), a.1).values()).collect();
    let (n, k) = if layout.b_transposed() { (b.0.cols, b.0.rows) } else { (b.0.rows, b.0.cols) };
    let m = rows.len();
    let n = n as usize;
    let k = k as usize;
    let blocks = if m * n * k == 0 { 0 } else { b.0.rows.div_ceil(BLOCK) };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(1 + n * k / (1 << 20));

    let partial = |thread: usize| {
        let mut sums = vec![0.0; m * n];
        for first in (thread as u64..blocks).step_by(threads).map(|block| block * BLOCK) {
            let count = BLOCK.min(b.0.rows - first);
            let right = HostMatrix(b.0.slice_rows(first, count), b.1).values();
            let first = first as usize;
            let count = count as usize;
            let right = right.as_ptr();
            let k_stride = k as isize;
            let n_stride = n as isize;
            // SAFETY: the block is `count` of B's rows, which are terms of the sums or columns of the result.
            unsafe {
                if layout.b_transposed() {
                    matrixmultiply::dgemm(
                        m,
                        count,
                        n,
                        1.0,
                        left[first..].as_ptr(),
                        k_stride,
                        1,
                        right,
                        n_stride,
                        1,
                        1.0,
                        sums.as_mut_ptr(),
                        n_stride,
                        1,
                    );
                } else {
                    matrixmultiply::dgemm(
                        m,
                        k,
                        count,
                        1.0,
                        left.as_ptr(),
                        k_stride,
                        1,
                        right,
                        1,
                        k_stride,
                        1.0,
                        sums[first..].as_mut_ptr(),
                        n_stride,
                        1,
                    );
                }
            }
        }
        sums
    };
    std::thread::scope(|scope| {
        let partials: Vec<_> = (0..threads).map(|thread| scope.spawn(move || partial(thread))).collect();
        partials.into_iter().fold(vec![0.0; m * n], |sums, partial| {
            sums.iter().zip(partial.join().unwrap()).map(|(sum, term)| sum + term).collect()
        })
    })
}

pub fn norm(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(|value| value * value).sum::<f64>().sqrt()
}

/// The norm of the difference over that of what was expected.
pub fn relative_error(actual: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    norm(actual.iter().zip(expected).map(|(a, e)| a - e))
        / norm(expected.iter().copied()).max(f64::MIN_POSITIVE)
}

/// Checks every element to within `relative` of its size plus `absolute`. NaN is never close.
#[track_caller]
pub fn assert_close(what: &str, actual: &[f64], expected: &[f64], relative: f64, absolute: f64) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let close = |&i: &usize| {
        actual[i] == expected[i] || (actual[i] - expected[i]).abs() <= relative * expected[i].abs() + absolute
    };
    let wrong: Vec<usize> = (0..actual.len()).filter(|i| !close(i)).collect();
    let first: Vec<_> = wrong.iter().take(6).map(|&i| (i, actual[i], expected[i])).collect();
    assert!(
        wrong.is_empty(),
        "{what}: {} of {} are wrong; (index, actual, expected): {first:?}",
        wrong.len(),
        actual.len()
    );
}

/// The shapes of A and B for a GEMM of `m` x `n` x `k`.
pub fn operand_shapes(layout: Layout, [m, n, k]: [u64; 3]) -> [[u64; 2]; 2] {
    [if layout.a_transposed() { [k, m] } else { [m, k] }, if layout.b_transposed() { [k, n] } else { [n, k] }]
}

pub const LAYOUTS: [Layout; 3] = [Layout::Forward, Layout::InputGradient, Layout::WeightGradient];
