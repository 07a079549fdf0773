//! How the CPU twins use all cores.
//!
//! Work is cut into pieces by shape alone, and partial sums are added in the order of the pieces. So no result depends
//! on the number of cores.

use super::HostMemory;
use super::host_math::vectorised;
use crate::program::Mat;
use crate::values::{decode_into, encode_into};
use rayon::prelude::*;
use std::marker::PhantomData;
use std::ops::Range;

/// The fewest elements that are worth handing to another core.
const TASK_ELEMENTS: u64 = 1 << 15;

/// The most elements in one piece of [`HostMemory::map_elements`], so that its operands stay in L1.
pub const PIECE_ELEMENTS: u64 = 1024;

/// Columns that [`HostMemory::column_sums`] takes together.
const STRIP_COLUMNS: u64 = 128;

/// An arena that several cores read and write at once, as a GPU's threads do.
pub struct SharedMemory<'a> {
    start: *mut u8,
    bytes: u64,
    arena: PhantomData<&'a mut HostMemory>,
}

// SAFETY: it is only a pointer, and those who use it promise to keep to their own elements.
unsafe impl Sync for SharedMemory<'_> {}

impl<'a> SharedMemory<'a> {
    pub fn new(memory: &'a mut HostMemory) -> Self {
        let all = memory.all_bytes_mut();
        Self { start: all.as_mut_ptr(), bytes: all.len() as u64, arena: PhantomData }
    }

    /// The first element of a matrix that is not empty. All of it lies in the arena, aligned to its type.
    pub fn pointer(&self, mat: &Mat) -> *mut u8 {
        assert!(
            mat.address + mat.extent() <= self.bytes && mat.rows_align_to(1),
            "views were checked against their buffers"
        );
        self.start.wrapping_add(mat.address as usize)
    }

    /// Replaces `values` with a matrix's elements, row after row.
    ///
    /// # Safety
    /// No other core may be writing them.
    #[inline(always)]
    pub unsafe fn read(&self, mat: &Mat, values: &mut Vec<f32>) {
        values.clear();
        for row in (0..mat.rows).map(|row| mat.slice_rows(row, 1)).filter(|row| !row.is_empty()) {
            // SAFETY: the row lies in the arena, and the caller promises the rest.
            let bytes = unsafe { std::slice::from_raw_parts(self.pointer(&row), row.extent() as usize) };
            decode_into(values, mat.dtype, bytes);
        }
    }

    /// Stores one row, rounded.
    ///
    /// # Safety
    /// No other core may be reading or writing it.
    #[inline(always)]
    unsafe fn write(&self, row: &Mat, values: &[f32]) {
        if !row.is_empty() {
            // SAFETY: the row lies in the arena, and the caller promises the rest.
            let bytes = unsafe { std::slice::from_raw_parts_mut(self.pointer(row), row.extent() as usize) };
            encode_into(bytes, row.dtype, values);
        }
    }
}

/// One core's f32 copies of a row of each of `I` inputs and `O` outputs.
pub struct RowBuffers<const I: usize, const O: usize> {
    inputs: [Vec<f32>; I],
    outputs: [Vec<f32>; O],
}

impl<const I: usize, const O: usize> RowBuffers<I, O> {
    pub fn new() -> Self {
        Self { inputs: [const { Vec::new() }; I], outputs: [const { Vec::new() }; O] }
    }

    /// Loads the inputs, lets `work` fill the outputs, and stores them. Each matrix is one row.
    ///
    /// # Safety
    /// No other core may be writing the inputs, or reading or writing the outputs.
    #[inline(always)]
    pub unsafe fn map<R>(
        &mut self,
        memory: &SharedMemory,
        inputs: [Mat; I],
        outputs: [Mat; O],
        work: impl FnOnce([&[f32]; I], [&mut [f32]; O]) -> R,
    ) -> R {
        for (row, values) in inputs.iter().zip(&mut self.inputs) {
            // SAFETY: passed on to the caller.
            unsafe { memory.read(row, values) };
        }
        for (row, values) in outputs.iter().zip(&mut self.outputs) {
            values.resize(row.cols as usize, 0.0);
        }
        let result =
            work(self.inputs.each_ref().map(Vec::as_slice), self.outputs.each_mut().map(Vec::as_mut_slice));
        for (row, values) in outputs.iter().zip(&self.outputs) {
            // SAFETY: passed on to the caller.
            unsafe { memory.write(row, values) };
        }
        result
    }
}

/// Joins the results of `task` for ranges that cover `0..count`. They run on all cores, unless there is little to do.
fn in_parallel<R: Send>(
    count: u64,
    elements_each: u64,
    task: impl Fn(Range<u64>) -> Vec<R> + Sync,
) -> Vec<R> {
    let per_task = TASK_ELEMENTS.div_ceil(elements_each.max(1));
    if count <= per_task {
        return task(0..count);
    }
    let range = |index: u64| index * per_task..count.min((index + 1) * per_task);
    (0..count.div_ceil(per_task)).into_par_iter().flat_map_iter(|index| task(range(index))).collect()
}

