//! Decoder-only language models, in the families that [`Family`] lists. Weights have Hugging Face's names.

mod config;
mod json;
mod rope_config;

pub use config::{Decoder, DecoderExperts, Family};
pub use rope_config::{FrequencyScaling, RopeConfig};

use super::{Architecture, CheckpointKey, ModelSizes};
use crate::Result;
use crate::error::require;
use crate::model::module::Microbatch;
use crate::model::params::WeightTable;
use crate::model::pipeline::PipelineStage;
use crate::model::{Feed, Parallelism, Recipe, Weight};
use crate::program::{Builder, CollectivePolicy};
use std::ops::Range;

impl Architecture for Decoder {
    fn validate(&self, recipe: &Recipe) -> Result<()> {
        self.validate_sizes()?;
        require!(recipe.seq_len == 0, "language models cannot be lowered yet");
        Ok(())
    }

    fn sizes(&self) -> ModelSizes {
        let experts = self.experts.map_or(1, |experts| experts.count);
        let top_k = self.experts.map_or(1, |experts| experts.top_k);
        ModelSizes { layers: self.layers, d_model: self.d_model, experts, top_k }
    }

    fn elements(&self) -> u64 {
        todo!()
    }

    fn weights(&self, _seed: u64) -> Vec<Weight> {
        todo!()
    }

    fn weight_count(&self) -> usize {
        todo!()
    }

    fn flops_per_token(&self, _seq_len: u64) -> f64 {
        todo!()
    }

    fn expert_load_shape(&self) -> Option<[usize; 2]> {
        self.experts.map(|experts| [self.expert_layers_before(self.layers), experts.count])
    }

    fn chunk_layers(&self, _recipe: &Recipe) -> Vec<Range<usize>> {
        todo!()
    }

    fn stage(&self, _recipe: &Recipe, _table: &mut WeightTable, _builder: &mut Builder) -> PipelineStage {
        todo!()
    }

    fn attach_data(&self, _: &Recipe, _: &mut Builder, _: &mut [Microbatch]) -> Vec<Feed> {
        todo!()
    }

    fn collective_policy(&self, _layout: &Parallelism) -> CollectivePolicy {
        todo!()
    }

    fn checkpoint_keys(&self) -> Vec<CheckpointKey> {
        vec![
            CheckpointKey::fixed("model", self.family.name()),
            CheckpointKey::changeable("rope", self.rope.parameters()),
        ]
    }
}
