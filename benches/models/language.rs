//! The language models: public architectures with random weights, on random tokens.

use crate::Scale;
use crate::baseline::CHECKED_STEPS;
use crate::turns::{Case, Turns};
use rand_mt::Mt;
use serde_json::{Map, Value, json};
use std::io::Write;
use tempfile::NamedTempFile;
use warpweave::model::{DataSource, Decoder, Init, Model, Parallelism, Recipe};
use warpweave::train::text::TokenBatch;

#[derive(Clone, Copy)]
struct LanguageModel {
    name: &'static str,
    config: &'static str,
    sequences: u64,
    seq_len: u64,
    microbatches: usize,
    turns: Turns,
}

/// The models whose step is one microbatch. A turn trains for about two seconds.
pub fn whole_batches(scale: Scale) -> Vec<Case> {
    let small = LanguageModel {
        name: "SmolLM2-135M",
        config: include_str!("configs/smol135.json"),
        sequences: 16,
        seq_len: 2048,
        microbatches: 1,
        turns: Turns { count: 2, untimed: 5, timed: 12 },
    };
    let medium = LanguageModel {
        name: "Llama 3.2 1B",
        config: include_str!("configs/llama1b.json"),
        sequences: 8,
        turns: Turns { count: 2, untimed: 3, timed: 5 },
        ..small
    };
    let large = LanguageModel {
        name: "Llama 3 8B, eight layers",
        config: include_str!("configs/llama8b.json"),
        sequences: 2,
        seq_len: 8192,
        turns: Turns { count: 2, untimed: 2, timed: 3 },
        ..small
    };
    [small, medium, large].map(|model| model.case(scale)).into()
}

/// The models that accumulate gradients. A step takes seconds, and a microbatch is the largest power of two of
/// sequences that fits.
pub fn accumulating(scale: Scale) -> Vec<Case> {
    let small = LanguageModel {
        name: "Qwen2.5 0.5B",
        config: include_str!("configs/qwen05b.json"),
        sequences: 512,
        seq_len: 1024,
        microbatches: 16,
        turns: Turns { count: 1, untimed: 1, timed: 1 },
    };
    let large = LanguageModel {
        name: "Qwen2.5 1.5B",
        config: include_str!("configs/qwen15b.json"),
        microbatches: 32,
        ..small
    };
    [small, large].map(|model| model.case(scale)).into()
}

/// The largest models of [`whole_batches`] and of [`accumulating`], with our side in FP8.
pub fn in_fp8(scale: Scale) -> Vec<Case> {
    let largest = [whole_batches(scale), accumulating(scale)].into_iter().filter_map(|mut cases| cases.pop());
    largest.map(with_fp8).collect()
}

/// Models of growing width on the same tokens, which show from what size FP8 pays. Only our bf16 is their baseline.
pub fn widths_in_fp8(scale: Scale) -> Vec<Case> {
    let models = [
        ("SmolLM2-135M", include_str!("configs/smol135.json")),
        ("Qwen2.5 0.5B", include_str!("configs/qwen05b.json")),
        ("Qwen2.5 1.5B", include_str!("configs/qwen15b.json")),
        ("Llama 3.2 1B", include_str!("configs/llama1b.json")),
    ];
    let turns = Turns { count: 2, untimed: 3, timed: 5 };
    let case = |(name, config)| {
        let model = LanguageModel { name, config, sequences: 8, seq_len: 2048, microbatches: 1, turns };
        Case { baseline: None, ..with_fp8(model.case(scale)) }
    };
    models.map(case).into()
}

fn with_fp8(case: Case) -> Case {
    Case { recipe: Recipe { fp8: true, ..case.recipe }, ..case }
}

impl LanguageModel {
    fn case(mut self, scale: Scale) -> Case {
        let mut config: Value = serde_json::from_str(self.config).unwrap();
        if scale == Scale::Tiny {
            config["hidden_size"] = (16 * config["num_attention_heads"].as_u64().unwrap()).into();
            config["num_hidden_layers"] = 2.into();
            config["intermediate_size"] = 128.into();
            config["vocab_size"] = 512.into();
            self.microbatches = self.microbatches.min(2);
            self.sequences = 4;
            self.seq_len = 32;
        }
        let Self { name, sequences, seq_len, microbatches, turns, .. } = self;
        let decoder = Decoder::from_config(&config).unwrap();
        let recipe = Recipe {
            parallelism: Parallelism { microbatches, ..Parallelism::ALONE },
            seq_len,
            source: DataSource::Host,
            ..crate::clipped_recipe(Model::Decoder(decoder), sequences * seq_len)
        };
        recipe.validate().unwrap();

        // Each sequence is one document, with one more token so that its last has a label too.
        let mut generator = Mt::new(0);
        let batch_ids = (sequences * (seq_len + 1)) as usize;
        let ids: Vec<u32> = (0..CHECKED_STEPS as usize * batch_ids)
            .map(|_| generator.next_u32() % decoder.vocabulary as u32)
            .collect();
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(bytemuck::cast_slice(&ids)).unwrap();
        let batches = ids.chunks(batch_ids).map(|ids| batch(ids, seq_len as usize)).collect();
        let model =
            json!({ "config": config, "seq_len": seq_len, "tokens": file.path(), "weights": draws(&recipe) });
        Case {
            name: format!("{name}, {sequences} x {seq_len}"),
            recipe,
            turns,
            baseline: Some(("torch.compile", model)),
            batches: Some((batches, file)),
        }
    }
}

fn batch(ids: &[u32], seq_len: usize) -> TokenBatch {
    let mut batch = TokenBatch::default();
    for sequence in ids.chunks(seq_len + 1) {
        batch.tokens.extend(&sequence[..seq_len]);
        batch.labels.extend(&sequence[1..]);
        batch.positions.extend(0..seq_len as u32);
    }
    batch
}

/// Each weight's shape by its name, and the number of its random draw unless it is a gain or a bias.
fn draws(recipe: &Recipe) -> Map<String, Value> {
    let weights = recipe.weights().into_iter().map(|weight| {
        let draw = if let Init::Normal { draw, .. } = weight.init { Some(draw) } else { None };
        (weight.name.clone(), json!([weight.dimensions(), draw]))
    });
    weights.collect()
}
