//! Running a case's step on the ranks, and bringing back what it computed.

use super::{Case, Choices, Matrix, Named};
use crate::Result;
use crate::backend::{Driver, Executor, Rank, Step};
use crate::error::error;
use crate::model::{Feed, Rows, Training};
use crate::program::RoutineId;
use crate::program::{DType, View};
use crate::train::{Part, gather, upload};
use crate::values::{decode, encode_into};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::ops::ControlFlow;

/// What a step computed, put together from all ranks. Only rank 0 gets the gradients.
#[derive(Clone, Debug)]
pub struct Observed {
    pub gradients: Named,
    pub output: Matrix,
    /// Each expert layer's.
    pub choices: Vec<Choices>,
    pub shares: Vec<f32>,
    pub metrics: Vec<f32>,
    /// What two ranks should both have had and did not, to the bit.
    pub disagreements: Vec<String>,
}

/// What a rank tells the others.
#[derive(Serialize, Deserialize)]
struct RankReport {
    /// Hashes, each under a name that is the same on the ranks that should agree.
    hashes: Vec<(String, u64)>,
    /// The layer of each block of choices, or none for the output; its first row; its values.
    rows: Vec<(Option<usize>, usize, Vec<f32>)>,
}

struct OneStep<'a> {
    case: &'a Case,
    feeds: &'a [Feed],
    metrics: Vec<f32>,
}

impl Driver for OneStep<'_> {
    fn feed(&mut self, _step: u64, bytes: &mut [u8]) -> Result<()> {
        for feed in self.feeds {
            let (matrix, Rows { first, view: View { mat, .. } }) = match *feed {
                Feed::Data(rows) => (&self.case.inputs, rows),
                Feed::Targets(rows) => (&self.case.targets, rows),
            };
            let values = block(matrix, [first, 0], [mat.rows, mat.cols]);
            encode_into(&mut bytes[mat.address as usize..][..mat.extent() as usize], mat.dtype, &values);
        }
        Ok(())
    }

    fn wants_stop(&mut self) -> bool {
        false
    }

    fn report(&mut self, step: Step) -> ControlFlow<()> {
        self.metrics = step.metrics;
        ControlFlow::Continue(())
    }
}

impl Case {
    /// One rank's part.
    pub fn observe(&self, rank: &dyn Rank) -> Result<Observed> {
        let training = self.recipe.lower(rank.rank());
        let mut executor = rank.load(&training.program, &[])?;
        upload(&mut *executor, &training.parameters, |weight, part, origin, size| {
            let zeros = || vec![0.0; (size[0] * size[1]) as usize];
            Ok(if part == Part::Master { block(&self.weights[&weight.name], origin, size) } else { zeros() })
        })?;
        if let Some(shares) = training.expert_load {
            executor.write(shares, bytemuck::cast_slice(&self.shares.to_f32()))?;
        }
        rank.barrier()?;
        let mut step = OneStep { case: self, feeds: &training.feeds, metrics: Vec::new() };
        executor.drive(RoutineId::MAIN, 1, &mut step)?;

        let mut gradients = Named::new();
        for weight in self.recipe.model.weights(self.recipe.seed) {
            let own = training.parameters.iter().find(|own| own.weight == weight);
            let mut values = Vec::new();
            gather(rank, &mut *executor, self.recipe.mesh(), (&weight, Part::Gradient), own, |rows| {
                values.extend(rows);
                Ok(())
            })?;
            gradients.insert(weight.name, Matrix::from_f32(weight.cols as usize, &values));
        }
        let shares = training.expert_load.map(|view| executor.read(view)).transpose()?.unwrap_or_default();
        let testimonies =
            rank.all_gather_value(&testify(&mut *executor, &training, &step.metrics, &shares)?)?;

        let mut disagreements = disagreements(&testimonies);
        let model = self.recipe.model;
        let batch = self.inputs.rows;
        let mut assemble = |layer: Option<usize>, cols| {
            let name = layer.map_or("the output".into(), |layer| format!("layer {layer}'s routing"));
            let blocks =
                testimonies.iter().flat_map(|testimony| &testimony.rows).filter(|rows| rows.0 == layer);
            let (matrix, agrees) =
                overlay(blocks.map(|(_, first, values)| (*first, &values[..])), batch, cols)
                    .ok_or_else(|| error!(Failed, "the ranks do not report every row of {name}"))?;
            disagreements.extend((!agrees).then(|| format!("the ranks differ in {name}")));
            Result::<Matrix>::Ok(matrix)
        };
        let output = assemble(None, self.inputs.cols)?;
        let mut choices = Vec::new();
        for layer in (0..model.layers).filter(|_| training.expert_load.is_some()) {
            let matrix = assemble(Some(layer), model.top_k)?;
            choices.push(
                (0..batch)
                    .map(|row| matrix.row(row).iter().map(|&expert| expert as usize).collect())
                    .collect(),
            );
        }
        let shares = decode(DType::F32, &shares);
        let metrics = step.metrics;
        Ok(Observed { gradients, output, choices, shares, metrics, disagreements })
    }
}

