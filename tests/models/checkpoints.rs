//! Stopping, resuming, and saves that are cut short.

use crate::fixtures::{WorkDir, all_metadata, assert_near_largest, load, metadata};
use crate::ranks::{PEER, flags, is_refused, turn};
use crate::support::recipe;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use warpweave::launch::Backend;
use warpweave::train::Checkpoint;

everywhere!(a_signal_and_a_restart_give_the_same_bits_as_not_stopping);

const CHECKPOINT: &str = "out/checkpoint.safetensors";
const EXPERTS: &str = "--model moe --experts 4 --layers 2 --d-model 16 --hidden 24 --batch 20 --balance 0.3 \
                       --lr 0.01 --lr-warmup 2 --lr-decay-steps 100000 --clip 0.1";
const DATA: &str = "--data x.npy --targets y.npy";

/// All that a checkpoint holds, apart from the settings that a resumed run defaults to, such as the layout.
fn state(dir: &WorkDir, name: &str) -> (BTreeMap<String, String>, Vec<u8>) {
    let mut keys = all_metadata(&dir.path(name));
    keys.retain(|key, _| key != "run" && key != "header-checksum");
    let file = dir.read(name);
    let header_bytes = 8 + bytemuck::pod_read_unaligned::<u64>(&file[..8]) as usize;
    (keys, file[header_bytes..].into())
}

#[track_caller]
pub fn are_the_same(dir: &WorkDir, [a, b]: [&str; 2]) {
    for column in ["step", "loss", "balance_loss", "grad_norm", "lr"] {
        let left = dir.column(a, column);
        let right = dir.column(b, column);
        let first = left.iter().zip(&right).enumerate().find(|(_, (left, right))| left != right);
        assert!(left == right, "{column}: {} and {} rows, and first {first:?}", left.len(), right.len());
    }
    let [left, right] = [a, b].map(|folder| state(dir, &format!("{folder}/checkpoint.safetensors")));
    assert!(left == right, "{:?}\n{:?}", left.0, right.0);
    assert!(dir.read(&format!("{a}/model.safetensors")) == dir.read(&format!("{b}/model.safetensors")));
}

