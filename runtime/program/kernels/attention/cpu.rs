//! Attention on the CPU: each head of each document on a thread, a block of queries at a time.

use super::{Attention, AttentionBackward, HostMemory};
use crate::program::kernels::host_math::{exp2, max_of, round_all, sum_of, vectorised};
use crate::program::kernels::sum_in_order;
use crate::program::{DType, Mat};
use gpu_kernels::attention::tiles::{AttentionTilesArgs, TILE_TOKENS};
use gpu_kernels::operands::ElementAccess;
use rayon::prelude::*;
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// The number of queries whose scores are held at once.
const BLOCK: usize = 64;

pub fn list_tiles(args: &AttentionTilesArgs, memory: &mut HostMemory) {
    let rows = memory.indices(&args.documents);
    let read = |row: u32| rows[row as usize] as u32;
    let documents = (0..args.documents.rows as u32).map(|row| args.document_ending_at(row, read));
    let tiles_of = |(start, length): (u32, u32)| {
        (1..=length.div_ceil(TILE_TOKENS)).map(move |work| [start, length, work, 0])
    };
    let mut tiles: Vec<[u32; 4]> = documents.flat_map(tiles_of).take(args.tokens() as usize).collect();
    tiles.sort_by_key(|&[_, _, work, _]| std::cmp::Reverse(work));
    let (first, end) = args.used_tokens(read);
    let header = [tiles.len() as u32, first, end, 0];
    for (row, words) in (0..).zip([header].into_iter().chain(tiles)) {
        (0..).zip(words).for_each(|(col, word)| memory.set_word(&args.tiles, row, col, word));
    }
}

/// One head of one document.
#[derive(Clone)]
struct DocumentHead {
    tokens: Range<u64>,
    head: u64,
}

impl DocumentHead {
    /// Every head of every document in a list of tiles.
    fn all(memory: &HostMemory, tiles: &Mat, heads: u64) -> Vec<Self> {
        let word = |row, col| u64::from(memory.word(tiles, row, col));
        let documents = (1..=word(0, 0))
            .filter(|&row| word(row, 2) == 1)
            .map(|row| word(row, 0)..word(row, 0) + word(row, 1));
        documents
            .flat_map(|tokens| (0..heads).map(move |head| Self { tokens: tokens.clone(), head }))
            .collect()
    }

    fn length(&self) -> usize {
        (self.tokens.end - self.tokens.start) as usize
    }

    fn with_head(&self, head: u64) -> Self {
        Self { head, ..self.clone() }
    }

    /// Its rows and columns of a `[tokens, heads * width]` matrix.
    fn of(&self, mat: &Mat, width: u64) -> Mat {
        mat.slice_rows(self.tokens.start, self.length() as u64).slice_cols(self.head * width, width)
    }

    fn log_sums(&self, kernel: &Attention) -> Mat {
        kernel
            .log_sums
            .flattened()
            .slice_cols(self.head * kernel.q.rows + self.tokens.start, self.length() as u64)
    }

    /// Its blocks of queries. A block sees the keys before its end.
    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let length = self.length();
        (0..length).step_by(BLOCK).map(move |first| first..length.min(first + BLOCK))
    }
}

/// A matrix of f32, with its row stride and its column stride.
#[derive(Clone, Copy)]
struct Strided<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Strided<'a> {
    /// Some rows of a dense matrix.
    fn rows(values: &'a [f32], cols: usize, rows: Range<usize>) -> Self {
        Self {
            values: &values[rows.start * cols..rows.end * cols],
            shape: [rows.len(), cols],
            strides: [cols, 1],
        }
    }

    fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// Adds the matrix product `self * b` to the start of the dense `out`.
    fn multiply_into(self, b: Self, out: &mut [f32]) {
        let [m, k] = self.shape;
        let n = b.shape[1];
        assert!(b.shape[0] == k && out.len() >= m * n, "the shapes follow from one document");
        let [a_down, a_across] = self.strides.map(|stride| stride as isize);
        let [b_down, b_across] = b.strides.map(|stride| stride as isize);
        // SAFETY: each operand's slice is its whole matrix, and `out` has room, as asserted.
        #[rustfmt::skip]
        unsafe {
            matrixmultiply::sgemm(
                m, k, n, 1.0, self.values.as_ptr(), a_down, a_across, b.values.as_ptr(), b_down, b_across,
                1.0, out.as_mut_ptr(), n as isize, 1,
            )
        };
    }

    fn times(self, b: Self) -> Vec<f32> {
        let mut out = vec![0.0; self.shape[0] * b.shape[1]];
        self.multiply_into(b, &mut out);
        out
    }
}

fn fill_with_zeros(memory: &mut HostMemory, mat: &Mat) {
    (0..mat.rows).for_each(|row| memory.row_mut(mat, row).fill(0));
}

/// Turns a query's scores into weights in place, and returns their sum and their log-sum.
fn softmax(scores: &mut [f32], scale_log2: f32, dtype: DType) -> (f32, f32) {
    vectorised(
        #[inline(always)]
        || {
            let max = max_of(f32::NEG_INFINITY, scores) * scale_log2;
            for score in &mut *scores {
                *score = exp2(*score * scale_log2 - max);
            }
            let sum = sum_of([scores], |[weight]| weight.into());
            round_all(dtype, scores);
            (sum as f32, max + sum.log2() as f32)
        },
    )
}