impl HostMemory {
    /// Calls `work(row, inputs, outputs)` for each row of matrices that have equally many, stores the outputs, and
    /// returns each call's result. An output may be one of the inputs, and otherwise overlaps no other matrix. An
    /// absent matrix, which is `Mat::default()`, has empty rows.
    pub(super) fn map_rows<const I: usize, const O: usize, R: Send>(
        &mut self,
        inputs: [Mat; I],
        outputs: [Mat; O],
        work: impl Fn(usize, [&[f32]; I], [&mut [f32]; O]) -> R + Sync,
    ) -> Vec<R> {
        let [rows, cols] = largest_shape(&inputs, &outputs);
        self.map_pieces([rows, cols], |mat, row| mat.slice_rows(row, 1), inputs, outputs, work)
    }

    /// [`Self::map_rows`] for matrices of one shape and a function of single elements. Long rows are cut into pieces,
    /// and `work` is told each piece's first column.
    pub(super) fn map_elements<const I: usize, const O: usize, R: Send>(
        &mut self,
        inputs: [Mat; I],
        outputs: [Mat; O],
        work: impl Fn(usize, [&[f32]; I], [&mut [f32]; O]) -> R + Sync,
    ) -> Vec<R> {
        let [rows, cols] = largest_shape(&inputs, &outputs);
        let across = cols.div_ceil(PIECE_ELEMENTS);
        let first_col = |index: u64| index % across * PIECE_ELEMENTS;
        let piece = |mat: &Mat, index| {
            let first = first_col(index);
            mat.slice_rows(index / across, 1)
                .slice_cols(first, mat.cols.saturating_sub(first).min(PIECE_ELEMENTS))
        };
        self.map_pieces(
            [rows * across, cols.min(PIECE_ELEMENTS)],
            piece,
            inputs,
            outputs,
            #[inline(always)]
            |index, inputs, outputs| work(first_col(index as u64) as usize, inputs, outputs),
        )
    }

    /// Calls `work` on `count` pieces of about `width` elements each. `piece(mat, index)` returns that piece of a
    /// matrix, which is one row or a part of one.
    fn map_pieces<const I: usize, const O: usize, R: Send>(
        &mut self,
        [count, width]: [u64; 2],
        piece: impl Fn(&Mat, u64) -> Mat + Sync,
        inputs: [Mat; I],
        outputs: [Mat; O],
        work: impl Fn(usize, [&[f32]; I], [&mut [f32]; O]) -> R + Sync,
    ) -> Vec<R> {
        let memory = SharedMemory::new(self);
        in_parallel(count, width, |indices| {
            let mut buffers = RowBuffers::new();
            let mut results = Vec::new();
            for index in indices {
                let inputs = inputs.map(|mat| piece(&mat, index));
                let outputs = outputs.map(|mat| piece(&mat, index));
                // SAFETY: an output's piece overlaps no piece of another index.
                results.push(unsafe {
                    buffers.map(&memory, inputs, outputs, |inputs, outputs| {
                        vectorised(
                            #[inline(always)]
                            || work(index as usize, inputs, outputs),
                        )
                    })
                });
            }
            results
        })
    }

    /// For each column of matrices of one shape, the sum of `term(row, elements)` from the first row to the last.
    pub(super) fn column_sums<const I: usize>(
        &mut self,
        inputs: [Mat; I],
        term: impl Fn(usize, [f32; I]) -> f64 + Sync,
    ) -> Vec<f64> {
        let Mat { rows, cols, .. } = inputs[0];
        let memory = SharedMemory::new(self);
        in_parallel(cols.div_ceil(STRIP_COLUMNS), rows * STRIP_COLUMNS, |strips| {
            let first = strips.start * STRIP_COLUMNS;
            let width = cols.min(strips.end * STRIP_COLUMNS) - first;
            let mut sums = vec![0.0; width as usize];
            let mut buffers = RowBuffers::new();
            for row in 0..rows {
                let pieces = inputs.map(|mat| mat.slice_rows(row, 1).slice_cols(first, width));
                // SAFETY: nothing is written.
                unsafe {
                    buffers.map(&memory, pieces, [], |values, []| {
                        let values = values.map(|values| &values[..sums.len()]);
                        for (col, sum) in sums.iter_mut().enumerate() {
                            *sum += term(row as usize, values.map(|values| values[col]));
                        }
                    });
                }
            }
            sums
        })
    }
}

fn largest_shape(inputs: &[Mat], outputs: &[Mat]) -> [u64; 2] {
    inputs.iter().chain(outputs).fold([0, 0], |[rows, cols], mat| [rows.max(mat.rows), cols.max(mat.cols)])
}
