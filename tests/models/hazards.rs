//! Inputs on which other frameworks have computed a wrong gradient.

use crate::support::{agrees, recipe};
use warpweave::launch::Backend;
use warpweave::model::metric;
use warpweave::tools::verify::{MatrixF64, TestStep};

everywhere!(every_token_goes_to_expert_0);

const SMALL: &str = "--d-model 6 --hidden 8";

/// Two ranks with an expert each, whose router sends a token to expert 0 if its first element is positive.
pub fn two_experts() -> TestStep {
    let line = "--model moe --bare --layers 1 --experts 2 --top-k 1 --dp 2 --ep 2 --batch 8 --optimizer sgd";
    let mut case = TestStep::random(recipe(&format!("{line} {SMALL}")));
    let router = MatrixF64::from_fn(2, 6, |expert, col| if col == 0 { [1.0, -1.0][expert] } else { 0.0 });
    case.weights.insert("layers.0.router.weight".into(), router);
    case
}

fn every_token_goes_to_expert_0(backend: Backend) {
    let mut case = two_experts();
    case.inputs = case.inputs.map(f64::abs);
    let Some(observed) = agrees(backend, "two ranks", &case) else { return };
    assert_eq!(observed.expert_load, [1.0, 0.0]);
    for (name, gradient) in &observed.gradients {
        assert_eq!(gradient.values.iter().all(|&value| value == 0.0), name.contains("experts.1."), "{name}");
    }
}

#[test]
fn equal_scores_go_to_the_lowest_experts() {
    let mut case = TestStep::random(recipe(&format!("--model moe --layers 1 --experts 4 --batch 5 {SMALL}")));
    case.weights.get_mut("layers.0.router.weight").unwrap().values.fill(0.0);
    assert_eq!(agrees(Backend::Cpu, "a router of zeros", &case).unwrap().choices, [[[0, 1]; 5]]);
}

#[test]
fn the_gradient_is_the_same_at_tp_1_2_and_4() {
    for block in ["mlp", "swiglu", "moe"] {
        for layout in ["--tp 1", "--tp 2", "--tp 4", "--tp 2 --sp", "--tp 4 --sp"] {
            let line = format!("--model {block} --layers 2 --batch 8 --optimizer sgd {SMALL} {layout}");
            agrees(Backend::Cpu, &line, &TestStep::random(recipe(&line)));
        }
    }
}

/// A bare MLP whose weights and outputs are 0, so that the output's gradient is -2 / count times the targets.
pub fn zero_mlp(flags: &str) -> TestStep {
    let mut case = TestStep::random(recipe(&format!("--model mlp --bare --optimizer sgd {flags}")));
    case.weights.values_mut().for_each(|weight| weight.values.fill(0.0));
    case
}

#[test]
fn bf16_gradients_of_256_1_and_1_add_up_to_258() {
    for layout in ["--dp 3", "--microbatches 3", "--tp 3 --sp"] {
        let mut case =
            zero_mlp(&format!("--layers 1 --d-model 2 --hidden 3 --batch 3 --dtype bf16 {layout}"));
        case.targets = case.targets.like(|row, _| [-768.0, -3.0, -3.0][row]);
        // gelu(16) is 16, so the weight's gradient is 16 times the bias's.
        case.weights.get_mut("layers.0.up_proj.bias").unwrap().values.fill(16.0);
        let gradients = agrees(Backend::Cpu, layout, &case).unwrap().gradients;
        assert_eq!(gradients["layers.0.down_proj.bias"].values, [258.0; 2], "{layout}");
        assert_eq!(gradients["layers.0.down_proj.weight"].values, [16.0 * 258.0; 6], "{layout}");
    }
}

#[test]
fn a_sharded_norm_of_3_and_a_replicated_norm_of_4_are_a_global_norm_of_5() {
    let mut case = zero_mlp("--layers 2 --d-model 1 --hidden 2 --batch 1 --tp 2 --pp 2 --clip 1");
    case.targets.values = vec![-2.0];
    // The last bias, which both ranks hold, has the gradient 4. At gelu's slope of 1/2, this weight gives the
    // sharded bias before it the gradient (1.8, 2.4). All others are 0.
    case.weights.get_mut("layers.1.down_proj.weight").unwrap().values = vec![0.9f32.into(), 1.2f32.into()];
    let norm = agrees(Backend::Cpu, "tp 2, pp 2", &case).unwrap().metrics[metric::NORM];
    assert!((norm - 5.0).abs() < 1e-6, "{norm}");
}

#[test]
fn four_stages_give_the_one_stage_gradient_under_every_schedule() {
    for schedule in ["gpipe", "1f1b", "interleaved"] {
        for microbatches in [1, 2, 3, 5] {
            let layout = format!("--pp 4 --schedule {schedule} --microbatches {microbatches}");
            let line = format!("--model swiglu --layers 8 --batch 11 {SMALL} {layout}");
            agrees(Backend::Cpu, &line, &TestStep::random(recipe(&line)));
        }
    }
}

#[test]
fn uneven_splits_of_the_batch_are_weighted_by_their_tokens() {
    for block in ["mlp", "moe --balance 0.5"] {
        for layout in ["--batch 8 --microbatches 3", "--batch 7 --dp 2", "--batch 7 --tp 2 --sp"] {
            let line = format!("--model {block} --layers 2 {SMALL} {layout}");
            agrees(Backend::Cpu, &line, &TestStep::random(recipe(&line)));
        }
    }
}
