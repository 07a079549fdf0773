//! The presets against what PyTorch computed.

use crate::float64::{HostMatrix, assert_close, norm};
use crate::ranks::{flags, job, runtime, settings, turn};
use serde::Deserialize;
use std::collections::HashMap;
use std::path::Path;
use warpweave::launch::Backend;
use warpweave::program::kernels::{Pointwise, Sgd};
use warpweave::program::{Axis, DType, Epilogue, Function, Kernel, Mat, Op, Operation, Phase, Work};
use warpweave::tools::presets::Mode;
use warpweave::tools::presets::{Settings, Training};

everywhere!(the_seven_configurations_give_pytorchs_numbers);

const CONFIGURATIONS: [(&str, Mode, u64, u64); 7] = [
    ("tp_ar_b32", Mode::TpAr, 32, 1),
    ("tp_ar_b128", Mode::TpAr, 128, 1),
    ("tp_sp_b128", Mode::TpSp, 128, 1),
    ("pp_mb1", Mode::Pp, 64, 1),
    ("pp_mb8", Mode::Pp, 64, 8),
    ("ep_balanced", Mode::EpBalanced, 128, 1),
    ("ep_skewed", Mode::EpSkewed, 128, 1),
];

#[derive(Deserialize)]
struct Recorded {
    losses: Vec<f64>,
    operations: Vec<String>,
    state: HashMap<String, serde_json::Value>,
    weights: Vec<Shard>,
}

#[derive(Deserialize)]
struct Shard {
    shape: [u64; 2],
    first_initial: Vec<f64>,
    change_norm: f64,
    change_dot_initial: f64,
}

fn recorded(name: &str) -> Vec<Recorded> {
    let mut all: HashMap<String, Vec<Recorded>> =
        serde_json::from_str(include_str!("../data/pytorch.json")).unwrap();
    all.remove(name).unwrap()
}

/// How the trained weights differ from PyTorch's, if they do.
fn weight_mismatch(name: &str, settings: Settings, trained: &[Vec<f32>]) -> Option<String> {
    for (rank, recorded) in recorded(name).iter().enumerate() {
        let parameters = settings.preset.lower(rank, Backend::Cpu).parameters;
        assert_eq!(parameters.len(), recorded.weights.len());
        for (parameter, expected) in parameters.iter().zip(&recorded.weights) {
            let shard = |whole: &[f32]| {
                parameter
                    .region
                    .cut(whole, parameter.weight.cols())
                    .into_iter()
                    .map(f64::from)
                    .collect::<Vec<_>>()
            };
            let index = settings
                .preset
                .weights()
                .iter()
                .position(|weight| weight.name == parameter.weight.name)
                .unwrap();
            let initial = shard(&parameter.weight.initial(parameter.weight.whole()));
            let last = shard(&trained[index]);
            assert_eq!([parameter.master.mat.rows, parameter.master.mat.cols], expected.shape);
            assert_close("initial values", &initial[..4], &expected.first_initial, 0.0, 2e-8);

            let change = || last.iter().zip(&initial).map(|(last, initial)| last - initial);
            let size = norm(change());
            let dot = change().zip(&initial).map(|(change, initial)| change * initial).sum::<f64>();
            let agrees = (size / expected.change_norm - 1.0).abs() < 1e-3
                && (dot / expected.change_dot_initial - 1.0).abs() < 1e-2;
            if !agrees {
                return Some(format!(
                    "{name}, rank {rank}, {}: norm {size:e} and dot product {dot:e}",
                    parameter.weight.name
                ));
            }
        }
    }
    None
}

/// A file's rows, each cut to the columns that it must start with.
fn rows(folder: &Path, file: &str, rank: usize, columns: &str) -> Vec<Vec<String>> {
    let reader =
        csv::ReaderBuilder::new().has_headers(false).from_path(folder.join(format!("{file}_rank{rank}.csv")));
    let cut = |row: csv::Result<csv::StringRecord>| {
        row.unwrap().iter().take(columns.split(',').count()).map(String::from).collect()
    };
    let mut rows: Vec<Vec<String>> = reader.unwrap().records().map(cut).collect();
    assert_eq!(rows.remove(0).join(","), columns);
    rows
}

fn check_files(folder: &Path, name: &str, rank: usize, expected: &Recorded) {
    let iterations =
        rows(folder, "iterations", rank, "rank,config,mode,iteration,step_gpu_us,step_host_us,loss,correct");
    let column =
        |index: usize| iterations.iter().map(|row| row[index].parse().unwrap()).collect::<Vec<f64>>();
    assert_close(&format!("{name}, rank {rank}, losses"), &column(6), &expected.losses, 1e-5, 0.0);
    assert_eq!((column(3), column(7)), (vec![0., 1., 2., 3., 4., 5.], vec![1.0; 6]));
    assert!(column(4).iter().chain(&column(5)).all(|&time| time > 0.0));

    let operations =
        rows(folder, "operations", rank, "rank,config,iteration,phase,operation,group,payload_bytes,note");
    let wanted = (0..6)
        .flat_map(|step| expected.operations.iter().map(move |row| format!("{rank},{name},{step},{row}")));
    assert_eq!(
        operations.iter().map(|row| row[..7].join(",")).collect::<Vec<_>>(),
        wanted.collect::<Vec<_>>()
    );

    let state = std::fs::read(folder.join(format!("state_rank{rank}.json"))).unwrap();
    let state: serde_json::Value = serde_json::from_slice(&state).unwrap();
    for (key, value) in expected.state.iter().filter(|(key, _)| *key != "numeric_max_abs") {
        assert_eq!(&state[key], value, "{name}, rank {rank}, {key}");
    }
    assert!(
        (1e-9..2e-5).contains(&state["numeric_max_abs"].as_f64().unwrap()) && state["numeric_bound"] == 2e-5
    );

    if let Some(count) = state["microbatches"].as_u64() {
        let timeline = rows(folder, "timeline", rank, "rank,config,iteration,microbatch,phase,start_us");
        let [there, back] = if rank.is_multiple_of(2) {
            ["forward_send", "backward_recv"]
        } else {
            ["forward_recv", "backward_send"]
        };
        let step =
            (0..count).map(|m| format!("{m},{there}")).chain((0..count).rev().map(|m| format!("{m},{back}")));
        assert_eq!(
            timeline.iter().map(|row| row[3..5].join(",")).collect::<Vec<_>>(),
            vec![step.collect::<Vec<_>>(); 6].concat()
        );
        for (rows, step_us) in timeline.chunks(2 * count as usize).zip(column(4)) {
            let times: Vec<f64> = rows.iter().map(|row| row[5].parse().unwrap()).chain([step_us]).collect();
            assert!(times.is_sorted() && times[0] > 0.0, "{times:?}");
        }
    }
}

