//! Decoder-only language models, in the families that [`Family`] lists. Weights have Hugging Face's names.

mod config;
mod feeds;
mod imports;
pub(super) mod json;
mod modules;
mod rope_config;
mod sizes;

pub use config::{Decoder, DecoderExperts, Family};
pub use imports::TensorPlace;
pub use modules::{EMBEDDING, HEAD};
pub use rope_config::RopeConfig;

use super::{Architecture, CheckpointKey, ModelSizes};
use crate::Result;
use crate::error::require;
use crate::model::layers::embedding::VocabularyShard;
use crate::model::layers::mlp::{ALIGNMENT, MlpShape};
use crate::model::module::Microbatch;
use crate::model::params::WeightTable;
use crate::model::pipeline::PipelineStage;
use crate::model::recipe::require_fp8_widths;
use crate::model::{DataSource, Feed, Parallelism, Purpose, Recipe, RoutineKind, Weight};
use crate::program::{Axis, Builder, CollectivePolicy, Mesh};
use modules::{ModuleBuilder, RunShape};
use std::ops::Range;

impl Decoder {
    /// The hidden width of the MLPs, if any layer has one.
    fn mlp_hidden(&self) -> Option<u64> {
        (0..self.layers).any(|layer| self.experts_of(layer).is_none()).then_some(self.hidden)
    }

    fn validate_layout(&self, layout: &Parallelism) -> Result<()> {
        let Parallelism { tp, pp, dp, ep, chunks, .. } = *layout;
        let sharded = [
            (Some(self.heads), "query heads"),
            (Some(self.vocabulary), "tokens in its vocabulary"),
            (self.mlp_hidden(), "hidden units in an MLP"),
            (self.experts.map(|experts| experts.hidden), "hidden units in an expert"),
        ];
        for (size, name) in sharded.into_iter().filter_map(|(size, name)| Some((size?, name))) {
            require!(tp as u64 <= size, "--tp {tp} is too many ranks for a model with {size} {name}");
        }
        let experts = self.sizes().experts;
        require!(ep == 1 || self.experts.is_some(), "--ep is only for a model that has experts");
        require!(dp % ep == 0, "--ep {ep} does not divide --dp {dp}");
        require!(experts.is_multiple_of(ep), "--ep {ep} does not divide the model's {experts} experts");
        require!(
            self.layers + 1 >= pp * chunks,
            "the model's {} layers and its head are too few for {pp} stages (--pp) of {chunks} chunks",
            self.layers
        );
        Ok(())
    }
}

impl Architecture for Decoder {
    fn validate(&self, recipe: &Recipe) -> Result<()> {
        let Recipe { batch, seq_len, parallelism: layout, .. } = *recipe;
        self.validate_sizes()?;
        self.validate_layout(&layout)?;
        if recipe.fp8 {
            let of_attention = [("hidden_size", self.d_model, 1), ("head_dim", self.head_width, 1)];
            let of_mlp = self.mlp_hidden().map(|hidden| ("intermediate_size", hidden, layout.tp));
            require_fp8_widths(of_attention.into_iter().chain(of_mlp))?;
        }
        require!(recipe.source == DataSource::Host, "a language model needs --data");
        if let Some(window) = self.sliding_window {
            require!(
                window >= seq_len,
                "the model's sliding_window of {window} is shorter than --seq-len {seq_len}, and windows are not \
                 implemented: use a --seq-len of at most {window}"
            );
        }
        require!(batch % seq_len == 0, "a batch of {batch} tokens is not whole sequences of {seq_len}");
        let sequences = recipe.sequences();
        let ways = (layout.dp * layout.microbatches) as u64;
        require!(
            sequences >= ways,
            "--batch {sequences} is too few sequences to split {ways} ways (--dp x --microbatches)"
        );
        let fewest_tokens = sequences / ways * seq_len;
        require!(
            !layout.sp || fewest_tokens >= layout.tp as u64,
            "a microbatch of {fewest_tokens} tokens is too few for --sp to split {} ways",
            layout.tp
        );
        require!(
            recipe.purpose != Purpose::Generate || (sequences == 1 && recipe.mesh().world() == 1),
            "text is generated on one rank, from one sequence"
        );
        Ok(())
    }

    fn sizes(&self) -> ModelSizes {
        let experts = self.experts.map_or(1, |experts| experts.count);
        let top_k = self.experts.map_or(1, |experts| experts.top_k);
        ModelSizes { layers: self.layers, d_model: self.d_model, experts, top_k }
    }

