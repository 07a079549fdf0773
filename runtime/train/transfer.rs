//! Between whole tensors on the host and the ranks' shards of them, a few rows at a time.

use crate::Result;
use crate::backend::{Executor, Rank};
use crate::error::error;
use crate::model::{Parameter, Weight};
use crate::program::{Mesh, View};
use crate::values::encode;

/// The most that is moved at once, unless one row is more.
const PIECE_BYTES: u64 = 16 << 20;
/// The most that sharing a piece takes, where every rank's message is padded to the longest.
const SHARED_BYTES: u64 = 256 << 20;

/// One of the f32 tensors that have a weight's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Master,
    Gradient,
    /// AdamW's first or second.
    Moment(usize),
}

impl Part {
    fn of(self, parameter: &Parameter) -> Option<View> {
        match self {
            Self::Master => Some(parameter.master),
            Self::Gradient => Some(parameter.gradient),
            Self::Moment(which) => parameter.moments.map(|moments| moments[which]),
        }
    }
}

/// Writes a rank's weights, their rounded copies and their moments. `block` gives a weight's rows x columns from an
/// origin on.
pub fn upload(
    executor: &mut dyn Executor,
    parameters: &[Parameter],
    block: impl Fn(&Weight, Part, [u64; 2], [u64; 2]) -> Result<Vec<f32>>,
) -> Result<()> {
    for parameter in parameters {
        let Parameter { weight, origin: [top, left], master, value, .. } = parameter;
        for part in [Part::Master, Part::Moment(0), Part::Moment(1)] {
            let Some(view) = part.of(parameter) else { continue };
            for (first, rows) in pieces(view.mat.rows, view.mat.cols, PIECE_BYTES) {
                let values = block(weight, part, [top + first, *left], [rows, view.mat.cols])?;
                executor.write(view.rows(first, rows), bytemuck::cast_slice(&values))?;
                if part == Part::Master && value != master {
                    executor.write(value.rows(first, rows), &encode(value.mat.dtype, &values))?;
                }
            }
        }
    }
    Ok(())
}

/// Puts a tensor together from its owners' shards, and gives rank 0's `take` its rows in order. Every rank calls it,
/// with its `parameter` of that weight if it has one.
pub fn gather(
    rank: &dyn Rank,
    executor: &mut dyn Executor,
    mesh: Mesh,
    (weight, part): (&Weight, Part),
    parameter: Option<&Parameter>,
    mut take: impl FnMut(&[f32]) -> Result<()>,
) -> Result<()> {
    let shard =
        parameter.filter(|parameter| parameter.owner).and_then(|own| Some((own.origin, part.of(own)?)));
    for (first, rows) in pieces(weight.rows, weight.cols, PIECE_BYTES.min(SHARED_BYTES / mesh.world() as u64))
    {
        // A message is the values, then their first row in the piece, their first column and their width.
        let mut message = Vec::new();
        if let Some(([top, left], view)) = shard {
            let from = first.max(top);
            let to = (first + rows).min(top + view.mat.rows);
            if from < to && view.mat.cols > 0 {
                message = executor.read(view.rows(from - top, to - from))?;
                message.extend(bytemuck::bytes_of(&[from - first, left, view.mat.cols]));
            }
        }
        let messages = if mesh.world() == 1 { vec![message] } else { rank.all_gather_bytes(message)? };
        if rank.rank() == 0 {
            let uncovered =
                || error!(Failed, "the ranks' shards do not make up {} exactly once", weight.name);
            take(&assemble(&messages, rows as usize, weight.cols as usize).ok_or_else(uncovered)?)?;
        }
    }
    Ok(())
}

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
