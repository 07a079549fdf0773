//! GEMMs on the CPU.

use super::Memory;
use super::kernels::drain;
use crate::program::{Gemm, Layout, Mat};
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;

pub fn run(memory: &mut Memory, gemm: &Gemm<Mat>) {
    let capacity = gemm.a.rows;
    let counts = gemm.counts.map_or(vec![capacity], |counts| memory.indices(&counts));
    for (b, epilogue) in &gemm.parts {
        let mut first = 0;
        for (group, count) in (0..).zip(&counts) {
            let rows = count.next_multiple_of(GROUP_ALIGNMENT.into()).min(capacity - first);
            let (b, epilogue) = if gemm.layout == Layout::WeightGradient {
                (b.slice_rows(first, rows), epilogue.rows(group * gemm.a.cols, gemm.a.cols))
            } else {
                (b.slice_rows(group * gemm.spacing(b), gemm.first_b(b).rows), epilogue.rows(first, rows))
            };
            let values = multiply(memory, gemm.layout, &gemm.a.slice_rows(first, rows), &b, &epilogue.out);
            drain(memory, &epilogue, values);
            first += rows;
        }
    }
}

/// The GEMM in f32, shaped like `out`.
fn multiply(memory: &Memory, layout: Layout, a: &Mat, b: &Mat, out: &Mat) -> Vec<f32> {
    let m = out.rows as usize;
    let n = out.cols as usize;
    let k = if layout.a_transposed() { a.rows } else { a.cols } as usize;
    let mut c = vec![0.0; m * n];
    if m == 0 || n == 0 || k == 0 {
        return c;
    }
    let (a, a_stride) = memory.floats(a);
    let (b, b_stride) = memory.floats(b);
    let (a_m, a_k) = if layout.a_transposed() { (1, a_stride as usize) } else { (a_stride as usize, 1) };
    let (b_k, b_n) = if layout.b_transposed() { (b_stride as usize, 1) } else { (1, b_stride as usize) };
    assert!(
        (m - 1) * a_m + (k - 1) * a_k < a.len() && (k - 1) * b_k + (n - 1) * b_n < b.len(),
        "shapes were validated"
    );
    let [a_m, a_k, b_k, b_n, c_m] = [a_m, a_k, b_k, b_n, n].map(|stride| stride as isize);
    // SAFETY: the last element of each operand is inside its slice, as asserted, and `c` is m x n.
    unsafe {
        matrixmultiply::sgemm(
            m,
            k,
            n,
            1.0,
            a.as_ptr(),
            a_m,
            a_k,
            b.as_ptr(),
            b_k,
            b_n,
            0.0,
            c.as_mut_ptr(),
            c_m,
            1,
        )
    };
    c
}
