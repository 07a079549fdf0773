//! `runtime train` on a language model: its defaults, its held-out loss, and resuming it.

use crate::fixtures::{WorkDir, assert_near_largest, load, metadata};
use crate::ranks::{PEER, flags, is_refused, succeeds, turn};
use crate::support::*;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use warpweave::launch::Backend;

fn with_data() -> WorkDir {
    let dir = work_dir();
    dir.put("train.jsonl", sentences(0..60));
    dir.put("held.jsonl", sentences(60..67));
    dir
}

/// The rows of a folder's `eval.csv`: the step, the loss, the perplexity and the tokens.
fn evaluations(dir: &WorkDir, folder: &str) -> Vec<(u64, f64, f64, u64)> {
    let mut reader = csv::Reader::from_path(dir.path(folder).join("eval.csv")).unwrap();
    assert_eq!(reader.headers().unwrap(), vec!["step", "loss", "perplexity", "tokens"]);
    reader.deserialize().map(Result::unwrap).collect()
}

fn checkpoint_value(dir: &WorkDir, folder: &str, key: &str) -> String {
    metadata(&dir.path(folder).join("checkpoint.safetensors"), key)
}

#[test]
fn default_flags_take_one_epoch_and_lower_the_held_out_loss() {
    let dir = with_data();
    let printed = dir.train(&format!("{RANDOM} --data train.jsonl --eval-data held.jsonl --save base"));
    for words in [
        "sequences of 256, shuffled",
        "1 epoch",
        "learning rate 2e-3",
        "clipping at 1",
        "expected ",
        "tokens/s",
    ] {
        assert!(printed.contains(words), "{words}: {printed}");
    }
    let count = sequences(&dir, &["train.jsonl"], 256).unwrap().count();
    let learning_rates = dir.column("base", "lr");
    assert!(
        learning_rates.len() as u64 == count
            && learning_rates[0] == 2e-3
            && learning_rates[learning_rates.len() - 1] < 4e-4,
        "{learning_rates:?}"
    );
    assert!(learning_rates.iter().all(|&lr| lr > 0.0), "{learning_rates:?}");

    // The export is a model in its own right, with its tokenizer and its chat template.
    dir.put("chat.jsonl", conversation(&["the warp", "the weft"]).repeat(40));
    let printed = dir.train("--model base --data chat.jsonl train.jsonl --eval-data held.jsonl --save tuned");
    assert!(printed.contains("learning rate 1e-4"), "{printed}");
    let [base, tuned] = ["base", "tuned"].map(|folder| evaluations(&dir, folder));
    let last = |rows: &[(u64, f64, f64, u64)]| rows[rows.len() - 1].1;
    assert!(
        base[0].1 > last(&base) && last(&base) == tuned[0].1 && tuned[0].1 > last(&tuned),
        "{base:?} {tuned:?}"
    );
}

#[test]
fn the_loss_is_the_mean_over_all_targets_of_a_padded_step() {
    let dir = with_data();
    dir.train(&format!("{RANDOM} --data train.jsonl --lr 0.02 --save base"));
    // Most of the second replica's sequences are padding, so a mean of the replicas' means would be far off.
    let count = sequences(&dir, &["held.jsonl"], 16).unwrap().count();
    let run = format!(
        "--model base --data held.jsonl --eval-data held.jsonl --seq-len 16 --batch {}",
        2 * count - 2
    );
    dir.train(&format!("{run} --dp 2 --microbatches 3 --output-dir out"));
    let (_, loss, perplexity, tokens) = evaluations(&dir, "out")[0];
    assert_near_largest("loss", &dir.column("out", "loss"), &[loss], 1e-6);
    assert_eq!(
        tokens as usize,
        documents(&dir, &["held.jsonl"]).iter().map(|ids| ids.len() - 1).sum::<usize>()
    );

    for layout in ["", "--batch 3", "--tp 2 --sp --pp 2 --dp 2 --microbatches 2"] {
        let printed = succeeds(
            &mut dir.command(&format!("eval --model base --data held.jsonl --seq-len 16 --json {layout}")),
        );
        let result: serde_json::Value = serde_json::from_str(&printed).unwrap();
        let figures = ["loss", "perplexity"].map(|key| result[key].as_f64().unwrap());
        assert_near_largest(layout, &[figures[0], figures[1].ln()], &[loss, perplexity.ln()], 1e-6);
        assert_eq!(result["tokens"], tokens);
    }
}

