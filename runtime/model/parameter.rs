//! Weights: what they are in the whole model, and what one rank holds of them.

use crate::program::kernels::Sum;
use crate::program::{Builder, Group, Over, View};
use gpu_kernels::random::normal;
use rand_mt::Mt;
use rayon::prelude::*;
use std::ops::Range;

const STANDARD_DEVIATION: f32 = 0.02;

/// A matrix of the whole model, `[out, in]` as PyTorch holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Weight {
    pub name: String,
    pub rows: u64,
    pub cols: u64,
    /// Whether it is a bias or a norm's gain: one row here, and one dimension in PyTorch.
    pub vector: bool,
    pub fill: Fill,
}

/// A weight's initial values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// As `torch.randn` draws them on the CPU from this seed, for 16 elements or more.
    Torch(u32),
    /// Tensor number `draw` of a counting generator, so that a shard is drawn without the rest.
    Normal {
        seed: u64,
        draw: u64,
    },
    Ones,
    Zeros,
}

impl Weight {
    /// Its shape in PyTorch.
    pub fn shape(&self) -> Vec<usize> {
        [self.rows as usize, self.cols as usize][self.vector.into()..].to_vec()
    }

    /// Its initial values.
    pub fn initial(&self) -> Vec<f32> {
        self.initial_block([0, 0], [self.rows, self.cols])
    }

    /// Those of `rows` x `cols` from a row and a column on.
    pub fn initial_block(&self, [first_row, first_col]: [u64; 2], [rows, cols]: [u64; 2]) -> Vec<f32> {
        let start = |row: usize| (first_row + row as u64) * self.cols + first_col;
        let mut values = vec![f32::from(self.fill == Fill::Ones); (rows * cols) as usize];
        let width = cols.max(1) as usize;
        match self.fill {
            Fill::Ones | Fill::Zeros => {}
            Fill::Torch(seed) => {
                let whole = as_torch(seed, (self.rows * self.cols) as usize);
                for (row, values) in values.chunks_mut(width).enumerate() {
                    values.copy_from_slice(&whole[start(row) as usize..][..width]);
                }
            }
            Fill::Normal { seed, draw } => {
                values.par_chunks_mut(width).enumerate().for_each(|(row, values)| {
                    for (index, value) in (start(row)..).zip(values) {
                        *value = normal(seed, draw, index) * STANDARD_DEVIATION;
                    }
                })
            }
        }
        values
    }
}

fn as_torch(seed: u32, count: usize) -> Vec<f32> {
    let mut generator = Mt::new(seed);
    let mut uniform = || (generator.next_u32() & 0xff_ffff) as f32 / (1 << 24) as f32;
    let mut values: Vec<f32> = (0..count.max(16)).map(|_| uniform()).collect();
    let (blocks, rest) = values.as_chunks_mut();
    blocks.iter_mut().for_each(box_muller);
    if !rest.is_empty()
        && let Some(last) = values.last_chunk_mut()
    {
        *last = std::array::from_fn(|_| uniform());
        box_muller(last);
    }
    values.truncate(count);
    values
}

fn box_muller(block: &mut [f32; 16]) {
    for j in 0..8 {
        let radius = (-2.0 * (1.0 - block[j]).ln()).sqrt();
        let (sin, cos) = (std::f32::consts::TAU * block[j + 8]).sin_cos();
        block[j] = radius * cos * STANDARD_DEVIATION;
        block[j + 8] = radius * sin * STANDARD_DEVIATION;
    }
}

/// One of `parts` nearly equal runs of a range. The longer ones come first.
pub(crate) fn share(whole: Range<u64>, parts: usize, part: usize) -> Range<u64> {
    let length = whole.end - whole.start;
    let parts = parts as u64;
    let start = |part: u64| whole.start + length / parts * part + part.min(length % parts);
    start(part as u64)..start(part as u64 + 1)
}

/// How a weight is cut among the tensor-parallel ranks.
#[derive(Clone, Copy)]
pub(crate) enum Sharding {
    Whole,
    Rows,
    Columns,
}

impl Sharding {
    /// The first row and column of a member's shard, and its shape. Cuts fall on multiples of `grain`.
    pub fn cut(self, weight: &Weight, group: Group, grain: u64) -> ([u64; 2], [u64; 2]) {
        let cut = |length: u64| {
            let grains = share(0..length / grain, group.size, group.me);
            (grains.start * grain, (grains.end - grains.start) * grain)
        };
        let ((first_row, rows), (first_col, cols)) = match self {
            Self::Whole => ((0, weight.rows), (0, weight.cols)),
            Self::Rows => (cut(weight.rows), (0, weight.cols)),
            Self::Columns => ((0, weight.rows), cut(weight.cols)),
        };
        ([first_row, first_col], [rows, cols])
    }
}

/// What a layer needs of a parameter, or of several that are stacked.
#[derive(Clone, Copy, Default)]
pub(crate) struct Operand {
    pub value: View,
    pub gradient: View,
}

impl Operand {
    /// Emits the gradient of a bias, given that of the rows that it was added to.
    pub fn bias_gradient(&self, builder: &mut Builder, dy: View, accumulate: bool) {
        builder.kernel(Sum { input: dy, over: Over::EachColumn, out: self.gradient, accumulate });
    }
}

/// One rank's shard of a weight.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub weight: Weight,
    /// The shard's first row and column in the whole.
    pub origin: [u64; 2],
    /// The f32 values that are updated. bf16 alone would lose small updates.
    pub master: View,
    /// What the layers multiply by: the master, or its bf16 copy.
    pub value: View,
    /// In f32. A step leaves it summed over the replicas, and not clipped.
    pub gradient: View,
    /// AdamW's first and second moments, in f32. The host writes them before the first step, as it does the values.
    pub moments: Option<[View; 2]>,
    /// Whether this rank is the first of those that hold this shard.
    pub owner: bool,
}

impl Parameter {
    pub(crate) fn operand(&self) -> Operand {
        Operand { value: self.value, gradient: self.gradient }
    }

    /// Where each of the shard's rows lies among the whole weight's elements.
    pub fn rows_in_whole(&self) -> impl Iterator<Item = Range<usize>> {
        let [first_row, first_col] = self.origin;
        let shard = self.master.mat;
        let width = self.weight.cols;
        (first_row..first_row + shard.rows).map(move |row| {
            let start = (row * width + first_col) as usize;
            start..start + shard.cols as usize
        })
    }
}
