//! Several steps of the command against the float64 model and a float64 optimiser.

use crate::fixtures::{WorkDir, assert_near_largest, load, npy, safetensors};
use crate::hazards::two_experts;
use crate::ranks::{flags, turn};
use crate::support::recipe;
use safetensors::tensor::Dtype;
use std::collections::BTreeMap;
use warpweave::launch::Backend;
use warpweave::model::{Optimizer, OptimizerKind};
use warpweave::tools::verify::{MatrixF64, TestStep};

everywhere!(adamw_with_warm_up_decay_and_clipping_follows_float64);

fn learning_rate(optimizer: &Optimizer, step: u64) -> f64 {
    let Optimizer { warmup, decay_steps, .. } = *optimizer;
    let factor = if step < warmup {
        (step + 1) as f64 / warmup as f64
    } else if decay_steps == 0 {
        1.0
    } else {
        (1.0 + (std::f64::consts::PI * (step - warmup).min(decay_steps) as f64 / decay_steps as f64).cos())
            / 2.0
    };
    f64::from(optimizer.learning_rate) * factor
}

/// Trains the case's weights on its tokens, which repeat. Gives each step's loss, balance loss, norm and learning rate.
fn train_in_float64(case: &mut TestStep, batch: usize, steps: u64) -> Vec<[f64; 4]> {
    let optimizer = case.recipe.optimizer;
    let [beta1, beta2] = optimizer.betas.map(f64::from);
    let mut moments = BTreeMap::<(String, usize), [f64; 2]>::new();
    case.expert_load = case.expert_load.like(|_, _| 1.0 / case.expert_load.cols as f64);
    let step = |step: u64| {
        let rows = |all: &MatrixF64| {
            MatrixF64::from_fn(batch, all.cols, |row, col| {
                all.at((step as usize * batch + row) % all.rows, col)
            })
        };
        let reference = case.reference().step(&rows(&case.inputs), &rows(&case.targets));
        let norm = reference.norm();
        let learning_rate = learning_rate(&optimizer, step);
        let scale = optimizer.clip.map_or(1.0, |clip| (f64::from(clip) / (norm + 1e-6)).min(1.0));
        for (name, weight) in &mut case.weights {
            for (index, value) in weight.values.iter_mut().enumerate() {
                let gradient = scale * reference.gradients[name].values[index];
                if optimizer.kind == OptimizerKind::Sgd {
                    *value -= learning_rate * gradient;
                    continue;
                }
                let [mean, square] = moments.entry((name.clone(), index)).or_default();
                *mean = beta1 * *mean + (1.0 - beta1) * gradient;
                *square = beta2 * *square + (1.0 - beta2) * gradient * gradient;
                let [first, second] = [beta1, beta2].map(|beta| 1.0 - beta.powi(step as i32 + 1));
                *value *= 1.0 - learning_rate * f64::from(optimizer.weight_decay);
                *value -= learning_rate * (*mean / first)
                    / ((*square / second).sqrt() + f64::from(optimizer.epsilon));
            }
        }
        case.expert_load = reference.expert_load;
        [reference.loss, reference.balance, norm, learning_rate]
    };
    (0..steps).map(step).collect()
}

