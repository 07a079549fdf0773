//! The shapes that the benchmark times, each with its label.

use clap::ValueEnum;
use warpweave::tools::fused::{ExpertShape, FusedCase, FusedStep, LinearShape, Scenario, SetUp};
use warpweave::tools::spelled;

/// The world size of the cases that come from real models.
const RANKS: usize = 8;

pub type LabelledCase = (String, FusedCase);

/// xformers' four scenarios at 2, 4 and 8 ranks. A label starts with the arguments of `runtime fused`.
pub fn scenarios(set_up: SetUp) -> Vec<LabelledCase> {
    let mut cases = Vec::new();
    for world in [2, 4, 8] {
        for &scenario in Scenario::value_variants() {
            for step in [FusedStep::Ag, FusedStep::Rs] {
                let label = format!("{} {} x{world}", spelled(scenario), spelled(step));
                cases.push((label, FusedCase::new(scenario, step, set_up, world).unwrap()));
            }
        }
    }
    cases
}

/// The blocks of Llama 3 8B and 70B, on many tokens and on few.
pub fn llama_layers(set_up: SetUp) -> Vec<LabelledCase> {
    // Both have eight KV heads of width 128.
    const KEYS_AND_VALUES: u64 = 2 * 8 * 128;
    let mut cases = Vec::new();
    for (model, d_model, hidden) in [("8B", 4096, 14336), ("70B", 8192, 28672)] {
        for tokens in [8192, 1024] {
            for (block, step, inner, weights) in [
                ("attention", FusedStep::Ag, d_model + KEYS_AND_VALUES, 1),
                ("attention", FusedStep::Rs, d_model, 1),
                ("mlp", FusedStep::Ag, hidden, 2),
                ("mlp", FusedStep::Rs, hidden, 1),
            ] {
                let shape = LinearShape::of_block(step, tokens, [d_model, inner / RANKS as u64], weights);
                let label = format!("{model} {block} {}, {tokens}", spelled(step));
                cases.push((label, FusedCase::of_shape(shape, step, set_up, RANKS).unwrap()));
            }
        }
    }
    cases
}

/// A few large experts and many small ones, with 8,192 tokens on each rank.
pub fn experts(set_up: SetUp) -> Vec<LabelledCase> {
    let mut cases = Vec::new();
    for (model, experts, top_k, widths) in [("Mixtral", 8, 2, [4096, 14336]), ("Qwen3", 128, 8, [2048, 768])]
    {
        for (load, skewed) in [("balanced", false), ("skewed", true)] {
            for step in [FusedStep::Dispatch, FusedStep::Combine] {
                let shape = LinearShape {
                    experts: Some(ExpertShape { experts, top_k, skewed }),
                    ..LinearShape::of_block(step, 8192 * RANKS as u64, widths, 2)
                };
                let label = format!("{model} {}, {load}", spelled(step));
                cases.push((label, FusedCase::of_shape(shape, step, set_up, RANKS).unwrap()));
            }
        }
    }
    cases
}