    fn elements(&self) -> u64 {
        self.weight_counts().elements
    }

    fn weights(&self, seed: u64) -> Vec<Weight> {
        let mut table = WeightTable::new(Mesh::new(1, 1, 1), 0, seed);
        let run = RunShape { purpose: Purpose::Train, batch: 1, seq_len: 1, sequence_parallel: false };
        let mut module_builder = ModuleBuilder::new(self, run, &mut table);
        module_builder.embedding();
        module_builder.layers(0..self.layers);
        module_builder.head();
        table.into_weights()
    }

    fn weight_count(&self) -> usize {
        self.weight_counts().tensors as usize
    }

    fn flops_per_token(&self, seq_len: u64) -> f64 {
        3.0 * (self.head_flops()
            + (0..self.layers).map(|layer| self.layer_flops(layer, seq_len)).sum::<f64>())
    }

    fn expert_load_shape(&self) -> Option<[usize; 2]> {
        self.experts.map(|experts| [self.expert_layers_before(self.layers), experts.count])
    }

    fn chunk_layers(&self, recipe: &Recipe) -> Vec<Range<usize>> {
        self.balanced_chunks(recipe.parallelism.pp * recipe.parallelism.chunks, recipe.seq_len)
    }

    fn stage(&self, recipe: &Recipe, table: &mut WeightTable, _builder: &mut Builder) -> PipelineStage {
        let Recipe { purpose, batch, seq_len, parallelism: layout, .. } = *recipe;
        let stage = table.group(Axis::Pp).me;
        let run = RunShape { purpose, batch, seq_len, sequence_parallel: layout.sp };
        let mut module_builder = ModuleBuilder::new(self, run, table);
        let mut chunks = Vec::new();
        for (chunk, layers) in
            self.chunk_layers(recipe).into_iter().enumerate().skip(stage).step_by(layout.pp)
        {
            let mut modules = Vec::from_iter((chunk == 0).then(|| module_builder.embedding()));
            modules.extend(module_builder.layers(layers));
            modules.extend((chunk + 1 == layout.pp * layout.chunks).then(|| module_builder.head()));
            chunks.push(modules);
        }
        PipelineStage { chunks, dtype: recipe.dtype, width: self.d_model }
    }

    fn attach_data(
        &self,
        _recipe: &Recipe,
        kind: RoutineKind,
        builder: &mut Builder,
        microbatches: &mut [Microbatch],
    ) -> Vec<Feed> {
        feeds::attach_data(self, kind, builder, microbatches)
    }

    fn collective_policy(&self, layout: &Parallelism) -> CollectivePolicy {
        // With unaligned shards the fused kernels might suit only some members of a group.
        let d_model = self.d_model;
        let mut hidden_widths =
            self.mlp_hidden().into_iter().chain(self.experts.map(|experts| experts.hidden));
        let is_aligned = d_model.is_multiple_of(ALIGNMENT)
            && self.head_width.is_multiple_of(ALIGNMENT)
            && VocabularyShard::is_aligned(self.vocabulary, layout.tp)
            && hidden_widths.all(|hidden| MlpShape { d_model, hidden }.has_aligned_shards(layout.tp));
        if is_aligned { CollectivePolicy::Fused } else { CollectivePolicy::Unfused }
    }

    fn checkpoint_keys(&self) -> Vec<CheckpointKey> {
        let mut keys = vec![
            CheckpointKey::of_config("model_type", self.family.name()),
            CheckpointKey::of_config("num_hidden_layers", self.layers),
            CheckpointKey::of_config("hidden_size", self.d_model),
            CheckpointKey::of_config("num_attention_heads", self.heads),
            CheckpointKey::of_config("num_key_value_heads", self.kv_heads),
            CheckpointKey::of_config("head_dim", self.head_width),
            CheckpointKey::of_config("vocab_size", self.vocabulary),
            CheckpointKey::of_config("tie_word_embeddings", self.tied),
            CheckpointKey::of_config("attention_bias", self.output_bias),
            CheckpointKey::of_config("mlp_bias", self.mlp_bias),
            CheckpointKey::changeable("rms_norm_eps", self.epsilon),
            CheckpointKey::changeable("rope_parameters", self.rope.parameters()),
        ];
        if let Some(experts) = self.experts {
            keys.extend([
                CheckpointKey::of_config("num_experts_per_tok", experts.top_k),
                CheckpointKey::of_config("norm_topk_prob", experts.renormalize),
                CheckpointKey::changeable("balance", experts.balance),
            ]);
        }
        keys
    }
}
