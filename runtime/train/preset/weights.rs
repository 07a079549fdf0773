//! The whole model's weights on the host: cut into shards for the ranks, and put together again.

use crate::Result;
use crate::executor::Executor;
use crate::model::{Lowered, Parameter, Weight};
use crate::plan::DType;
use crate::values::{decode, encode};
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

    fn index(&self, parameter: &Parameter) -> Option<usize> {
        self.weights.iter().position(|weight| *weight == parameter.weight)
    }

    /// Gives a rank its shards' initial values.
    pub fn upload(&self, executor: &mut dyn Executor, parameters: &[Parameter]) -> Result<()> {
        for parameter in parameters {
            let whole = self.index(parameter).map_or(&[][..], |index| self.get(index).1);
            let shard =
                parameter.rows_in_whole().filter_map(|row| whole.get(row)).collect::<Vec<_>>().concat();
            executor.write(parameter.master, bytemuck::cast_slice(&shard))?;
            if parameter.value != parameter.master {
                executor.write(parameter.value, &encode(parameter.value.mat.dtype, &shard))?;
            }
        }
        Ok(())
    }

    /// The whole weights, from each rank's f32 shards one after another. A rank may bring none.
    pub fn assemble(&self, ranks: &[Lowered], shards: &[Vec<u8>]) -> Vec<Vec<f32>> {
        let mut wholes: Vec<_> =
            self.weights.iter().map(|weight| vec![f32::NAN; (weight.rows * weight.cols) as usize]).collect();
        for (lowered, bytes) in ranks.iter().zip(shards) {
            let mut values = decode(DType::F32, bytes).into_iter();
            for (parameter, index) in lowered.parameters.iter().filter_map(|p| Some((p, self.index(p)?))) {
                for row in parameter.rows_in_whole() {
                    wholes[index][row].iter_mut().zip(&mut values).for_each(|(place, value)| *place = value);
                }
            }
        }
        wholes
    }
}
