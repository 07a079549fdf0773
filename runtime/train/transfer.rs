//! Moves tensors between their whole form on the host and the ranks' shards of them, a few rows at a time.

use crate::Result;
use crate::backend::{Executor, Rank};
use crate::error::error;
use crate::files::Region;
use crate::model::params::Holders;
use crate::model::{Parameter, Weight, split_range};
use crate::program::{DType, View};
use crate::values::encode_into;
use rayon::prelude::*;
use std::collections::HashMap;

/// The most that is moved at once, unless one row is more.
const PIECE_BYTES: u64 = 16 << 20;
/// The most that one thread makes or converts at once, unless one row is more.
const TASK_BYTES: u64 = 256 << 10;
/// The most that all ranks together send in one round of a gather, unless a row from each is more.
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

/// Whole weights, from which [`upload`] takes a rank's shards on all cores.
pub trait WeightSource: Sync {
    /// The values in a region of a weight, row by row.
    fn master(&self, weight: &Weight, region: Region) -> Result<Vec<f32>>;
}

/// Writes a rank's master weights and their rounded copies, and sets their moments to 0.
pub fn upload(
    executor: &mut dyn Executor,
    parameters: &[Parameter],
    source: &dyn WeightSource,
) -> Result<()> {
    let mut uploader = Uploader::default();
    for Parameter { weight, region, master, value, moments, .. } in parameters {
        let views = if master == value { &[*master][..] } else { &[*master, *value] };
        uploader.write(executor, *region, views, &|region| source.master(weight, region))?;
        moments.iter().flatten().try_for_each(|&moment| executor.fill_with_zeros(moment))?;
    }
    Ok(())
}

/// The host's buffers for [`Self::write`]. New ones for each piece would cost more in page faults than the copies do.
#[derive(Default)]
pub(super) struct Uploader {
    buffers: [Vec<u8>; 2],
}

impl Uploader {
    /// Fills one or two views, each in its own type, with the values that `read` gives for a region.
    pub fn write(
        &mut self,
        executor: &mut dyn Executor,
        region: Region,
        views: &[View],
        read: &(dyn Fn(Region) -> Result<Vec<f32>> + Sync),
    ) -> Result<()> {
        for (first, rows) in row_runs(region, PIECE_BYTES) {
            let piece = region.slice_rows(first, rows);
            let mut tasks: Vec<_> = row_runs(piece, TASK_BYTES)
                .map(|(first, rows)| (piece.slice_rows(first, rows), Vec::<(DType, &mut [u8])>::new()))
                .collect();
            for (view, buffer) in views.iter().zip(&mut self.buffers) {
                let dtype = view.mat.dtype;
                buffer.resize(buffer.len().max(piece.elements() * dtype.bytes() as usize), 0);
                let chunks = buffer.chunks_mut(tasks[0].0.elements() * dtype.bytes() as usize);
                tasks.iter_mut().zip(chunks).for_each(|((_, outputs), chunk)| outputs.push((dtype, chunk)));
            }
            tasks.into_par_iter().try_for_each(|(region, outputs)| {
                let values = read(region)?;
                outputs.into_iter().for_each(|(dtype, bytes)| encode_into(bytes, dtype, &values));
                Result::<()>::Ok(())
            })?;
            for (view, buffer) in views.iter().zip(&self.buffers) {
                let view = view.rows(first, rows);
                executor.write(view, &buffer[..view.mat.extent() as usize])?;
            }
        }
        Ok(())
    }
}

/// Whether no value is NaN or infinite.
pub(super) fn all_finite(values: &[f32]) -> bool {
    // A fold has no early exit, so the compiler vectorises it.
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// A rectangle of one of the whole model's f32 tensors, which one rank is to supply. All ranks' pieces cover each tensor
/// exactly once. Whatever saves or gathers tensors knows only pieces, and nothing of the layout.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    /// The tensor's number in the list that is being saved or gathered.
    pub tensor: usize,
    pub region: Region,
    /// Where the rank has the values.
    pub view: View,
}

impl Piece {
    /// Cuts it into pieces of at most so many bytes, or else one row.
    fn split(self, bytes: u64) -> impl Iterator<Item = Self> {
        row_runs(self.region, bytes).map(move |(first, rows)| self.slice_rows(first, rows))
    }

    fn slice_rows(self, first: u64, rows: u64) -> Self {
        Self { region: self.region.slice_rows(first, rows), view: self.view.rows(first, rows), ..self }
    }
}

/// Each weight's number in a list of them, by its name.
pub(super) fn weight_numbers<'a>(weights: impl IntoIterator<Item = &'a Weight>) -> HashMap<String, usize> {
    weights.into_iter().enumerate().map(|(number, weight)| (weight.name.clone(), number)).collect()
}

