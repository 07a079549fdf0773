//! Faults that other trainers have had, each as an input with its right result.

use crate::ranks::{job, on_ranks};
use crate::support::{Text, agree, check, decoder, merged, observe, recipe, with_program};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use warpweave::launch::Backend;
use warpweave::model::arch::decoder::{EMBEDDING, HEAD};
use warpweave::model::{IGNORED_LABEL, Optimizer, OptimizerKind, Purpose, Recipe, metric};
use warpweave::program::{DType, RoutineId};
use warpweave::tools::verify::{MatrixF64, ObservedStep, TestStep};
use warpweave::train::InitialState;
use warpweave::values::decode;

/// Random weights, and the text as sequences of `seq_len`.
fn case(model: Value, words: &str, text: &Text, seq_len: u64) -> TestStep {
    let mut case =
        TestStep::random(recipe(decoder(model), words, text.tokens.len() as u64 / seq_len, seq_len));
    case.set_text(&text.tokens, &text.labels, &text.positions);
    case
}

/// Sets each element of every weight whose name has this ending.
fn set(case: &mut TestStep, ending: &str, element: impl Fn(usize, usize) -> f64) {
    for (_, matrix) in case.weights.iter_mut().filter(|(name, _)| name.ends_with(ending)) {
        *matrix = matrix.like(&element);
    }
}

fn observed(case: TestStep) -> ObservedStep {
    observe(Backend::Cpu, &[case]).remove(0)
}

#[test]
fn query_heads_take_their_kv_heads_in_runs() {
    let model =
        json!({"num_hidden_layers": 1, "num_attention_heads": 6, "head_dim": 2, "attention_bias": true});
    for words in ["", "tp=2", "tp=3", "tp=5", "tp=6"] {
        let mut case = case(model.clone(), words, &Text::of([&[1, 2, 3][..]]), 3);
        for ending in [EMBEDDING, "v_proj.weight", "o_proj.bias", "down_proj.weight"] {
            set(&mut case, ending, |_, _| 0.0);
        }
        set(&mut case, "v_proj.bias", |_, col| if col < 2 { 10.0 } else { 20.0 });
        set(&mut case, "o_proj.weight", |row, col| f64::from(row == col));
        let output = observed(case).output;
        let heads: Vec<f64> =
            output.row(2).iter().step_by(2).map(|value| (value * 1e4).round() / 1e4).collect();
        assert_eq!(heads, [10.0, 10.0, 10.0, 20.0, 20.0, 20.0], "{words}");
    }
}

#[test]
fn copies_of_a_kv_head_get_the_sum_of_their_gradients() {
    let model = decoder(json!({"num_key_value_heads": 1, "attention_bias": true}));
    for words in ["tp=2", "tp=3 sp", "tp=4 dp=2"] {
        agree(Backend::Cpu, &[TestStep::random(recipe(model, words, 2, 6))]);
    }
}

#[test]
fn a_packed_document_does_not_see_the_one_before_it() {
    let second = [3, 1, 4, 1, 5, 9, 2, 6, 5];
    let output = |documents: &[&[u32]]| {
        let text = Text::of(documents.iter().copied());
        let output = observed(case(json!({}), "", &text, text.tokens.len() as u64)).output;
        output.values[output.values.len() - second.len() * output.cols..].to_vec()
    };
    let packed = output(&[&[1, 2, 3, 4, 5, 6, 7], &second]);
    assert_eq!(packed, output(&[&[1, 2, 3, 18, 5, 6, 7], &second]));
    let alone = output(&[&second]);
    assert!(packed.iter().zip(&alone).all(|(a, b)| (a - b).abs() < 1e-6), "{packed:?}\n{alone:?}");
    assert_ne!(packed, output(&[&[&[1, 2, 3, 4, 5, 6, 7][..], &second].concat()]));
}

#[test]
fn equal_logits_give_the_log_of_the_true_vocabulary_in_every_layout() {
    for words in ["", "tp=2", "tp=4", "tp=4 sp"] {
        let mut case = case(json!({"vocab_size": 5}), words, &Text::of([&[0, 1, 2, 3, 4, 0][..]]), 6);
        set(&mut case, HEAD, |_, _| 0.0);
        let loss = agree(Backend::Cpu, &[case])[0].metrics[metric::LOSS];
        assert!((loss - 5f32.ln()).abs() < 1e-6, "{words}: {loss}");
    }
}

/// Two sequences of 5. A label of 0 has the loss 0 after token 0 and the loss 6 after token 1.
fn known_losses(words: &str, tokens: [u32; 10], labels: [u32; 10]) -> ObservedStep {
    let text = Text {
        tokens: tokens.into(),
        labels: labels.into(),
        positions: [0, 1, 2, 3, 4].repeat(2),
        logits_row: 0,
    };
    let model = json!({"vocab_size": 2, "hidden_size": 2, "rms_norm_eps": 0.0});
    let mut case = case(model, words, &text, 5);
    for ending in ["o_proj.weight", "down_proj.weight"] {
        set(&mut case, ending, |_, _| 0.0);
    }
    set(&mut case, EMBEDDING, |row, col| f64::from(row == col));
    set(&mut case, "model.norm.weight", |_, _| 0.5f64.sqrt());
    let head = MatrixF64 { rows: 2, cols: 2, values: vec![0.0, 0.0, -100.0, 6f64.exp_m1().ln()] };
    case.weights.insert(HEAD.into(), head);
    observed(case)
}