/// Checks that six steps of `run` give the same bits as three steps, a restart and three more.
fn restarts_to_the_bit(run: &str, d_model: usize) {
    let dir = WorkDir::new();
    dir.put_data(47, d_model);
    dir.train(&format!("{run} --steps 6 --save straight"));
    dir.train(&format!("{run} --steps 3 --save out"));
    dir.train(&format!("{run} --steps 6 --save out --resume out --save-every 2"));
    assert_eq!(dir.column("out", "step"), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    are_the_same(&dir, ["straight", "out"]);
}

#[test]
fn three_steps_a_restart_and_three_more_give_the_same_bits_as_six() {
    let dense = "--model mlp --layers 2 --d-model 16 --hidden 24 --batch 20";
    for run in [
        format!("{EXPERTS} --dtype bf16 --tp 2 --sp --dp 2 --ep 2 {DATA}"),
        format!("{EXPERTS} --pp 2 --microbatches 3"),
        format!("{dense} --dtype bf16 --optimizer sgd --lr 0.1 --dp 2 {DATA}"),
        format!("{dense} --dtype fp8 --tp 2 --sp {DATA}"),
    ] {
        restarts_to_the_bit(&run, 16);
    }
}

#[test]
fn a_checkpoint_moves_between_bf16_and_fp8() {
    let dir = WorkDir::new();
    let run = "--model swiglu --layers 2 --d-model 64 --hidden 72 --lr 0.003";
    dir.train(&format!("{run} --dtype bf16 --steps 60 --save straight"));
    dir.train(&format!("{run} --dtype bf16 --steps 20 --save out"));
    assert!(dir.train(&format!("{run} --dtype fp8 --steps 30 --save out --resume out")).contains(", fp8\n"));
    assert!(dir.train("--steps 40 --save out --resume out").contains(", fp8\n"));
    assert!(
        dir.train(&format!("{run} --dtype bf16 --steps 60 --save out --resume out")).contains(", bf16\n")
    );
    let [mixed, straight] = ["out", "straight"].map(|folder| dir.column(folder, "loss"));
    assert!(mixed[..20] == straight[..20] && mixed[20] != straight[20] && mixed[59] < 0.9 * mixed[19]);
    assert_near_largest("losses", &mixed[20..], &straight[20..], 0.01);
}

#[test]
fn fp8_is_refused_where_it_cannot_run_or_would_change_nothing() {
    let dir = WorkDir::new();
    for (flags, cause) in [
        ("--mode tp_ar", "--dtype fp8 needs --model"),
        ("--model moe", "--model moe has none"),
        ("--model mlp --d-model 20", "multiples of 8, and --d-model is 20"),
        ("--model mlp --hidden 16 --tp 3", "each of the 3 ranks of --tp"),
    ] {
        is_refused(&mut dir.command(&format!("train --dtype fp8 {flags}")), cause);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bf16_adamw_restarts_to_the_bit_on_the_gpu() {
    let _turn = turn(PEER);
    let sizes = "--layers 2 --d-model 256 --hidden 384 --batch 576";
    for layout in ["swiglu --tp 2 --sp --pp 2 --microbatches 3", "moe --experts 4 --dp 2 --ep 2"] {
        let run = format!("--model {layout} {sizes} --dtype bf16 --clip 0.1 {DATA} {}", flags(PEER));
        restarts_to_the_bit(&run, 256);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_restarts_to_the_bit_on_the_gpu() {
    let _turn = turn(PEER);
    let run = "--model swiglu --tp 2 --sp --layers 2 --d-model 576 --hidden 384 --batch 300 --dtype fp8";
    restarts_to_the_bit(&format!("{run} {DATA} {}", flags(PEER)), 576);
}

#[test]
fn a_checkpoint_resumes_under_any_other_layout() {
    for source in [DATA, ""] {
        let dir = WorkDir::new();
        let run = format!("{EXPERTS} --adam-eps 1e-4 {source}");
        dir.put_data(47, 16);
        dir.train(&format!("{run} --steps 6 --save straight"));
        dir.train(&format!("{run} --steps 2 --save out --tp 3 --pp 2 --microbatches 3"));
        let before = state(&dir, CHECKPOINT);
        dir.train(&format!("{run} --steps 2 --save out --resume out --tp 2 --sp --dp 4 --ep 2"));
        assert!(state(&dir, CHECKPOINT) == before);
        dir.train(&format!("{run} --steps 4 --save out --resume out --tp 2 --sp --dp 4 --ep 2"));
        dir.train(&format!("{run} --steps 6 --save out --resume out"));
        assert_near_largest("loss", &dir.column("out", "loss"), &dir.column("straight", "loss"), 1e-5);
        let resumed = load(&dir.path(CHECKPOINT));
        for (name, (_, expected)) in load(&dir.path("straight/checkpoint.safetensors")) {
            assert_near_largest(&name, &resumed[&name].1, &expected, 1e-4);
        }
    }
}

/// Starts a run, and returns once it has printed its first step.
pub fn running(mut command: Command) -> Child {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    let has_stepped = lines.any(|line| line.unwrap().starts_with("step"));
    assert!(has_stepped, "{command:?} ended with {}", child.wait().unwrap());
    child
}

fn a_signal_and_a_restart_give_the_same_bits_as_not_stopping(backend: Backend) {
    let _turn = turn(backend);
    let dir = WorkDir::new();
    let run = format!("{EXPERTS} --dtype bf16 --dp 2 --ep 2 {DATA} {}", flags(backend));
    dir.put_data(47, 16);
    let mut child = running(dir.command(&format!("train {run} --steps 100000 --save out")));
    // SAFETY: the child has not been waited for, so its id is still its own.
    unsafe { libc::kill(child.id() as libc::pid_t, libc::SIGTERM) };
    let status = child.wait().unwrap();
    assert!(status.success(), "{status}");
    let stopped: usize = metadata(&dir.path(CHECKPOINT), "step").parse().unwrap();
    assert!(stopped < 100000 && dir.column("out", "step").len() == stopped, "{stopped}");
    dir.train(&format!("{run} --steps {} --save out --resume out", stopped + 3));
    dir.train(&format!("{run} --steps {} --save straight", stopped + 3));
    are_the_same(&dir, ["straight", "out"]);
}

#[test]
fn a_kill_at_any_moment_of_a_save_leaves_a_checkpoint_that_opens() {
    let dir = WorkDir::new();
    let run = "--model swiglu --layers 2 --d-model 128 --hidden 256 --batch 2 --tp 2";
    dir.train(&format!("{run} --steps 1 --save out"));
    let partial = dir.path("out/checkpoint.safetensors.partial");
    let mut cut_short = 0;
    for part in 0..=12 {
        let _ = std::fs::remove_dir_all(&partial);
        let line = format!("train {run} --steps 100000 --save out --resume out --save-every 1");
        let mut child = running(dir.command(&line));
        let start = Instant::now();
        while !partial.exists() {
            assert!(start.elapsed() < Duration::from_secs(60), "no save began");
        }
        std::thread::sleep(Duration::from_micros(500) * part);
        child.kill().and_then(|()| child.wait()).unwrap();
        cut_short += usize::from(partial.exists());
        Checkpoint::open(&dir.path("out"), &recipe(run), None).unwrap();
    }
    assert!(cut_short > 0);
    let steps = metadata(&dir.path(CHECKPOINT), "step").parse::<u64>().unwrap() + 2;
    dir.train(&format!("{run} --steps {steps} --save out --resume out"));
    dir.train(&format!("{run} --steps {steps} --save straight"));
    are_the_same(&dir, ["straight", "out"]);
    assert!(!partial.exists());
}

#[track_caller]
pub fn fails(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(cause), "{}: {message}", output.status);
}

/// As if the disk were full once a file has this many bytes.
fn with_room_for(bytes: u64, mut command: Command) -> Command {
    // SAFETY: both calls are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: bytes, rlim_max: bytes });
            Ok(())
        })
    };
    command
}

#[test]
fn a_full_disk_is_an_error_and_the_previous_checkpoint_survives() {
    let dir = WorkDir::new();
    dir.train(&format!("{EXPERTS} --steps 2 --save out"));
    let before = dir.read(CHECKPOINT);
    let line = format!("train {EXPERTS} --dp 2 --steps 4 --save out --resume out");
    for room in [2000, before.len() / 2, before.len() - 1] {
        fails(
            &mut with_room_for(room as u64, dir.command(&line)),
            "checkpoint.safetensors cannot be written",
        );
        assert!(dir.read(CHECKPOINT) == before);
        let mut left = dir.path("out").read_dir().unwrap().map(|entry| entry.unwrap().path());
        assert!(!left.any(|path| path.extension().is_some_and(|extension| extension == "partial")));
    }
}

#[test]
fn a_run_that_cannot_write_its_metrics_saves_its_work_and_fails() {
    let dir = WorkDir::new();
    let line = "train --model mlp --layers 1 --d-model 2 --hidden 2 --dp 2 --steps 100000 --save out";
    fails(&mut with_room_for(4000, dir.command(line)), "metrics.csv cannot be written");
    assert!((20..200).contains(&metadata(&dir.path(CHECKPOINT), "step").parse::<u64>().unwrap()));
}

#[test]
fn a_step_that_is_not_finite_ends_the_run_and_leaves_the_last_good_checkpoint() {
    let dir = WorkDir::new();
    let run = format!("{EXPERTS} --pp 2 --dp 2 --ep 2 {DATA}");
    dir.put_data(200, 16);
    let mut file = dir.read("x.npy");
    let row_117 = file.len() - 4 * 16 * 83;
    file[row_117..][..4].copy_from_slice(&f32::INFINITY.to_le_bytes());
    dir.put("x.npy", file);
    let line = format!("train {run} --steps 9 --save out --save-every 2");
    fails(&mut dir.command(&line), "not finite at step 6, because row 117 of x.npy is not finite");
    dir.train(&format!("{run} --steps 4 --save straight"));
    assert!(state(&dir, CHECKPOINT) == state(&dir, "straight/checkpoint.safetensors"));
    assert!(!dir.path("out/model.safetensors").exists());
}

#[test]
fn an_update_that_overflows_is_not_saved() {
    let dir = WorkDir::new();
    let run = "--model mlp --layers 1 --d-model 4 --hidden 4 --save out";
    dir.train(&format!("{run} --steps 1"));
    let before = dir.read(CHECKPOINT);
    fails(
        &mut dir.command(&format!("train {run} --steps 2 --resume out --lr 1e30 --weight-decay 1e30")),
        "not finite",
    );
    assert!(dir.read(CHECKPOINT) == before);
}

#[test]
fn a_checkpoint_that_does_not_suit_is_refused_and_none_is_overwritten() {
    let dir = WorkDir::new();
    let model = "--model mlp --d-model 4 --hidden 4";
    dir.train(&format!("{model} --steps 3 --save out"));
    let before = dir.read(CHECKPOINT);
    let edited = |from: &[u8], to: &[u8]| {
        let at = before.windows(from.len()).position(|window| window == from).unwrap();
        [&before[..at], to, &before[at + from.len()..]].concat()
    };
    dir.put("newer", edited(b"checkpoint\":\"1\"", b"checkpoint\":\"2\""));
    dir.put("renamed", edited(b"up_proj.bias.exp_avg_sq", b"up_proj.bias.exp_avg_xx"));
    dir.put("stepless", edited(b"\"step\":\"3\"", b"\"step\":\"-\""));
    dir.put("cut", &before[..before.len() - 4]);
    for (flags, cause) in [
        ("--save out", "out already has a checkpoint"),
        ("--resume out --layers 3", "made with --layers 4, and this run has --layers 3"),
        ("--resume out --optimizer sgd", "made with --optimizer adamw"),
        ("--resume out --steps 2", "already at 3"),
        ("--resume absent", "absent/checkpoint.safetensors cannot be read"),
        ("--resume out/model.safetensors", "is not a checkpoint"),
        ("--resume newer", "has checkpoint format 2"),
        ("--resume renamed", "has no tensor layers.0.up_proj.bias.exp_avg_sq"),
        ("--resume stepless", "step is not a count"),
        ("--resume cut", "cut: it is truncated"),
    ] {
        is_refused(&mut dir.command(&format!("train {model} {flags}")), cause);
    }
    assert!(dir.read(CHECKPOINT) == before);
    let printed = dir.train(&format!("{model} --resume out --steps 4 --lr 0.5 --batch 8"));
    assert!(printed.contains("changed      lr 0.001 -> 0.5, batch 64 -> 8\n"), "{printed}");
}

#[test]
fn two_runs_cannot_save_to_one_folder() {
    let dir = WorkDir::new();
    let line = "train --model mlp --d-model 4 --hidden 4 --steps 100000000 --save out";
    let mut first = running(dir.command(line));
    let second = dir.command(line).output().unwrap();
    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(String::from_utf8_lossy(&second.stderr).contains("another run is saving to out"), "{second:?}");
}

#[test]
fn a_checkpoint_of_format_1_resumes() {
    let run = "--model moe --experts 2 --top-k 1 --layers 1 --d-model 4 --hidden 3 --batch 5 --balance 0.5 --lr 0.05";
    let dir = WorkDir::new();
    let fixture = include_bytes!("../data/checkpoint-1.safetensors");
    dir.put_data(7, 4);
    dir.put(CHECKPOINT, fixture);
    dir.train(&format!("{run} {DATA} --steps 3 --save out --resume out --dp 2 --ep 2"));
    // The saved checkpoint may add metadata, but must keep every key and value of the fixture.
    let original = dir.put("original", fixture);
    let keys = all_metadata(&dir.path(CHECKPOINT));
    assert!(load(&dir.path(CHECKPOINT)) == load(&original));
    assert!(all_metadata(&original).iter().all(|(key, value)| keys[key] == *value), "{keys:?}");
    dir.train(&format!("{run} {DATA} --steps 6 --save out --resume out --dp 2 --ep 2"));
    dir.train(&format!("{run} {DATA} --steps 6 --save straight"));
    assert_near_largest("loss", &dir.column("out", "loss"), &dir.column("straight", "loss")[3..], 1e-5);
}
