//! Every layout computes the gradient of the unsharded float64 model.

use crate::fixtures::FAMILIES;
use crate::support::{agree, assert_same_bits, decoder, merged, mismatches, observe, recipe, recomputing};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use warpweave::launch::Backend;
use warpweave::model::{Optimizer, OptimizerKind, Recipe, Recompute};
use warpweave::program::DType;
use warpweave::tools::verify::TestStep;

/// Random runs on up to 16 ranks, whose widths are multiples of one of the `units`. The fused operations and FP8 need a
/// unit of 8. A unit of 1 gives widths that seldom divide evenly.
fn any_run(least_d_model: u64, units: &'static [u64]) -> impl Strategy<Value = Recipe> {
    let meshes: Vec<[u64; 4]> = (0..7 * 4 * 4 * 4)
        .map(|index| [index % 7, index / 7 % 4, index / 28 % 4, index / 112].map(|size| size + 1))
        .filter(|&[tp, pp, dp, ep]| tp * pp * dp <= 16 && dp % ep == 0)
        .collect();
    let schedules = select(&[("gpipe", 1), ("", 1), ("chunks=2", 2), ("chunks=3", 3)][..]);
    let layout = (select(meshes), any::<bool>(), schedules, 1..=3u64);
    let settings = (select(&FAMILIES[..]), any::<[bool; 6]>(), select(units));
    let sizes = (
        0..3u64,
        1..=4u64,
        0..3u64,
        1..=5u64,
        least_d_model..least_d_model + 16,
        0..20u64,
        0..40u64,
        1..=3u64,
        1..=3u64,
    );
    (layout, settings, sizes, 0..3u64, 0..9u64, 0..1000u64, select(&["", "sharded"][..])).prop_map(
        |(layout, settings, sizes, more_sequences, more_tokens, seed, sharded)| {
            let ([tp, pp, dp, ep], sp, (schedule, chunks), microbatches) = layout;
            let (family, [tied, attention_bias, mlp_bias, renormalize, has_padding, adamw], unit) = settings;
            let (more_layers, kv_heads, more_heads, pairs, d_model, more_hidden, more_words, each, top_k) =
                sizes;
            let ep = if matches!(family, "mixtral" | "qwen3_moe") { ep } else { 1 };
            let experts = ep * each + u64::from(ep == 1);
            let hidden = (tp.max(3) + more_hidden / unit) * unit;
            let decoder = decoder(json!({
                "model_type": family,
                "num_hidden_layers": (pp * chunks - 1).max(1) + more_layers,
                "hidden_size": d_model.next_multiple_of(unit),
                "intermediate_size": hidden,
                "moe_intermediate_size": hidden + unit,
                "vocab_size": tp * unit + 2 + more_words,
                "num_attention_heads": kv_heads * (tp.div_ceil(kv_heads) + more_heads),
                "num_key_value_heads": kv_heads,
                "head_dim": (2 * pairs + 2).next_multiple_of(unit),
                "tie_word_embeddings": tied,
                "attention_bias": attention_bias,
                "mlp_bias": mlp_bias,
                "pad_token_id": has_padding.then_some(tp),
                "rope_theta": 20.0,
                "num_local_experts": experts,
                "num_experts_per_tok": top_k.min(experts),
                "norm_topk_prob": renormalize,
                "mlp_only_layers": [1],
                "router_aux_loss_coef": 0.3,
            }));
            let sp = if sp { "sp" } else { "" };
            let words = format!(
                "tp={tp} pp={pp} dp={dp} ep={ep} {sp} {sharded} {schedule} microbatches={microbatches}"
            );
            let recipe = recipe(decoder, &words, dp * microbatches + more_sequences, tp.max(4) + more_tokens);
            let optimizer = if adamw { Optimizer::new(OptimizerKind::Adamw, 1e-3) } else { recipe.optimizer };
            Recipe { seed, optimizer, ..recipe }
        },
    )
}

/// The step agrees with float64, and has the same bits under any recomputation.
fn holds(recipe: Recipe) -> Result<(), TestCaseError> {
    let cases = Recompute::ALL.map(|level| TestStep::random(recomputing(recipe, level)));
    let observed = observe(Backend::Cpu, &cases);
    let wrong = mismatches(&cases[0], &observed[0]);
    prop_assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    observed[1..].iter().for_each(|other| assert_same_bits(other, &observed[0]));
    Ok(())
}

/// A fixed seed and this many cases, unless `PROPTEST_CASES` sets another number.
fn seeded(cases: u32) -> Config {
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { Config::default().cases } else { cases };
    Config {
        cases,
        rng_seed: RngSeed::Fixed(12),
        failure_persistence: None,
        max_shrink_iters: 100,
        ..Config::default()
    }
}