#[test]
fn the_loss_is_a_mean_over_targets_and_not_of_means() {
    const NO: u32 = IGNORED_LABEL;
    let tokens = [1, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    for words in ["", "microbatches=2", "dp=2", "tp=2 pp=2 dp=2"] {
        let loss = |labels| known_losses(words, tokens, labels).metrics[metric::LOSS];
        let uneven = loss([0, NO, NO, NO, NO, 0, 0, 0, 0, 0]);
        assert!((uneven - 1.0).abs() < 1e-5, "{words}: {uneven}");
        let one_half_ignored = loss([0, 0, NO, NO, NO, NO, NO, NO, NO, NO]);
        assert!((one_half_ignored - 3.0).abs() < 1e-5, "{words}: {one_half_ignored}");

        let all_ignored = known_losses(words, tokens, [NO; 10]);
        assert_eq!(
            [metric::LOSS, metric::NORM, metric::STATE].map(|at| all_ignored.metrics[at]),
            [0.0; 3],
            "{words}"
        );
        assert!(
            all_ignored.gradients.values().flat_map(|gradient| &gradient.values).all(|&value| value == 0.0)
        );
    }
}

/// Every rank's copy of each shard, by the weight's name and the shard's first row.
type HeldShards = BTreeMap<(String, u64), Vec<Vec<f32>>>;

/// Three steps from the seed's weights, with an evaluation before each if the recipe has one. Also gives the metrics.
fn three_steps(recipe: Recipe) -> (HeldShards, Vec<Vec<f32>>) {
    check(&recipe);
    let text = |shift: u32| {
        let tokens: Vec<u32> = (0..recipe.batch as u32).map(|at| (at * at + shift) % 19).collect();
        Text::of(tokens.chunks(recipe.seq_len as usize))
    };
    let all = job(Backend::Cpu, recipe.mesh().world()).run(|rank| {
        with_program(rank, &recipe, &InitialState::Fresh, |executor, lowered| {
            let mut metrics = Vec::new();
            for step in 0..3 {
                if let Some(evaluation) = &lowered.evaluation {
                    text(10 + step).step(executor, evaluation.routine, &evaluation.feeds)?;
                }
                metrics.push(text(step).step(executor, RoutineId::MAIN, &lowered.feeds)?);
            }
            let mut own = Vec::new();
            for parameter in &lowered.parameters {
                let key = (parameter.weight.name.clone(), parameter.region.first_row);
                own.push((key, decode(DType::F32, &executor.read(parameter.master)?)));
            }
            Ok((rank.all_gather_value(&own)?, metrics))
        })
    });
    let (ranks, metrics) = all.unwrap().unwrap();
    let mut shards = HeldShards::new();
    ranks.into_iter().flatten().for_each(|(key, values)| shards.entry(key).or_default().push(values));
    (shards, metrics)
}

#[test]
fn a_tied_embedding_stays_one_weight_across_stages() {
    let model = decoder(json!({"tie_word_embeddings": true, "initializer_range": 0.3}));
    let (alone, _) = three_steps(recipe(model, "", 4, 5));
    let (spread, _) = three_steps(recipe(model, "pp=2 dp=2 microbatches=2", 4, 5));
    assert_eq!(spread[&(EMBEDDING.into(), 0)].len(), 4);
    for (key, copies) in &spread {
        assert!(copies.iter().all(|copy| *copy == copies[0]), "{key:?}");
        assert!(copies[0].iter().zip(&alone[key][0]).all(|(a, b)| (a - b).abs() < 1e-5), "{key:?}");
    }
}

#[test]
fn an_evaluation_between_steps_changes_no_bit() {
    let model =
        decoder(json!({"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.5}));
    for words in ["", "tp=2 sp pp=2 dp=2 ep=2 microbatches=2"] {
        let optimizer = Optimizer { warmup: 5, ..Optimizer::new(OptimizerKind::Adamw, 0.1) };
        let plain = Recipe { optimizer, ..recipe(model, words, 4, 6) };
        let (shards, metrics) = three_steps(plain);
        // As in transformers, a uniform load gives the coefficient times top-k.
        assert!((metrics[0][metric::BALANCE] - 1.0).abs() < 1e-6, "{metrics:?}");
        assert!(
            (shards, metrics) == three_steps(Recipe { purpose: Purpose::TrainAndEvaluate, ..plain }),
            "{words}"
        );
    }
}

#[test]
fn both_forms_of_ropes_settings_give_the_same_logits() {
    let scaling = json!({"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256});
    let with = |more| merged(scaling.clone(), more);
    let logits = |rope: Value| {
        let model = decoder(merged(json!({"head_dim": 8, "initializer_range": 0.3}), rope));
        let recipe = Recipe { purpose: Purpose::Generate, ..recipe(model, "", 1, 5) };
        let logits = std::sync::OnceLock::new();
        on_ranks(Backend::Cpu, 1, |rank| {
            with_program(rank, &recipe, &InitialState::Fresh, |executor, lowered| {
                Text { logits_row: 4, ..Text::of([&[5, 4, 3, 2, 1][..]]) }.step(
                    executor,
                    RoutineId::MAIN,
                    &lowered.feeds,
                )?;
                logits.set(executor.read(lowered.logits.unwrap())?).unwrap();
                Ok(())
            })
        });
        logits.into_inner().unwrap()
    };
    let new =
        logits(json!({"rope_parameters": with(json!({"rope_type": "llama3", "rope_theta": 500000.0}))}));
    assert_eq!(
        new,
        logits(json!({"rope_theta": 500000, "rope_scaling": with(json!({"rope_type": "llama3"}))}))
    );
    assert_eq!(new, logits(json!({"rope_theta": 500000, "rope_scaling": with(json!({"type": "llama3"}))})));
    assert_ne!(new, logits(json!({"rope_theta": 500000})));
    assert_ne!(new, logits(json!({"rope_scaling": with(json!({"rope_type": "llama3"}))})));
}
