//! The `runtime train` command, as a user meets it.

use crate::ranks::{NCCL, PEER, flags, is_refused, runtime, succeeds, turn};
use warpweave::launch::Backend;

everywhere!(two_runs_give_the_same_bits_with_or_without_a_graph);

#[test]
fn the_readmes_command_prints_a_table() {
    let table = succeeds(&mut runtime("train --pp-microbatches 8 --device cpu --cycles 2"));
    for part in [
        "4 threads on the CPU",
        "pp, f32, batch 64 in 8 microbatches",
        "loss         1.02",
        "step time",
        "passed",
    ] {
        assert!(table.contains(part), "{table}");
    }
    assert!(
        table.lines().any(|line| line.split_whitespace().eq(["forward", "Send", "16", "524288"])),
        "{table}"
    );
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let cases = [
        ("--batch 0", "--batch is 0"),
        ("--d-model 0", "--d-model is 0"),
        ("--hidden 0", "--hidden is 0"),
        ("--pp-microbatches 0", "--microbatches is 0"),
        ("--cycles 0", "--cycles is 0"),
        ("--batch 18446744073709551615", "too large"),
        ("--batch 18446744073709551616", "too large"),
        ("--d-model 1000000000 --hidden 1000000000", "fits in no memory"),
        ("--d-model 1000000 --hidden 1000000", "do not fit in memory"),
        ("--mode ep_skewed --batch 1000000000", "do not fit in memory"),
        ("--pp-microbatches 65", "more than the 64 tokens"),
        ("--mode pp --batch 2", "more than the 2 tokens"),
        ("--mode pp --batch 8 --microbatches 3", "2 of its tokens would be dropped"),
        ("--mode ep_balanced --batch 7", "a token would be dropped"),
        ("--mode tp_sp --batch 7", "a token would be dropped"),
        ("--hidden 7", "--hidden 7 is odd"),
        ("--timeout 0", "must be a number from"),
        ("--output-dir /proc/results", "/proc/results cannot be written to"),
        ("--save /proc", "/proc cannot be written to"),
        ("--device cpu --transport peer", "need a GPU"),
    ];
    for (arguments, cause) in cases {
        is_refused(&mut runtime(&format!("train {arguments}")), cause);
    }
}

#[test]
fn what_is_asked_for_and_absent_is_an_error() {
    for arguments in ["train --device cuda", "train --transport peer"] {
        is_refused(runtime(arguments).env("CUDA_VISIBLE_DEVICES", ""), "a GPU was asked for");
    }
    is_refused(
        runtime("train --transport nccl").env("WARPWEAVE_NCCL", "/missing/libnccl.so.2"),
        "NCCL cannot be loaded",
    );
}

#[test]
fn the_smallest_sizes_train() {
    for arguments in
        ["--batch 1 --hidden 2", "--mode pp --batch 4 --hidden 1", "--mode ep_balanced --batch 2"]
    {
        for dtype in ["f32", "bf16"] {
            assert!(
                succeeds(&mut runtime(&format!(
                    "train --device cpu --d-model 1 --dtype {dtype} {arguments}"
                )))
                .contains("passed")
            );
        }
    }
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    succeeds(runtime("train --device cpu --d-model 8 --hidden 8").stdout(writer));
}

fn two_runs_give_the_same_bits_with_or_without_a_graph(backend: Backend) {
    let _turn = turn(backend);
    let models =
        ["--mode tp_sp --dtype bf16 --batch 48", "--mode pp --batch 12", "--mode ep_skewed --dtype bf16"];
    for model in &models[..if backend == NCCL { 1 } else { 3 }] {
        let weights = |extra: &str| {
            let folder = tempfile::tempdir().unwrap();
            succeeds(
                runtime(&format!("train {model} --warmup 1 --cycles 2 {extra} {} --save", flags(backend)))
                    .arg(folder.path()),
            );
            std::fs::read(folder.path().join("model.safetensors")).unwrap()
        };
        assert!(weights("") == weights("--profile-capture"), "{model}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_is_chosen_by_default_and_its_memory_is_checked() {
    let _turn = turn(PEER);
    assert!(!succeeds(&mut runtime("train --pp-microbatches 8")).contains("on the CPU"));
    is_refused(&mut runtime("train --batch 100000000"), "do not fit in memory");
}