fn testify(
    executor: &mut dyn Executor,
    training: &Training,
    metrics: &[f32],
    shares: &[u8],
) -> Result<RankReport> {
    let hash = |bytes: &[u8]| {
        let mut hasher = DefaultHasher::new();
        hasher.write(bytes);
        hasher.finish()
    };
    let mut hashes = vec![
        ("the metrics".into(), hash(bytemuck::cast_slice(metrics))),
        ("the experts' shares".into(), hash(shares)),
    ];
    for own in training.parameters.iter().filter(|own| !own.master.mat.is_empty()) {
        for (what, view) in
            [("gradient", own.gradient), ("new value", own.master), ("rounded value", own.value)]
        {
            let name = format!("the {what} of {} from {:?} on", own.weight.name, own.origin);
            hashes.push((name, hash(&executor.read(view)?)));
        }
    }
    let outputs = training.outputs.iter().map(|&rows| (None, rows));
    let blocks = outputs.chain(training.choices.iter().map(|&(layer, rows)| (Some(layer), rows)));
    let read = |(layer, Rows { first, view })| {
        Ok((layer, first as usize, decode(view.mat.dtype, &executor.read(view)?)))
    };
    Ok(RankReport { hashes, rows: blocks.map(read).collect::<Result<_>>()? })
}

fn disagreements(testimonies: &[RankReport]) -> Vec<String> {
    let mut firsts = BTreeMap::new();
    let mut found = Vec::new();
    for (rank, testimony) in testimonies.iter().enumerate() {
        for (name, hash) in &testimony.hashes {
            let (first, expected) = *firsts.entry(name).or_insert((rank, hash));
            found.extend((hash != expected).then(|| format!("ranks {first} and {rank} differ in {name}")));
        }
    }
    found
}

/// The matrix that blocks of rows make up if they leave no gap, and whether they agree where they overlap.
fn overlay<'a>(
    blocks: impl Iterator<Item = (usize, &'a [f32])>,
    rows: usize,
    cols: usize,
) -> Option<(Matrix, bool)> {
    let mut places = vec![None; rows * cols];
    let mut agrees = true;
    for (first, values) in blocks {
        for (place, &value) in
            places.get_mut(first * cols..first * cols + values.len())?.iter_mut().zip(values)
        {
            agrees &= place.get_or_insert(value).to_bits() == value.to_bits();
        }
    }
    Some((Matrix::from_f32(cols, &places.into_iter().collect::<Option<Vec<f32>>>()?), agrees))
}

fn block(matrix: &Matrix, [top, left]: [u64; 2], [rows, cols]: [u64; 2]) -> Vec<f32> {
    let row = |row| &matrix.row(row as usize)[left as usize..][..cols as usize];
    (top..top + rows).flat_map(row).map(|&value| value as f32).collect()
}
