//! The whole model's weights on the host: cut into shards for the ranks, and put together again.

use crate::Result;
use crate::backend::{Executor, Rank};
use crate::error::error;
use crate::model::{Parameter, Weight};
use crate::tools::presets::Lowered;
use crate::train::{Part, gather, upload};
use std::sync::OnceLock;

/// Initial values, drawn when first needed and shared by the ranks of a process.
pub struct Weights {
    weights: Vec<Weight>,
    values: Vec<OnceLock<Vec<f32>>>,
}

impl Weights {
    pub fn new(weights: Vec<Weight>) -> Self {
        Self { values: vec![OnceLock::new(); weights.len()], weights }
    }

    /// The size of all of them in f32.
    pub fn bytes(&self) -> u64 {
        self.weights.iter().map(|weight| 4 * weight.rows * weight.cols).sum()
    }

    /// One weight and its initial values.
    pub fn get(&self, index: usize) -> (&Weight, &[f32]) {
        (&self.weights[index], self.values[index].get_or_init(|| self.weights[index].initial()))
    }

    /// Gives a rank its shards' initial values.
    pub fn upload(&self, executor: &mut dyn Executor, parameters: &[Parameter]) -> Result<()> {
        upload(executor, parameters, |weight, _, [top, left], [rows, cols]| {
            let index = self.weights.iter().position(|known| known == weight);
            let (_, whole) =
                self.get(index.ok_or_else(|| error!(Failed, "the preset has no {}", weight.name))?);
            let row = |row: u64| &whole[(row * weight.cols + left) as usize..][..cols as usize];
            Ok((top..top + rows).map(row).collect::<Vec<_>>().concat())
        })
    }

    /// The trained weights, whole, on rank 0. Every rank calls it.
    pub fn gather(
        &self,
        rank: &dyn Rank,
        executor: &mut dyn Executor,
        lowered: &Lowered,
    ) -> Result<Vec<Vec<f32>>> {
        let whole = |weight: &Weight| {
            let own = lowered.parameters.iter().find(|own| own.weight == *weight);
            let mut values = Vec::new();
            let take = |rows: &[f32]| {
                values.extend(rows);
                Ok(())
            };
            gather(rank, executor, lowered.program.mesh, (weight, Part::Master), own, take).map(|()| values)
        };
        self.weights.iter().map(whole).collect()
    }
}
