//! A GEMM on the CPU: tiles of the output on all cores, each through `matrixmultiply` and then the epilogue.
//!
//! K is never split among cores, so each element's sum has the same order whatever the tiles are.

use super::host_math::vectorised;
use super::host_rows::{RowBuffers, SharedMemory};
use super::quantize::read_scaled;
use super::{Epilogue, HostMemory};
use crate::program::{DType, Function, Layout, Mat};
use rayon::prelude::*;
use std::ops::Range;

/// The longest side of a tile.
const MAX_SIDE: u64 = 1024;
/// A tile's sides are multiples of this, which every vector width divides.
const SIDE_STEP: u64 = 16;
/// A tile with fewer multiply-adds than this is not worth splitting between cores.
const MIN_SPLIT_WORK: u64 = 1 << 22;

/// The part of an operand that one tile needs.
struct TileOperand {
    values: Mat,
    scales: Option<Mat>,
    rows: Range<u64>,
}

impl TileOperand {
    /// `count` rows from `first` on, or as many columns of an operand that is `transposed`. FP8 never is.
    fn new(values: &Mat, scales: Option<Mat>, transposed: bool, first: u64, count: u64) -> Self {
        if transposed {
            Self { values: values.slice_cols(first, count), scales, rows: 0..values.rows }
        } else {
            Self { values: *values, scales, rows: first..first + count }
        }
    }
}

/// Multiplies `a` and `b` in f32, and passes the result through the epilogue, whose outputs overlap neither. FP8 operands
/// come with their `scales`.
pub fn multiply(
    memory: &mut HostMemory,
    layout: Layout,
    [a, b]: [&Mat; 2],
    scales: [Option<Mat>; 2],
    epilogue: &Epilogue<Mat>,
) {
    let Mat { rows: m, cols: n, .. } = epilogue.out;
    if epilogue.out.is_empty() {
        return;
    }
    let k = if layout.a_transposed() { a.rows } else { a.cols };
    let [height, width] = tile_shape(m, n, k);
    let across = n.div_ceil(width);
    let memory = SharedMemory::new(memory);
    let run_tile = |tile: u64| {
        let row = tile / across * height;
        let col = tile % across * width;
        let rows = height.min(m - row);
        let cols = width.min(n - col);
        let a = TileOperand::new(a, scales[0], layout.a_transposed(), row, rows);
        let b = TileOperand::new(b, scales[1], layout.b_transposed(), col, cols);
        // SAFETY: no tile writes the operands, and each has its own part of the epilogue's matrices.
        unsafe { multiply_tile(&memory, layout, &a, &b, &epilogue.rows(row, rows).cols(col, cols)) }
    };
    match m.div_ceil(height) * across {
        1 => run_tile(0),
        tiles => (0..tiles).into_par_iter().for_each(run_tile),
    }
}

/// Halves the longer side until each core has a few tiles. Smaller tiles would spend more time packing operands.
fn tile_shape(m: u64, n: u64, k: u64) -> [u64; 2] {
    let mut shape = [m, n];
    loop {
        let longer = usize::from(shape[1] > shape[0]);
        let tiles = m.div_ceil(shape[0]) * n.div_ceil(shape[1]);
        let worth_splitting = shape[longer] >= 4 * SIDE_STEP
            && (shape[0] * shape[1]).saturating_mul(k) >= MIN_SPLIT_WORK
            && tiles < 2 * rayon::current_num_threads() as u64;
        if shape[longer] <= MAX_SIDE && !worth_splitting {
            return shape;
        }
        shape[longer] = shape[longer].div_ceil(2).next_multiple_of(SIDE_STEP);
    }
}

/// # Safety
/// No other core may be writing `a`, `b` or the epilogue's inputs, or reading or writing its outputs.
unsafe fn multiply_tile(
    memory: &SharedMemory,
    layout: Layout,
    a: &TileOperand,
    b: &TileOperand,
    epilogue: &Epilogue<Mat>,
) {
    let Epilogue { function, out, second, inputs, bias } = *epilogue;
    let m = out.rows as usize;
    let n = out.cols as usize;
    let k = if layout.a_transposed() { a.values.rows } else { a.values.cols } as usize;

    // An operand of f32 is read where it lies, and a plain f32 result is written where it belongs.
    let as_f32 = |TileOperand { values, scales, rows }: &TileOperand, widened: &mut Vec<f32>| {
        let mat = &values.slice_rows(rows.start, rows.end - rows.start);
        if mat.dtype == DType::F32 && !mat.is_empty() {
            return (memory.pointer(mat).cast::<f32>().cast_const(), mat.stride as isize);
        }
        // SAFETY: passed on to the caller.
        unsafe { read_scaled(memory, values, *scales, rows.clone(), widened) };
        (widened.as_ptr(), mat.cols as isize)
    };
    let mut wide_a = Vec::new();
    let mut wide_b = Vec::new();
    let (a, a_stride) = as_f32(a, &mut wide_a);
    let (b, b_stride) = as_f32(b, &mut wide_b);
    let (a_m, a_k) = if layout.a_transposed() { (1, a_stride) } else { (a_stride, 1) };
    let (b_k, b_n) = if layout.b_transposed() { (b_stride, 1) } else { (1, b_stride) };
    let plain = function == Function::Store && out.dtype == DType::F32 && bias.is_none() && second.is_none();
    let mut values = vec![0.0; if plain { 0 } else { m * n }];
    let (c, c_m) = if plain {
        (memory.pointer(&out).cast(), out.stride as isize)
    } else {
        (values.as_mut_ptr(), n as isize)
    };
    // SAFETY: the shapes were validated, and each pointer is to a whole matrix of its shape and strides.
    unsafe { matrixmultiply::sgemm(m, k, n, 1.0, a, a_m, a_k, b, b_k, b_n, 0.0, c, c_m, 1) };

    let mut buffers = RowBuffers::new();
    for (row, values) in (0..).zip(values.chunks(n)) {
        let row_of = |mat: Option<Mat>| mat.unwrap_or_default().slice_rows(row, 1);
        let inputs = [bias.unwrap_or_default(), row_of(inputs[0]), row_of(inputs[1])];
        // SAFETY: passed on to the caller.
        unsafe {
            buffers.map(memory, inputs, [Some(out), second].map(row_of), |[bias, a, b], outputs| {
                vectorised(
                    #[inline(always)]
                    || epilogue.apply(values, bias, [a, b], outputs),
                )
            });
        }
    }
}
