//! `runtime generate` and `runtime tokenize`, the choice of microbatches, and memory as the data grows.

use crate::fixtures::WorkDir;
use crate::ranks::{is_refused, runtime, succeeds};
use crate::support::*;
use std::process::{Command, Stdio};
use warpweave::launch::Backend;
use warpweave::model::{Parallelism, Recipe};
use warpweave::tools::plan::fewest_that_fit;
use warpweave::train::device_bytes;

fn tokenize(dir: &WorkDir, flags: &str) -> Command {
    let mut command = runtime(&format!("tokenize --model tiny {flags}"));
    command.current_dir(dir.path(""));
    command
}

#[test]
fn a_model_writes_what_it_has_learnt_and_stops_where_that_ends() {
    let dir = work_dir();
    dir.put(
        "data.jsonl",
        format!("{{\"text\": \"on the loom\"}}\n{}", conversation(&["q", "yes"])).repeat(8),
    );
    dir.put("turns.jinja", TEMPLATE.replace(':', ">"));
    dir.train(&format!(
        "{RANDOM} --data data.jsonl --chat-template turns.jinja --seq-len 26 --batch 4 --steps 150 --lr 0.02 --save out"
    ));
    assert_eq!(dir.read("out/chat_template.jinja"), dir.read("turns.jinja"));
    let generate = |flags: &str| succeeds(&mut dir.command(&format!("generate --model out {flags}")));
    assert_eq!(generate("--prompt on"), "on the loom\n");
    assert_eq!(generate("--prompt on --max-tokens 3"), "on the l\n");
    assert_eq!(generate("--prompt q --chat"), "yes\n");
    assert_eq!(generate("--prompt on --temperature 0.01"), "on the loom\n");
    let [first, again, other] =
        [1, 1, 2].map(|seed| generate(&format!("--prompt on --temperature 9 --max-tokens 8 --seed {seed}")));
    assert!(first == again && first != other, "{first} {again} {other}");
    for (flags, cause) in [
        ("--prompt a --temperature -1", "--temperature is -1"),
        ("--prompt a --max-tokens 0", "--max-tokens"),
        ("--prompt a --seed 1", "--temperature"),
        ("--prompt a --chat-template tiny", "only for --chat"),
        (&format!("--prompt {}", "a".repeat(256)), "reads at most 256"),
    ] {
        is_refused(&mut dir.command(&format!("generate --model out {flags}")), cause);
    }
}

#[test]
fn token_files_hold_the_documents_of_their_text() {
    let dir = work_dir();
    dir.put("text.jsonl", sentences(0..20));
    assert!(succeeds(&mut tokenize(&dir, "--data text.jsonl --out tokens/v1.0")).contains("in 20 documents"));
    assert_eq!(documents(&dir, &["tokens/v1.0.bin"]), documents(&dir, &["text.jsonl"]));
    is_refused(&mut tokenize(&dir, "--data text.jsonl --out tokens/v1.0"), "tokens/v1.0.bin exists");

    dir.put("chat.jsonl", sentences(0..2) + &conversation(&["q", "r"]));
    is_refused(
        &mut tokenize(&dir, "--data chat.jsonl --out tokens/chat"),
        "chat.jsonl, line 3: a token file cannot",
    );
    assert_eq!(dir.path("tokens").read_dir().unwrap().count(), 2);
}

#[test]
fn the_fewest_microbatches_that_fit_are_chosen() {
    #[derive(clap::Parser)]
    struct FlagsLine {
        #[command(flatten)]
        flags: warpweave::cli::ModelFlags,
    }
    let dir = work_dir();
    let model = dir.path("tiny");
    let line = ["runtime", "--model", model.to_str().unwrap(), "--batch", "22", "--dp", "2"];
    let recipe = <FlagsLine as clap::Parser>::parse_from(line).flags.recipe().unwrap();
    let bytes = |recipe: &Recipe| device_bytes(&recipe.lower(0).program, recipe.dtype, Backend::SharedGpu);
    let with =
        |microbatches| Recipe { parallelism: Parallelism { microbatches, ..recipe.parallelism }, ..recipe };
    // A replica has 11 sequences. Each of these counts makes its largest microbatch smaller than any lower count does.
    for count in [1, 2, 3, 4, 6, 11] {
        let memory = (bytes(&with(count)) as f64 * 1.02) as u64;
        assert_eq!(fewest_that_fit(&recipe, |recipe| bytes(recipe) <= memory), Some(count));
    }
    assert_eq!(fewest_that_fit(&recipe, |_| false), None);
}

/// A command's peak anonymous memory in KiB, which leaves out mapped files.
fn peak_memory(command: &mut Command) -> u64 {
    let mut child = command.env("RAYON_NUM_THREADS", "1").stdout(Stdio::null()).spawn().unwrap();
    let mut peak = 0;
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let own = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.trim_end_matches("kB").trim().parse().ok());
        peak = peak.max(own.unwrap_or(0));
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert!(child.wait().unwrap().success() && peak > 0);
    peak
}

#[test]
fn ten_times_the_data_takes_no_more_memory() {
    let [small, large] = [1, 10].map(|times| {
        let dir = work_dir();
        dir.put("data/one.txt", "a loom\n".repeat(80_000 * times));
        dir.put("data/many.jsonl", "{\"text\": \"a\"}\n".repeat(40_000 * times));
        peak_memory(&mut dir.command(&format!("train {RANDOM} --data data --seq-len 4 --batch 8 --steps 20")))
    });
    // The large run's tokens alone take 26 MiB, and a list of its sequences would take 13.
    assert!(large < small + 3072, "{small} KiB, then {large}");
}
