//! A preset's whole initial weights, on the host.

use crate::Result;
use crate::error::error;
use crate::files::Region;
use crate::model::Weight;
use crate::train::WeightSource;
use std::sync::OnceLock;

/// PyTorch's generator cannot draw a shard without the rest. So each weight is drawn whole when it is first needed,
/// and the ranks of a process and the float64 model all read that copy.
pub struct InitialWeights {
    weights: [Weight; 2],
    values: [OnceLock<Vec<f32>>; 2],
}

impl InitialWeights {
    pub fn new(weights: [Weight; 2]) -> Self {
        Self { weights, values: Default::default() }
    }

    /// The size of all of them in f32.
    pub fn bytes(&self) -> u64 {
        self.weights.iter().map(|weight| 4 * weight.rows() * weight.cols()).sum()
    }

    /// One weight and its initial values.
    pub fn get(&self, index: usize) -> (&Weight, &[f32]) {
        let weight = &self.weights[index];
        (weight, self.values[index].get_or_init(|| weight.initial(weight.whole())))
    }
}

impl WeightSource for InitialWeights {
    fn master(&self, weight: &Weight, region: Region) -> Result<Vec<f32>> {
        let index = self.weights.iter().position(|known| known.name == weight.name);
        let (_, whole) = self.get(index.ok_or_else(|| error!(Failed, "the preset has no {}", weight.name))?);
        Ok(region.cut(whole, weight.cols()))
    }
}