fn runs_repeat_and_resume_to_the_bit(backend: Backend) {
    let _turn = turn(backend);
    let dir = with_data();
    let device = flags(backend);
    let run = format!(
        "{RANDOM} --data train.jsonl --seq-len 32 --batch 12 --tp 2 --dp 2 --microbatches 2 --seed 5 --lr 0.01 \
         --lr-warmup 2 --lr-decay-steps 12 {device}"
    );
    dir.train(&format!("{run} --steps 12 --save unbroken"));
    dir.train(&format!("{run} --steps 12 --save watched --eval-data held.jsonl --eval-every 5 --profile-capture --trace trace.json"));
    assert_eq!(Vec::from_iter(evaluations(&dir, "watched").iter().map(|row| row.0)), [0, 5, 10, 12]);
    assert!(String::from_utf8(dir.read("trace.json")).unwrap().contains("attention"));

    dir.train(&format!("{run} --steps 3 --save resumed --eval-data held.jsonl --eval-every 5"));
    dir.train(&format!("--model tiny/config.json --resume resumed --steps 7 {device}"));
    std::fs::remove_dir_all(dir.path("tiny")).unwrap();
    let printed = dir.train(&format!("--resume resumed --steps 12 {device}"));
    assert!(!printed.contains("changed") && printed.contains("tp 2 x pp 1 x dp 2"), "{printed}");
    assert_eq!(Vec::from_iter(evaluations(&dir, "resumed").iter().map(|row| row.0)), [0, 3, 5, 7, 10, 12]);
    for folder in ["watched", "resumed"] {
        let tensors = |folder| load(&dir.path(folder).join("checkpoint.safetensors"));
        assert!(tensors(folder) == tensors("unbroken"), "{folder}");
        assert_eq!(dir.column(folder, "loss"), dir.column("unbroken", "loss"), "{folder}");
    }
}

