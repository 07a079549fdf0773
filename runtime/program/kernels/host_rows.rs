//! How the CPU twins use all cores and their vector units.
//!
//! Work is cut into pieces by shape alone, and each piece's sums have a fixed order. So no result depends on the number
//! of cores or on the width of their vectors.

use super::HostMemory;
use crate::program::Mat;
use crate::values::{decode_into, encode_into};
use rayon::prelude::*;
use std::marker::PhantomData;

/// The fewest elements that are worth handing to another core.
pub(super) const TASK_ELEMENTS: u64 = 1 << 15;

/// The most elements in one piece of [`HostMemory::map_elements`], so that its operands stay in L1.
const PIECE_ELEMENTS: u64 = 1024;

/// Sums that [`sum_of`] keeps apart, so that they fill a few vectors.
const LANES: usize = 16;

/// Runs `work` with the widest vectors and the fused multiply-add of this CPU. Only code that is inlined into it gains,
/// so mark closures and the functions that they call `#[inline(always)]`.
#[inline(always)]
pub(super) fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    struct Work<F>(F);
    impl<T, F: FnOnce() -> T> pulp::WithSimd for Work<F> {
        type Output = T;

        #[inline(always)]
        fn with_simd<S: pulp::Simd>(self, _: S) -> T {
            self.0()
        }
    }
    pulp::Arch::new().dispatch(Work(work))
}

/// The sum in f64 of `term` at each index of equally long lists, in an order that vectorises.
#[inline(always)]
pub(super) fn sum_of<const N: usize>(lists: [&[f32]; N], term: impl Fn([f32; N]) -> f64) -> f64 {
    let length = lists[0].len();
    let chunks = lists.map(|list| &list.as_chunks::<LANES>().0[..length / LANES]);
    let mut sums = [0.0; LANES];
    for chunk in 0..length / LANES {
        for (lane, sum) in sums.iter_mut().enumerate() {
            *sum += term(std::array::from_fn(|list| chunks[list][chunk][lane]));
        }
    }
    let mut sum = sums.iter().sum();
    for index in length / LANES * LANES..length {
        sum += term(std::array::from_fn(|list| lists[list][index]));
    }
    sum
}

/// An arena that several cores read and write at once, as a GPU's threads do.
#[derive(Clone, Copy)]
pub(super) struct SharedMemory<'a> {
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

    /// The first element of a matrix that is not empty, all of which lies in the arena.
    pub fn pointer(&self, mat: &Mat) -> *mut u8 {
        assert!(mat.address + mat.extent() <= self.bytes, "views were checked against their buffers");
        self.start.wrapping_add(mat.address as usize)
    }

    /// Appends a matrix's elements to `values`, row after row.
    ///
    /// # Safety
    /// No other core may be writing them.
    #[inline(always)]
    pub unsafe fn read(&self, mat: &Mat, values: &mut Vec<f32>) {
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
    pub unsafe fn write(&self, row: &Mat, values: &[f32]) {
        if !row.is_empty() {
            // SAFETY: the row lies in the arena, and the caller promises the rest.
            let bytes = unsafe { std::slice::from_raw_parts_mut(self.pointer(row), row.extent() as usize) };
            encode_into(bytes, row.dtype, values);
        }
    }
}

/// Calls `task` with ranges that together cover `0..count`: on all cores, unless there is little to do.
pub(super) fn in_parallel(count: u64, elements_each: u64, task: impl Fn(std::ops::Range<u64>) + Sync) {
    let per_task = TASK_ELEMENTS.div_ceil(elements_each.max(1));
    if count <= per_task {
        return task(0..count);
    }
    (0..count.div_ceil(per_task))
        .into_par_iter()
        .for_each(|index| task(index * per_task..count.min((index + 1) * per_task)));
}

impl HostMemory {
    /// Calls `work(row, inputs, outputs)` for each row of matrices that have equally many, and stores the outputs. An
    /// output may be one of the inputs, and otherwise overlaps none. An absent matrix has empty rows.
    pub(super) fn map_rows<const I: usize, const O: usize>(
        &mut self,
        inputs: [Mat; I],
        outputs: [Mat; O],
        work: impl Fn(usize, [&[f32]; I], [&mut [f32]; O]) + Sync,
    ) {
        let width = inputs.iter().chain(&outputs).map(|mat| mat.cols).max().unwrap_or(0);
        let piece = |mat: &Mat, row| mat.slice_rows(row, 1);
        self.map_pieces((outputs[0].rows, width), piece, inputs, outputs, work);
    }

    /// [`Self::map_rows`] for matrices of one shape and a function of single elements. Long rows are cut into pieces,
    /// and `work` is told each piece's first column.
    pub(super) fn map_elements<const I: usize, const O: usize>(
        &mut self,
        inputs: [Mat; I],
        outputs: [Mat; O],
        work: impl Fn(usize, [&[f32]; I], [&mut [f32]; O]) + Sync,
    ) {
        let Mat { rows, cols, .. } = outputs[0];
        let across = cols.div_ceil(PIECE_ELEMENTS);
        let first_col = |index: u64| index % across * PIECE_ELEMENTS;
        let piece = |mat: &Mat, index| {
            let first = first_col(index);
            mat.slice_rows(index / across, 1)
                .slice_cols(first, mat.cols.saturating_sub(first).min(PIECE_ELEMENTS))
        };
        self.map_pieces(
            (rows * across, cols.min(PIECE_ELEMENTS)),
            piece,
            inputs,
            outputs,
            #[inline(always)]
            |index, inputs, outputs| work(first_col(index as u64) as usize, inputs, outputs),
        );
    }

    /// Maps `count` pieces of about `width` elements. `piece` gives a matrix's, which is one row or a part of one.
    fn map_pieces<const I: usize, const O: usize>(
        &mut self,
        (count, width): (u64, u64),
        piece: impl Fn(&Mat, u64) -> Mat + Sync,
        inputs: [Mat; I],
        outputs: [Mat; O],
        work: impl Fn(usize, [&[f32]; I], [&mut [f32]; O]) + Sync,
    ) {
        let memory = SharedMemory::new(self);
        in_parallel(count, width, |indices| {
            let mut read = [const { Vec::new() }; I];
            let mut written = [const { Vec::new() }; O];
            vectorised(
                #[inline(always)]
                || {
                    for index in indices {
                        for (mat, values) in inputs.iter().zip(&mut read) {
                            values.clear();
                            // SAFETY: an output's piece overlaps only the inputs' pieces of the same index.
                            unsafe { memory.read(&piece(mat, index), values) };
                        }
                        for (mat, values) in outputs.iter().zip(&mut written) {
                            values.resize(piece(mat, index).cols as usize, 0.0);
                        }
                        work(
                            index as usize,
                            read.each_ref().map(|v| &v[..]),
                            written.each_mut().map(|v| &mut v[..]),
                        );
                        for (mat, values) in outputs.iter().zip(&written) {
                            // SAFETY: an output's piece overlaps no piece of another index.
                            unsafe { memory.write(&piece(mat, index), values) };
                        }
                    }
                },
            );
        });
    }
}
