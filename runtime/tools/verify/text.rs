//! What a language model's test step needs of its own: random documents, and a model that a laptop can check.

use super::{MatrixF64, TestStep};
use crate::model::layers::mlp::ALIGNMENT;
use crate::model::{Decoder, DecoderExperts, IGNORED_LABEL, Model, Parallelism, Recipe};
use rand_mt::Mt64;

/// A shrunk model's width, and about the size of its other dimensions on each tensor-parallel rank.
const SHRUNK_WIDTH: u64 = 64;
const DEFAULT_LENGTH: u64 = 32;

impl TestStep {
    /// Sets a language model's batch, from columns as [`crate::model::Feed`] describes them.
    pub fn set_text(&mut self, tokens: &[u32], labels: &[u32], positions: &[u32]) {
        self.inputs = MatrixF64::from_fn(tokens.len(), 2, |row, col| [tokens, positions][col][row].into());
        self.targets = MatrixF64::from_fn(labels.len(), 1, |row, _| labels[row].into());
    }

    /// Sequences of about two documents each. A fifth of the labels are ignored, so the ranks' counts differ.
    pub(super) fn set_random_text(&mut self, decoder: &Decoder) {
        let Recipe { batch, seq_len, seed, .. } = self.recipe;
        let mut generator = Mt64::new(seed);
        let mut below = |limit: u64| (generator.next_u64() % limit) as u32;
        let mut tokens = Vec::new();
        let mut labels = Vec::new();
        let mut positions = Vec::new();
        for index in 0..batch {
            let starts_document = index % seq_len == 0 || below(seq_len) == 0;
            positions.push(positions.last().filter(|_| !starts_document).map_or(0, |before| before + 1));
            tokens.push(below(decoder.vocabulary));
            let is_ignored = below(5) == 0 && index + 1 < batch;
            labels.push(if is_ignored { IGNORED_LABEL } else { below(decoder.vocabulary) });
        }
        self.set_text(&tokens, &labels, &positions);
    }

    /// A valid recipe with a small model and a small batch in place of a language model's own.
    pub fn shrunk(recipe: Recipe) -> Recipe {
        let Model::Decoder(decoder) = recipe.model else { return recipe };
        let seq_len = recipe.seq_len.min(Self::usual_length(&decoder, &recipe.parallelism));
        let sequences = recipe.sequences().min(Self::usual_sequences(&recipe.parallelism));
        let model = Model::Decoder(shrunk(decoder, &recipe.parallelism));
        Recipe { model, batch: sequences * seq_len, seq_len, ..recipe }
    }

    /// The length of a sequence where nothing else decides it.
    pub fn usual_length(decoder: &Decoder, layout: &Parallelism) -> u64 {
        DEFAULT_LENGTH.max(layout.tp as u64).min(decoder.sliding_window.unwrap_or(u64::MAX))
    }

    /// One sequence for each microbatch of each replica.
    pub fn usual_sequences(layout: &Parallelism) -> u64 {
        (layout.dp as u64).saturating_mul(layout.microbatches as u64)
    }
}

/// A small model that the layout splits in the same way as the given one. It keeps the heads, biases, norms, weight
/// tying and RoPE, and each width stays aligned or unaligned. It is narrower, and has fewer layers, fewer experts and a
/// smaller vocabulary.
fn shrunk(decoder: Decoder, layout: &Parallelism) -> Decoder {
    let Parallelism { tp, pp, ep, chunks, .. } = *layout;
    let smaller = |size: u64, most: u64| size.min(most + size % ALIGNMENT);
    let sharded = |size| smaller(size, SHRUNK_WIDTH * tp as u64);
    let first_expert_layer = (0..decoder.layers).find(|&layer| decoder.experts_of(layer).is_some());
    let layers = (pp * chunks).max(2).max(first_expert_layer.map_or(0, |layer| layer + 1));
    let vocabulary = sharded(decoder.vocabulary);
    let fewer = |experts: DecoderExperts| DecoderExperts {
        count: experts.count.min((experts.top_k + 2).next_multiple_of(ep)),
        hidden: sharded(experts.hidden),
        ..experts
    };
    Decoder {
        layers: layers.min(decoder.layers),
        d_model: smaller(decoder.d_model, SHRUNK_WIDTH),
        hidden: sharded(decoder.hidden),
        vocabulary,
        padding_token: decoder.padding_token.map(|token| token % vocabulary as u32),
        experts: decoder.experts.map(fewer),
        ..decoder
    }
}