proptest! {
    #![proptest_config(seeded(100))]
    #[test]
    fn random_layouts_agree_in_f32(recipe in any_run(4, &[1, 1, 8])) {
        holds(recipe)?;
    }
}

proptest! {
    #![proptest_config(seeded(40))]
    /// In a narrower model, bf16's rounding swamps some gradients, and the comparison then proves nothing.
    #[test]
    fn random_layouts_agree_in_bf16(recipe in any_run(32, &[1, 1, 8])) {
        holds(Recipe { dtype: DType::Bf16, ..recipe })?;
    }

    /// The same layouts lower to valid programs in FP8, whose bits do not depend on recomputation.
    #[test]
    fn random_layouts_run_in_fp8(recipe in any_run(32, &[8])) {
        let in_fp8 = |level| TestStep::random(recomputing(Recipe { dtype: DType::Bf16, fp8: true, ..recipe }, level));
        let cases = Recompute::ALL.map(in_fp8);
        let observed = observe(Backend::Cpu, &cases);
        prop_assert_eq!(cases[0].compare(&observed[0]).mismatches(), Vec::<String>::new());
        observed[1..].iter().for_each(|other| assert_same_bits(other, &observed[0]));
    }
}

/// Models in bf16 at sizes that take the Hopper kernels, with heads of width 64 and 128 and an odd vocabulary.
pub fn aligned_models() -> [Value; 3] {
    let sizes =
        json!({"hidden_size": 128, "intermediate_size": 192, "vocab_size": 301, "num_attention_heads": 4});
    [
        json!({"head_dim": 64, "attention_bias": true, "mlp_bias": true, "tie_word_embeddings": true, "pad_token_id": 7}),
        json!({"model_type": "qwen3", "head_dim": 128, "num_key_value_heads": 1}),
        json!({"model_type": "qwen3_moe", "head_dim": 64, "num_experts": 4, "num_experts_per_tok": 2,
               "moe_intermediate_size": 64, "norm_topk_prob": true, "mlp_only_layers": [0], "router_aux_loss_coef": 0.3}),
    ]
    .map(|model| merged(sizes.clone(), model))
}

/// One job, in which each of [`aligned_models`] takes its layout.
fn aligned_models_agree(backend: Backend, layouts: [&str; 3]) {
    let case = |(model, words)| {
        let optimizer = Optimizer { clip: Some(1.0), ..Optimizer::new(OptimizerKind::Adamw, 1e-3) };
        TestStep::random(Recipe { dtype: DType::Bf16, optimizer, ..recipe(decoder(model), words, 2, 200) })
    };
    agree(backend, &Vec::from_iter(aligned_models().into_iter().zip(layouts).map(case)));
}

const ALONE: [&str; 3] = ["", "microbatches=2", ""];
const TWO_RANKS: [&str; 3] = ["tp=2 sp", "tp=2 sp microbatches=2", "dp=2 ep=2"];
const FOUR_RANKS: [&str; 3] = ["tp=2 sp pp=2 microbatches=2", "tp=4", "tp=2 sp dp=2 ep=2"];
const SHARDED: [&str; 3] = ["pp=2 dp=2 sharded", "tp=2 sp dp=2 sharded", "tp=2 dp=2 sharded"];

/// The batch has more tokens than the LM head takes in one chunk.
fn the_heads_chunks_agree(backend: Backend) {
    let model = decoder(json!({"num_hidden_layers": 1, "hidden_size": 8, "tie_word_embeddings": true}));
    for words in ["", "tp=2 sp"] {
        agree(backend, &[TestStep::random(recipe(model, words, 1400, 6))]);
    }
}

fn all_agree(backend: Backend) {
    for layouts in [ALONE, TWO_RANKS, FOUR_RANKS, SHARDED] {
        aligned_models_agree(backend, layouts);
    }
    the_heads_chunks_agree(backend);
}

mod cpu {
    #[test]
    fn aligned_models_and_the_heads_chunks() {
        super::all_agree(super::Backend::Cpu);
    }
}

mod peer {
    #[test]
    #[ignore = "needs a GPU"]
    fn aligned_models_and_the_heads_chunks() {
        super::all_agree(crate::ranks::PEER);
    }
}

mod nccl {
    #[test]
    #[ignore = "needs a GPU"]
    fn aligned_models() {
        super::aligned_models_agree(crate::ranks::NCCL, super::TWO_RANKS);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn aligned_models_with_a_sharded_optimiser() {
        super::aligned_models_agree(crate::ranks::NCCL, super::SHARDED);
    }
}
