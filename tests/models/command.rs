//! `runtime train --model` and `runtime verify`, as a user meets them.

use crate::fixtures::{WorkDir, assert_near_largest, npy};
use crate::ranks::{PEER, flags, is_refused, shown_on_a_terminal, succeeds, turn};
use std::process::{Command, Stdio};
use std::time::Duration;
use warpweave::launch::Backend;

const SMALL: &str = "--layers 2 --d-model 16 --hidden 32";

fn learns_the_teacher_alike_on_any_layout(backend: Backend) {
    let _turn = turn(backend);
    for (block, layout) in
        [("mlp", "--tp 2 --dp 2"), ("swiglu", "--tp 2 --sp --pp 2"), ("moe", "--dp 4 --ep 2")]
    {
        let dir = WorkDir::new();
        let run = format!("--model {block} {SMALL} --lr 0.01");
        dir.train(&format!("{run} --steps 5 --output-dir alone"));
        dir.train(&format!(
            "{run} --steps 200 --output-dir out {layout} --microbatches 2 {}",
            flags(backend)
        ));
        let losses = dir.column("out", "loss");
        assert_near_largest(block, &losses[..5], &dir.column("alone", "loss"), 1e-4);
        assert!(losses[199] < 0.7 * losses[0], "{block}: {} after {}", losses[199], losses[0]);
    }
}

