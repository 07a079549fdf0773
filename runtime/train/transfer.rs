//! Moves tensors between their whole form on the host and the ranks' shards of them, a few rows at a time.

use crate::Result;
use crate::backend::{Executor, Rank};
use crate::error::error;
use crate::files::Region;
use crate::model::{Parameter, Weight};
use crate::program::{DType, Program, View};
use crate::values::encode_into;
use rayon::prelude::*;
use std::collections::BTreeMap;

/// The most that is moved at once, unless one row is more.
const PIECE_BYTES: u64 = 16 << 20;
/// The most that the all-gather of a piece takes, where every rank's message is padded to the longest.
const GATHERED_BYTES: u64 = 256 << 20;

/// One of the f32 tensors that have a weight's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorKind {
    Master,
    Gradient,
    /// AdamW's running mean of the gradient.
    FirstMoment,
    /// AdamW's running mean of the gradient's square.
    SecondMoment,
}

impl TensorKind {
    fn view(self, parameter: &Parameter) -> Option<View> {
        match self {
            Self::Master => Some(parameter.master),
            Self::Gradient => Some(parameter.gradient),
            Self::FirstMoment => parameter.moments.map(|[first, _]| first),
            Self::SecondMoment => parameter.moments.map(|[_, second]| second),
        }
    }
}

/// Whole weights, from which [`upload`] takes a rank's shards.
pub trait WeightSource {
    /// The values in a region of a weight, row by row.
    fn master(&self, weight: &Weight, region: Region) -> Result<Vec<f32>>;

    /// The values in a region of one of its AdamW moments. They are zeros unless the source has optimiser state.
    fn moment(&self, _weight: &Weight, _kind: TensorKind, region: Region) -> Result<Vec<f32>> {
        Ok(vec![0.0; region.elements()])
    }
}

/// Writes a rank's master weights, their rounded copies and their moments.
pub fn upload(
    executor: &mut dyn Executor,
    parameters: &[Parameter],
    source: &dyn WeightSource,
) -> Result<()> {
    for parameter in parameters {
        let Parameter { weight, region, master, value, .. } = parameter;
        for (first, rows) in pieces(region.rows, region.cols, PIECE_BYTES) {
            let piece = region.slice_rows(first, rows);
            let values = source.master(weight, piece)?;
            if master.mat.dtype == DType::F32 {
                executor.write(master.rows(first, rows), bytemuck::cast_slice(&values))?;
            }
            if value.mat.dtype != DType::F32 {
                executor.write(value.rows(first, rows), &encode_in_parallel(value.mat.dtype, &values))?;
            }
            for kind in [TensorKind::FirstMoment, TensorKind::SecondMoment] {
                if let Some(view) = kind.view(parameter) {
                    executor.write(
                        view.rows(first, rows),
                        bytemuck::cast_slice(&source.moment(weight, kind, piece)?),
                    )?;
                }
            }
        }
    }
    Ok(())
}

fn encode_in_parallel(dtype: DType, values: &[f32]) -> Vec<u8> {
    const ELEMENTS_PER_TASK: usize = 1 << 18;
    let size = dtype.bytes() as usize;
    let mut bytes = vec![0; values.len() * size];
    let tasks = bytes.par_chunks_mut(ELEMENTS_PER_TASK * size).zip(values.par_chunks(ELEMENTS_PER_TASK));
    tasks.for_each(|(bytes, values)| encode_into(bytes, dtype, values));
    bytes
}

/// Whether no value is NaN or infinite.
pub(super) fn all_finite(values: &[f32]) -> bool {
    // A fold has no early exit, so the compiler vectorises it.
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// Puts whole tensors together on rank 0, from their owners' shards. Every rank makes the same calls.
pub struct Gatherer<'a> {
    rank: &'a dyn Rank,
    world: usize,
    /// The shards that this rank owns, by their weights' names.
    owned: BTreeMap<&'a str, &'a Parameter>,
}

impl<'a> Gatherer<'a> {
    pub fn new(rank: &'a dyn Rank, program: &Program, parameters: &'a [Parameter]) -> Self {
        let owned = parameters.iter().filter(|parameter| parameter.owner);
        let owned = owned.map(|parameter| (parameter.weight.name.as_str(), parameter)).collect();
        Self { rank, world: program.mesh.world(), owned }
    }

    /// Gives rank 0's `take` the rows of one tensor in order, a piece at a time.
    pub fn stream(
        &self,
        executor: &mut dyn Executor,
        weight: &Weight,
        kind: TensorKind,
        mut take: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let shard = self.owned.get(weight.name.as_str()).and_then(|own| Some((own.region, kind.view(own)?)));
        let piece_bytes = PIECE_BYTES.min(GATHERED_BYTES / self.world as u64);
        for (first, rows) in pieces(weight.rows(), weight.cols(), piece_bytes) {
            // A message is the values, then their first row in the piece, their first column and their width.
            let mut message = Vec::new();
            if let Some((region, view)) = shard {
                let from = first.max(region.first_row);
                let to = (first + rows).min(region.first_row + region.rows);
                if from < to && region.cols > 0 {
                    message = executor.read(view.rows(from - region.first_row, to - from))?;
                    message.extend(bytemuck::bytes_of(&[from - first, region.first_col, region.cols]));
                }
            }
            let messages =
                if self.world == 1 { vec![message] } else { self.rank.all_gather_bytes(message)? };
            if self.rank.rank() == 0 {
                let uncovered =
                    || error!(Failed, "the ranks' shards do not make up {} exactly once", weight.name);
                take(&assemble(&messages, rows as usize, weight.cols() as usize).ok_or_else(uncovered)?)?;
            }
        }
        Ok(())
    }

    /// One whole tensor on rank 0, and nothing on the other ranks.
    pub fn whole(&self, executor: &mut dyn Executor, weight: &Weight, kind: TensorKind) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        self.stream(executor, weight, kind, |rows| {
            values.extend(rows);
            Ok(())
        })?;
        Ok(values)
    }
}

/// The piece that the ranks' messages make up, if they fill it exactly.
fn assemble(messages: &[Vec<u8>], rows: usize, cols: usize) -> Option<Vec<f32>> {
    let mut values = vec![f32::NAN; rows * cols];
    let mut filled = 0;
    for (bytes, place) in messages.iter().filter_map(|message| message.split_last_chunk::<24>()) {
        let [top, left, width] =
            bytemuck::pod_read_unaligned::<[u64; 3]>(place).map(|length| length as usize);
        for (row, bytes) in (top..).zip(bytes.chunks_exact(4 * width)) {
            bytemuck::cast_slice_mut(values.get_mut(row * cols + left..)?.get_mut(..width)?)
                .copy_from_slice(bytes);
            filled += width;
        }
    }
    (filled == values.len()).then_some(values)
}

/// The first row and the row count of each piece of an f32 matrix.
fn pieces(rows: u64, cols: u64, bytes: u64) -> impl Iterator<Item = (u64, u64)> {
    let each = (bytes / (4 * cols.max(1))).max(1);
    (0..if cols == 0 { 0 } else { rows })
        .step_by(each as usize)
        .map(move |first| (first, each.min(rows - first)))
}