/// A rank's pieces of a list of tensors that has these kinds of each weight in turn. The ranks that hold the same shard
/// split its rows among them.
pub(super) fn own_pieces(
    parameters: &[Parameter],
    numbers: &HashMap<String, usize>,
    kinds: &[TensorKind],
) -> Vec<Piece> {
    let mut pieces = Vec::new();
    for parameter in parameters {
        let Holders { count, me } = parameter.holders;
        let rows = split_range(0..parameter.region.rows, count, me);
        for (tensor, kind) in (numbers[&parameter.weight.name] * kinds.len()..).zip(kinds) {
            let shard = kind.view(parameter).map(|view| Piece { tensor, region: parameter.region, view });
            let own = shard.map(|shard| shard.slice_rows(rows.start, rows.end - rows.start));
            pieces.extend(own.into_iter().flat_map(|own| own.split(PIECE_BYTES)));
        }
    }
    pieces.sort_by_key(|piece| piece.tensor);
    pieces
}

/// Splits a rank's pieces into rounds of about so many bytes. All ranks get equally many rounds, of which some may be
/// empty, so that they can synchronise after each.
pub(super) fn in_rounds(rank: &dyn Rank, pieces: &[Piece], bytes: u64) -> Result<Vec<Vec<Piece>>> {
    let mut rounds: Vec<Vec<Piece>> = Vec::new();
    let mut room = 0;
    for piece in pieces.iter().flat_map(|piece| piece.split(bytes)) {
        let size = piece.view.mat.extent();
        match rounds.last_mut().filter(|_| size <= room) {
            Some(round) => round.push(piece),
            None => {
                rounds.push(vec![piece]);
                room = bytes;
            }
        }
        room = room.saturating_sub(size);
    }
    let most = rank.all_gather_value(&rounds.len())?.into_iter().max();
    rounds.resize(most.unwrap_or(0), Vec::new());
    Ok(rounds)
}

/// Gathers every rank's pieces on rank 0, which calls `take(source rank, tensor number, region, values)` for each.
/// Every rank calls it.
pub(super) fn gather(
    rank: &dyn Rank,
    executor: &mut dyn Executor,
    pieces: &[Piece],
    mut take: impl FnMut(usize, usize, Region, &[f32]),
) -> Result<()> {
    /// In a message, each piece's values follow its tensor's number and its region.
    type Place = [u64; 5];
    for round in in_rounds(rank, pieces, PIECE_BYTES.min(GATHERED_BYTES / rank.size() as u64))? {
        let mut message = Vec::new();
        for Piece { tensor, region: Region { first_row, first_col, rows, cols }, view } in round {
            message.extend(bytemuck::bytes_of::<Place>(&[tensor as u64, first_row, first_col, rows, cols]));
            message.extend(executor.read(view)?);
        }
        for (source, message) in rank.gather_bytes(message)?.into_iter().enumerate() {
            let mut rest = &message[..];
            while let Some((place, after)) = rest.split_at_checked(size_of::<Place>()) {
                let [tensor, first_row, first_col, rows, cols]: Place = bytemuck::pod_read_unaligned(place);
                let region = Region { first_row, first_col, rows, cols };
                let values;
                (values, rest) = after.split_at(4 * region.elements());
                take(source, tensor as usize, region, &bytemuck::pod_collect_to_vec(values));
            }
        }
    }
    Ok(())
}

/// One kind of tensor for each of the weights, whole on rank 0. The other ranks get none, and need not know the
/// weights. Every rank calls it.
pub fn gather_whole(
    rank: &dyn Rank,
    executor: &mut dyn Executor,
    parameters: &[Parameter],
    weights: &[Weight],
    kind: TensorKind,
) -> Result<Vec<Vec<f32>>> {
    let wanted = if rank.rank() == 0 { weights } else { &[] };
    let mut tensors: Vec<_> = wanted.iter().map(|weight| vec![f32::NAN; weight.whole().elements()]).collect();
    let mut filled = vec![0; wanted.len()];
    // Each rank numbers its own weights, and tells rank 0 their names.
    let own = || parameters.iter().map(|parameter| &parameter.weight);
    let names = rank.gather_value(&Vec::from_iter(own().map(|weight| weight.name.clone())))?;
    let numbers = weight_numbers(wanted);
    let pieces = own_pieces(parameters, &weight_numbers(own()), &[kind]);
    gather(rank, executor, &pieces, |source, own_number, region, values| {
        let tensor = numbers[&names[source][own_number]];
        for (first, run) in region.runs(weights[tensor].cols(), values) {
            tensors[tensor][first as usize..][..run.len()].copy_from_slice(run);
        }
        filled[tensor] += values.len();
    })?;
    match wanted.iter().zip(filled).find(|(weight, filled)| weight.whole().elements() != *filled) {
        Some((weight, _)) => {
            Err(error!(Failed, "the ranks' shards do not make up {} exactly once", weight.name))
        }
        None => Ok(tensors),
    }
}

/// Cuts a region of f32 into runs of rows, and gives the first row in the region and the row count of each.
pub(super) fn row_runs(Region { rows, cols, .. }: Region, bytes: u64) -> impl Iterator<Item = (u64, u64)> {
    let each = (bytes / (4 * cols.max(1))).max(1);
    (0..if cols == 0 { 0 } else { rows })
        .step_by(each as usize)
        .map(move |first| (first, each.min(rows - first)))
}