#[test]
fn with_no_data_a_model_learns_the_teacher_alike_on_any_layout() {
    learns_the_teacher_alike_on_any_layout(Backend::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn a_model_learns_the_teacher_on_the_gpu_as_on_the_cpu() {
    learns_the_teacher_alike_on_any_layout(PEER);
}

#[test]
fn a_pipe_gets_plain_lines_and_the_metrics_have_their_columns() {
    let dir = WorkDir::new();
    let printed =
        dir.train(&format!("--model swiglu {SMALL} --pp 2 --pp-microbatches 4 --steps 3 --save out"));
    for part in ["2 threads on the CPU", "in 4 microbatches", "step 3/3     loss ", " rows/s ", " TFLOP/s\n"]
    {
        assert!(printed.contains(part) && !printed.contains(['\r', '\x1b']), "{printed}");
    }
    let metrics = String::from_utf8(dir.read("out/metrics.csv")).unwrap();
    let columns = "step,loss,balance_loss,grad_norm,lr,step_ms,rows_per_second,tflops,device,transport\n1,";
    assert!(metrics.starts_with(columns) && metrics.ends_with(",cpu,threads\n"), "{metrics}");
    let [ms, rows, tflops] = ["step_ms", "rows_per_second", "tflops"].map(|name| dir.column("out", name)[2]);
    assert_near_largest("rows", &[rows * ms / 1e3], &[64.0], 1e-5);
    assert_near_largest("flops", &[tflops * 1e12 / rows], &[6.0 * 2.0 * 3.0 * 16.0 * 32.0], 1e-5);
}

#[test]
fn a_single_rank_on_the_cpu_claims_no_count_of_threads() {
    let printed = WorkDir::new().train(&format!("--model mlp {SMALL} --steps 1"));
    assert!(printed.contains("running on   the CPU ("), "{printed}");
}

#[test]
fn a_run_says_when_its_learning_rate_runs_out_before_its_steps() {
    let dir = WorkDir::new();
    let run = format!("--model mlp {SMALL} --lr-warmup 2 --lr-decay-steps 3");
    assert!(!dir.train(&format!("{run} --steps 5")).contains("note"));
    assert!(
        dir.train(&format!("{run} --steps 6 --output-dir out"))
            .contains("the learning rate is 0 after step 5")
    );
    let learning_rates = dir.column("out", "lr");
    assert!(learning_rates[4] > 0.0 && learning_rates[5] == 0.0, "{learning_rates:?}");
}

#[test]
fn a_terminal_gets_a_bar() {
    let dir = WorkDir::new();
    let command = dir.command(&format!("train --model mlp {SMALL} --steps 5"));
    let shown = shown_on_a_terminal(command, Command::stdout);
    assert!(["step 5/5 █", "loss", "rows/s", "TFLOP/s"].iter().all(|part| shown.contains(part)), "{shown}");
}

#[test]
fn verify_takes_trains_flags_and_names_the_worst_tensor() {
    let dir = WorkDir::new();
    dir.put_data(50, 16);
    let run = format!("--model moe {SMALL} --tp 2 --sp --dp 2 --ep 2");
    let files = "--data x.npy --targets y.npy --steps 3 --save out";
    dir.train(&format!("{run} {files}"));
    for more in ["", "--dtype bf16", files, "--init out", &format!("{files} --resume out")] {
        let printed = succeeds(&mut dir.command(&format!("verify {run} {more}")));
        assert!(
            printed.contains("worst        layers.") && printed.contains("all 52 gradients agree"),
            "{printed}"
        );
    }
}

#[test]
fn verify_fails_where_f32_cannot_hold_the_gradient() {
    let dir = WorkDir::new();
    let huge = [1e30f32; 16];
    dir.put("x.npy", npy("<f4", &[1, 16], bytemuck::cast_slice(&huge)));
    for (flags, cause) in [
        ("--layers 1 --data x.npy --targets x.npy", "differs from the float64 model"),
        ("--layers 14 --batch 2", "unproved"),
    ] {
        let output = dir
            .command(&format!("verify --model swiglu --bare --d-model 16 --hidden 32 {flags}"))
            .output()
            .unwrap();
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}

#[test]
fn bad_flags_are_refused_with_their_cause() {
    let dir = WorkDir::new();
    for (flags, cause) in [
        ("mlp --layers 0", "--layers is 0"),
        ("mlp --layers 2 --pp 3", "--layers 2 is too few"),
        ("mlp --batch 3 --dp 2 --microbatches 2", "--batch 3 is too few"),
        ("mlp --ep 2 --dp 2", "--ep is only for"),
        ("mlp --top-k 2", "only for --model moe"),
        ("moe --dp 3 --ep 2", "does not divide"),
        ("moe --experts 2 --top-k 3", "--top-k 3 is more"),
        ("mlp --lr -1", "--lr is -1"),
        ("mlp --lr nan", "--lr is NaN"),
        ("mlp --clip 0", "--clip is 0"),
        ("mlp --betas 0.9", "two numbers"),
        ("mlp --optimizer sgd --weight-decay 0.1", "only for --optimizer adamw"),
        ("mlp --data x.npy", "--targets"),
        ("mlp --save-every 2", "--save"),
        ("mlp --d-model 1000000 --hidden 1000000", "do not fit in memory"),
        ("moe --d-model 1048576 --hidden 1048576 --experts 256 --layers 256", "do not fit in memory"),
        ("mlp --batch 1000000000", "do not fit in memory"),
        ("mlp --d-model 4 --hidden 4 --dp 5000 --batch 5000", "5000 ranks are too many for the CPU"),
    ] {
        for command in ["train", "verify"] {
            is_refused(&mut dir.command(&format!("{command} --model {flags}")), cause);
        }
    }
    dir.put("nan.npy", npy("<f4", &[3, 1], bytemuck::cast_slice(&[0.0, 1.0, f32::NAN])));
    for (line, cause) in [
        ("verify --model mlp --d-model 1 --data nan.npy --targets nan.npy", "row 2 of nan.npy is not finite"),
        ("train --model mlp --save nan.npy", "it is a file"),
        ("verify", "--model is missing"),
        ("train --tp 2", "--model"),
        ("train --mode pp --tp 2", "cannot be used with"),
        ("train --cycles 2 --steps 5", "cannot be used with"),
        ("train --model mlp --mode pp", "cannot be used with"),
        ("train --model mlp --save out --save-every 0", "--save-every is 0"),
        ("train --model mlp --save /proc", "/proc cannot be written to"),
    ] {
        is_refused(&mut dir.command(line), cause);
    }
}

/// A run's peak anonymous memory in KiB, which leaves out mapped files.
fn peak_memory(dir: &WorkDir, line: &str) -> u64 {
    let mut child = dir.command(line).stdout(Stdio::null()).spawn().unwrap();
    let mut peak = 0;
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let own = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.trim_end_matches("kB").trim().parse().ok());
        peak = peak.max(own.unwrap_or(0));
        std::thread::sleep(Duration::from_millis(1));
    }
    assert!(child.wait().unwrap().success() && peak > 0);
    peak
}

#[test]
fn ten_times_the_data_takes_no_more_memory_or_time_a_step() {
    let [(small_memory, small_ms), (large_memory, large_ms)] = [4_000, 40_000].map(|rows| {
        let dir = WorkDir::new();
        dir.put("x.npy", npy("<f4", &[rows, 256], bytemuck::cast_slice(&vec![0.5f32; rows * 256])));
        let run = "train --model mlp --layers 1 --d-model 256 --hidden 4 --batch 200 --steps 200";
        let memory = peak_memory(&dir, &format!("{run} --data x.npy --targets x.npy --output-dir out"));
        // Other work on the machine can only slow a step.
        (memory, dir.column("out", "step_ms").into_iter().fold(f64::INFINITY, f64::min))
    });
    assert!(large_memory < small_memory + 2048, "{small_memory} KiB, then {large_memory}");
    assert!(large_ms < 2.0 * small_ms, "{small_ms} ms, then {large_ms}");
}