/// Runs `line` from the case's weights on its tokens, and compares the metrics and the weights' changes.
fn follows_float64(backend: Backend, line: &str, mut case: TestStep, steps: u64) -> (WorkDir, Vec<[f64; 4]>) {
    let _turn = turn(backend);
    let dir = WorkDir::new();
    let weights = case.recipe.weights();
    let values: Vec<_> = weights.iter().map(|weight| case.weights[&weight.name].to_f32()).collect();
    let tensors = weights.iter().zip(&values);
    dir.put(
        "first",
        safetensors(
            tensors
                .map(|(w, values)| (&w.name[..], Dtype::F32, w.dimensions(), bytemuck::cast_slice(values))),
        ),
    );
    for (name, rows) in [("x.npy", &case.inputs), ("y.npy", &case.targets)] {
        dir.put(name, npy("<f8", &[rows.rows, rows.cols], bytemuck::cast_slice(&rows.values)));
    }
    dir.train(&format!(
        "{line} --init first --data x.npy --targets y.npy --steps {steps} --save out {}",
        flags(backend)
    ));

    case.recipe = recipe(line);
    let batch = case.recipe.batch as usize;
    let expected = train_in_float64(&mut case, batch, steps);
    for (at, column) in ["loss", "balance_loss", "grad_norm", "lr"].into_iter().enumerate() {
        let actual = dir.column("out", column);
        let expected = expected.iter().map(|row| row[at]).collect::<Vec<_>>();
        assert_near_largest(
            &format!("{line}: {actual:?} for {expected:?}: {column}"),
            &actual,
            &expected,
            1e-5,
        );
    }
    let export = load(&dir.path("out/model.safetensors"));
    for (weight, first) in weights.iter().zip(&values) {
        let actual: Vec<f32> =
            export[&weight.name].1.iter().zip(first).map(|(now, first)| now - first).collect();
        let expected =
            case.weights[&weight.name].values.iter().zip(first).map(|(now, &first)| now - f64::from(first));
        assert_near_largest(
            &format!("{line}: the change in {}", weight.name),
            &actual,
            &expected.collect::<Vec<_>>(),
            3e-4,
        );
    }
    (dir, expected)
}

/// 29 tokens, so that a batch of 12 runs over their end.
fn case(line: &str) -> TestStep {
    TestStep::random(warpweave::model::Recipe { batch: 29, ..recipe(line) })
}

fn adamw_with_warm_up_decay_and_clipping_follows_float64(backend: Backend) {
    let line = "--model moe --experts 4 --balance 0.3 --layers 2 --d-model 9 --hidden 7 --batch 12 --pp 2 --dp 2 --ep 2 \
                --microbatches 2 --lr 0.02 --lr-warmup 3 --lr-decay-steps 4 --clip 2 --betas 0.8,0.9 \
                --adam-eps 1e-4 --weight-decay 0.3";
    let (_, steps) = follows_float64(backend, line, case(line), 9);
    assert!(steps.iter().any(|step| step[2] > 2.0) && steps.iter().any(|step| step[2] < 2.0), "{steps:?}");
}

#[test]
fn each_optimiser_follows_float64_on_other_layouts() {
    for flags in [
        "mlp --tp 2 --dp 2 --optimizer sgd --lr 0.1",
        "mlp --dp 3 --shard-optimizer --optimizer sgd --lr 0.1",
        "swiglu --tp 2 --sp --dp 3 --shard-optimizer --recompute full --lr 0.01 --adam-eps 1e-4 --clip 0.25",
        "mlp --tp 2 --sp --lr 0.01 --adam-eps 1e-4",
        "swiglu --tp 2 --pp 2 --optimizer sgd --lr 0.5 --clip 0.25 --lr-decay-steps 8",
        "moe --experts 3 --top-k 1 --balance 0.5 --dp 2 --optimizer sgd --lr 0.2 --lr-warmup 2",
    ] {
        let line = format!("--model {flags} --layers 2 --d-model 9 --hidden 7 --batch 12");
        follows_float64(Backend::Cpu, &line, case(&line), 5);
    }
}

#[test]
fn an_expert_that_had_four_tokens_and_then_has_none_is_left_exactly_as_it_was() {
    let line = "--model moe --bare --layers 1 --experts 2 --top-k 1 --dp 2 --ep 2 --batch 8 --optimizer sgd \
                --d-model 6 --hidden 8 --lr 0.1";
    let [first, second] = [1, 2].map(|steps| {
        let mut case = two_experts();
        let sign = |row: usize| if row < 8 && row % 2 == 1 { -1.0 } else { 1.0 };
        case.inputs =
            MatrixF64::from_fn(
                16,
                6,
                |row, col| if col == 0 { sign(row) } else { case.inputs.at(row % 8, col) },
            );
        load(
            &follows_float64(Backend::Cpu, line, TestStep { targets: case.inputs.clone(), ..case }, steps)
                .0
                .path("out/checkpoint.safetensors"),
        )
    });
    assert_eq!([&first["expert_shares"].1, &second["expert_shares"].1], [&[0.5, 0.5], &[1.0, 0.0]]);
    for name in first.keys() {
        assert_eq!(first[name] == second[name], name.contains("experts.1."), "{name}");
    }
}