fn the_seven_configurations_give_pytorchs_numbers(backend: Backend) {
    let _turn = turn(backend);
    for (name, mode, batch, microbatches) in CONFIGURATIONS {
        let folder = tempfile::tempdir().unwrap();
        let settings = settings(mode, batch, microbatches);
        let sizes =
            format!("--mode {} --batch {batch} --microbatches {microbatches} --cycles 6", mode.name());
        let mut command = runtime(&format!("train --config {name} {sizes} --timeout 40 {}", flags(backend)));
        let output =
            command.arg("--output-dir").arg(folder.path()).arg("--save").arg(folder.path()).output().unwrap();
        assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
        recorded(name)
            .iter()
            .enumerate()
            .for_each(|(rank, expected)| check_files(folder.path(), name, rank, expected));

        let bytes = std::fs::read(folder.path().join("model.safetensors")).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let trained = settings.preset.weights().map(|weight| {
            let tensor = tensors.tensor(&weight.name).unwrap();
            assert_eq!(tensor.shape(), weight.dimensions());
            HostMatrix(Mat::dense(0, DType::F32, weight.rows(), weight.cols()), tensor.data())
                .values()
                .iter()
                .map(|&v| v as f32)
                .collect()
        });
        assert_eq!(weight_mismatch(name, settings, &trained), None);
    }
}

/// Trains `tp_ar_b32` with a fault in each op that `fault` finds, and returns what the checks and PyTorch say.
fn train_with(fault: impl Fn(usize, &mut Op) -> bool) -> (Option<String>, Option<String>) {
    let settings = settings(Mode::TpAr, 32, 1);
    let mut training = Training::new(settings, Backend::Cpu).unwrap();
    let mut faults = 0;
    for lowered in &mut training.ranks {
        let rank = lowered.program.rank;
        lowered
            .program
            .routines
            .iter_mut()
            .flat_map(|routine| &mut routine.ops)
            .for_each(|op| faults += usize::from(fault(rank, op)));
    }
    assert!(faults > 0);
    let outcome = job(Backend::Cpu, 4).run(|rank| training.run(rank)).unwrap().unwrap();
    (outcome.failure(), weight_mismatch("tp_ar_b32", settings, &outcome.weights))
}

fn scale_updates(op: &mut Op, factor: f32) -> bool {
    let Work::Kernel(Kernel::Sgd(Sgd { scale, .. })) = &mut op.work else { return false };
    *scale *= factor;
    true
}

/// Replaces an all-reduce by a copy.
fn skip_sum(op: &mut Op, phase: Phase, axis: Axis) -> bool {
    let Work::Collective(collective) = &op.work else { return false };
    let Operation::AllReduce { input, out } = collective.operation else { return false };
    let found = (op.tag.phase, collective.group.axis) == (phase, axis);
    if found {
        op.work = Work::Kernel(Kernel::Pointwise(Pointwise { input, epilogue: Epilogue::store(out) }));
    }
    found
}

#[test]
fn a_wrong_sign_or_scale_shows_in_the_weights() {
    for factor in [-1.0, 2.0, 1.005] {
        assert!(train_with(|_, op| scale_updates(op, factor)).1.is_some(), "{factor}");
    }
    assert_eq!(train_with(|_, op| scale_updates(op, 1.0)), (None, None));
}

#[test]
fn a_missing_collective_or_slope_in_the_backward_shows_in_the_weights() {
    assert!(train_with(|_, op| skip_sum(op, Phase::Backward, Axis::Tp)).1.is_some());
    let no_slope = |_, op: &mut Op| match &mut op.work {
        Work::Kernel(Kernel::Gemm(gemm)) if gemm.parts[0].1.function == Function::GeluBackward => {
            gemm.parts[0].1 = Epilogue::store(gemm.parts[0].1.out);
            true
        }
        _ => false,
    };
    assert!(train_with(no_slope).1.is_some());
}

#[test]
fn each_of_the_runs_own_checks_can_fail() {
    let verdict = |fault: &dyn Fn(usize, &mut Op) -> bool| train_with(fault).0.unwrap();
    assert!(verdict(&|_, op| skip_sum(op, Phase::Forward, Axis::Tp)).contains("from the unsharded model"));
    assert!(verdict(&|_, op| skip_sum(op, Phase::DpGradient, Axis::Dp)).contains("differ from its replica"));
    assert!(verdict(&|rank, op| rank == 3 && scale_updates(op, f32::NAN)).contains("not finite"));
}