#[test]
fn runs_repeat_and_resume_to_the_bit_on_the_cpu() {
    runs_repeat_and_resume_to_the_bit(Backend::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn runs_repeat_and_resume_to_the_bit_on_a_gpu() {
    runs_repeat_and_resume_to_the_bit(PEER);
}

#[test]
fn a_run_that_a_signal_stops_resumes_with_no_flag_to_the_same_bits() {
    let dir = with_data();
    let run = format!("train {RANDOM} --data train.jsonl --seq-len 16 --batch 3 --epochs 6");
    succeeds(&mut dir.command(&format!("{run} --save unbroken")));
    let mut child = dir.command(&format!("{run} --save stopped")).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    lines.find(|line| line.starts_with("step 1/")).unwrap();
    // SAFETY: it only sends a signal, to a child that has not been waited for.
    unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
    assert!(lines.any(|line| line.starts_with("stopped")) && child.wait().unwrap().success());
    dir.train("--resume stopped");
    for file in ["model.safetensors", "checkpoint.safetensors"] {
        assert!(dir.read(&format!("stopped/{file}")) == dir.read(&format!("unbroken/{file}")), "{file}");
    }
}

#[test]
fn a_resumed_run_takes_the_same_data_under_another_layout() {
    let dir = with_data();
    let run = format!(
        "{RANDOM} --data train.jsonl --seq-len 32 --batch 12 --lr 0.01 --lr-warmup 0 --lr-decay-steps 0"
    );
    dir.train(&format!("{run} --steps 8 --save unbroken"));
    dir.train(&format!("{run} --steps 3 --tp 2 --sp --microbatches 6 --save resumed"));
    let printed = dir.train("--resume resumed --steps 8 --pp 2 --dp 3");
    assert!(printed.contains("tp 1 x pp 2 (1f1b) x dp 3"), "{printed}");
    assert_near_largest("loss", &dir.column("resumed", "loss"), &dir.column("unbroken", "loss"), 1e-5);
}

#[test]
fn more_epochs_go_on_after_the_padding_and_other_data_starts_at_its_beginning() {
    let dir = with_data();
    let [count, held_count] =
        ["train.jsonl", "held.jsonl"].map(|file| sequences(&dir, &[file], 32).unwrap().count());
    dir.train(&format!(
        "{RANDOM} --data train.jsonl --seq-len 32 --batch {} --save out --output-dir log",
        count - 1
    ));
    let progress =
        || ["step", "position"].map(|key| checkpoint_value(&dir, "out", key).parse::<u64>().unwrap());
    assert_eq!(progress(), [2, count]);
    dir.train("--resume out");
    assert_eq!(progress(), [2, count]);
    dir.train("--resume out --epochs 2");
    assert_eq!(progress(), [4, 2 * count]);
    assert_eq!(dir.column("log", "lr").iter().filter(|&&lr| lr > 0.0).count(), 4);
    assert!(
        dir.train("--resume out --data held.jsonl --epochs 1").contains("starts at the data's beginning")
    );
    assert_eq!(progress(), [5, held_count]);
}

#[test]
fn a_runs_settings_make_it_again_and_its_folder_gives_its_newest_weights() {
    let dir = with_data();
    dir.train(&format!(
        "{RANDOM} --data train.jsonl --eval-data held.jsonl --seq-len 16 --steps 3 --save out"
    ));
    dir.train("out/run.toml --save again");
    assert!(dir.read("again/checkpoint.safetensors") == dir.read("out/checkpoint.safetensors"));

    let stale = dir.read("out/model.safetensors");
    std::fs::rename(dir.path("train.jsonl"), dir.path("moved.jsonl")).unwrap();
    assert!(!dir.train("--resume out --steps 6 --data moved.jsonl").contains("beginning"));
    let line = "eval --model out --data held.jsonl --json";
    let newest = succeeds(&mut dir.command(line));
    dir.put("out/model.safetensors", stale);
    assert_eq!(succeeds(&mut dir.command(line)), newest);
    for line in [line, "generate --model out --prompt the --max-tokens 1"] {
        assert!(dir.notes(line).contains("out/checkpoint.safetensors at step 6"), "{line}");
    }

    dir.put("moved.jsonl", dir.text("moved.jsonl").replace("loom", "mool"));
    assert!(dir.train("--resume out --steps 7").contains("moved.jsonl is not the data that"));
}

#[test]
fn flags_that_do_not_apply_are_refused() {
    let dir = with_data();
    dir.put("one.npy", crate::fixtures::npy("|u1", &[3, 1], &[1, 2, 3]));
    dir.put("empty.txt", "");
    dir.train("--model mlp --d-model 2 --hidden 2 --steps 1 --save stack");
    let language = |flags: &str| format!("{RANDOM} --data train.jsonl {flags}");
    let for_stacks = [
        "--layers 4",
        "--d-model 512",
        "--hidden 8",
        "--bare",
        "--experts 2",
        "--top-k 1",
        "--norm-eps 1e-5",
        "--targets one.npy",
        "--init stack",
    ];
    for flag in for_stacks {
        is_refused(&mut dir.command(&format!("train {}", language(flag))), "only for --model mlp");
    }
    let for_text = [
        "--seq-len 8",
        "--epochs 1",
        "--no-shuffle",
        "--eval-data held.jsonl",
        "--eval-every 2",
        "--tokenizer tiny",
        "--chat-template tiny",
    ];
    for flag in for_text {
        is_refused(&mut dir.command(&format!("train --model mlp {flag}")), "only for a language model");
        for preset in ["", "--mode pp"] {
            is_refused(&mut dir.command(&format!("train {preset} {flag}")), flag.split(' ').next().unwrap());
        }
    }
    for (flags, cause) in [
        (language("--epochs 2 --steps 3"), "cannot be used with"),
        (language("--cycles 2"), "cannot be used with"),
        (language("--epochs 0"), "--epochs"),
        (language("--seq-len 0"), "--seq-len is 0"),
        (language("--batch 0"), "--batch is 0"),
        (language("--dp 0"), "--dp is 0"),
        (language("--microbatches 0"), "--microbatches is 0"),
        (language("--batch 9999999999999 --seq-len 9999999999999"), "too large"),
        (language("--batch 3 --dp 2 --microbatches 2"), "too few sequences"),
        (language("--balance 0.1"), "only for a model that has experts"),
        (language("--eval-every 2"), "needs --eval-data"),
        (language("--save-every 2"), "needs --save"),
        (language("--save tiny"), "which the export would replace"),
        (language("--chat-template held.jsonl"), "not a chat template"),
        (language("--resume stack"), "not a language model's"),
        ("--resume stack --seq-len 8".into(), "only for a language model"),
        (RANDOM.into(), "needs --data"),
        (format!("{RANDOM} --data empty.txt"), "is empty"),
        (format!("{RANDOM} --data one.npy"), "nothing to predict"),
        ("--model tiny/config.json --data train.jsonl".into(), "give --tokenizer"),
        ("--model tiny --data train.jsonl".into(), "model.safetensors"),
        ("--model swigloo".into(), "swigloo is no file or folder"),
        ("--model mlp --data one.npy one.npy --targets one.npy".into(), "--data is one file"),
    ] {
        is_refused(&mut dir.command(&format!("train {flags}")), cause);
    }
}