/// In place, turns a query's scores `p` into probabilities, and the probabilities' gradients `ds` into the scores'
/// gradients.
fn softmax_backward(kernel: &AttentionBackward, p: &mut [f32], ds: &mut [f32], log_sum: f32, delta: f32) {
    let scale_log2 = kernel.scale * LOG2_E;
    vectorised(
        #[inline(always)]
        || {
            for (p, ds) in p.iter_mut().zip(&mut *ds) {
                *p = exp2(*p * scale_log2 - log_sum);
                *ds = *p * (*ds - delta);
            }
        },
    );
    round_all(kernel.q.dtype, p);
    round_all(kernel.q.dtype, ds);
}

pub fn forward(kernel: &Attention, memory: &mut HostMemory) {
    let width = kernel.width as usize;
    let group = kernel.heads() / kernel.kv_heads();
    let attend = |head: DocumentHead| {
        let q = memory.read(&head.of(&kernel.q, kernel.width));
        let [k, v] = [kernel.k, kernel.v]
            .map(|mat| memory.read(&head.with_head(head.head / group).of(&mat, kernel.width)));
        let mut out = Vec::with_capacity(q.len());
        let mut log_sums = Vec::with_capacity(head.length());
        for queries in head.blocks() {
            let keys = queries.end;
            let mut weights = Strided::rows(&q, width, queries.clone())
                .times(Strided::rows(&k, width, 0..keys).transposed());
            let mut sums = Vec::new();
            for (query, row) in queries.clone().zip(weights.chunks_mut(keys)) {
                let (seen, hidden) = row.split_at_mut(query + 1);
                let (sum, log_sum) = softmax(seen, kernel.scale * LOG2_E, kernel.q.dtype);
                hidden.fill(0.0);
                sums.push(sum);
                log_sums.push(log_sum);
            }
            let block =
                Strided::rows(&weights, keys, 0..queries.len()).times(Strided::rows(&v, width, 0..keys));
            out.extend(
                block.chunks(width).zip(sums).flat_map(|(row, sum)| row.iter().map(move |value| value / sum)),
            );
        }
        (head, out, log_sums)
    };
    let results: Vec<_> =
        DocumentHead::all(memory, &kernel.tiles, kernel.heads()).into_par_iter().map(attend).collect();
    [kernel.out, kernel.log_sums].iter().for_each(|mat| fill_with_zeros(memory, mat));
    for (head, out, log_sums) in results {
        memory.write(&head.of(&kernel.out, kernel.width), &out);
        memory.write(&head.log_sums(kernel), &log_sums);
    }
}

/// A query head's dQ, and its terms of dK and dV.
fn head_gradients(kernel: &AttentionBackward, memory: &HostMemory, head: &DocumentHead) -> [Vec<f32>; 3] {
    let forward = kernel.forward();
    let width = kernel.width as usize;
    let kv_head = head.with_head(head.head / (forward.heads() / forward.kv_heads()));
    let [q, out, d_out] =
        [kernel.q, kernel.out, kernel.d_out].map(|mat| memory.read(&head.of(&mat, kernel.width)));
    let [k, v] = [kernel.k, kernel.v].map(|mat| memory.read(&kv_head.of(&mat, kernel.width)));
    let log_sums = memory.read(&head.log_sums(&forward));
    let [mut dq, mut dk, mut dv] = [(); 3].map(|()| vec![0.0; q.len()]);
    for queries in head.blocks() {
        let keys = queries.end;
        let [q_block, d_out_block] = [&q, &d_out].map(|values| Strided::rows(values, width, queries.clone()));
        let [k, v] = [&k, &v].map(|values| Strided::rows(values, width, 0..keys));
        let mut p = q_block.times(k.transposed());
        let mut ds = d_out_block.times(v.transposed());
        for ((query, p), ds) in queries.clone().zip(p.chunks_mut(keys)).zip(ds.chunks_mut(keys)) {
            let rows = [&out, &d_out].map(|values| &values[query * width..][..width]);
            let delta = sum_of(rows, |[out, d_out]| f64::from(out) * f64::from(d_out)) as f32;
            softmax_backward(kernel, &mut p[..=query], &mut ds[..=query], log_sums[query], delta);
            p[query + 1..].fill(0.0);
            ds[query + 1..].fill(0.0);
        }
        let [p, ds] = [&p, &ds].map(|values| Strided::rows(values, keys, 0..queries.len()));
        ds.multiply_into(k, &mut dq[queries.start * width..]);
        ds.transposed().multiply_into(q_block, &mut dk);
        p.transposed().multiply_into(d_out_block, &mut dv);
    }
    dq.iter_mut().chain(&mut dk).for_each(|value| *value *= kernel.scale);
    [dq, dk, dv]
}

pub fn backward(kernel: &AttentionBackward, memory: &mut HostMemory) {
    let forward = kernel.forward();
    let group = (forward.heads() / forward.kv_heads()) as usize;
    let heads = DocumentHead::all(memory, &kernel.tiles, forward.heads());
    let gradients: Vec<_> = heads.par_iter().map(|head| head_gradients(kernel, memory, head)).collect();
    [kernel.dq, kernel.dk, kernel.dv].iter().for_each(|mat| fill_with_zeros(memory, mat));
    for (head, [dq, ..]) in heads.iter().zip(&gradients) {
        memory.write(&head.of(&kernel.dq, kernel.width), dq);
    }
    for (heads, gradients) in heads.chunks(group).zip(gradients.chunks(group)) {
        let kv_head = heads[0].with_head(heads[0].head / group as u64);
        for (which, mat) in [(1, kernel.dk), (2, kernel.dv)] {
            let sum = sum_in_order(gradients.iter().map(|terms| &terms[which]));
            memory.write(&kv_head.of(&mat, kernel.width), &sum);
        }
    }
}
