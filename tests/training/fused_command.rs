//! `runtime fused`: its shapes, its refusals and what it prints.

use crate::ranks::{is_refused, runtime, shown_on_a_terminal, succeeds};
use clap::ValueEnum;
use serde_json::{Value, json};
use std::process::Command;
use tempfile::TempDir;
use warpweave::tools::fused::{ExpertShape, FusedCase, FusedStep, LinearShape, Scenario, SetUp};
use warpweave::tools::row::Row;

const QUICK: &str = "--device cpu --num-rounds 1 --num-warmup-iters 0 --num-bench-iters 1";

/// A Llama with three KV groups, each of two query heads of width 16.
fn small_config() -> Value {
    json!({"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 200,
        "vocab_size": 256, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16})
}

fn small_config_with(changes: Value) -> Value {
    let mut config = small_config();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

/// A folder that has only a `config.json`.
fn folder_with(config: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// What a short run on the CPU prints.
fn printed(config: &Value, arguments: &str) -> String {
    let folder = folder_with(config);
    succeeds(runtime(&format!("fused {arguments} {QUICK}")).current_dir(&folder))
}

#[test]
fn the_command_runs_scaled_down_on_the_cpu_and_says_so() {
    let folder = tempfile::tempdir().unwrap();
    for (step, sizes) in [("ag", "Sizes: (2x32)x(3x256)x512"), ("rs", "Sizes: (2x32)x(1x512)x256")] {
        let flags = format!(
            "fused llama_70B_MHA {step} --world-size 2 --device cpu --num-rounds 2 --num-bench-iters 1 --profile --output-dir"
        );
        let output = runtime(&flags).arg(folder.path()).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{text}");
        for part in [
            "scaled down",
            sizes,
            "\nfused = ",
            "nccl_reference = skipped; it needs a GPU",
            "bits are those of the unfused",
        ] {
            assert!(text.contains(part), "{text}");
        }
        let trace: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.path().join("fusion_trace_1.json")).unwrap())
                .unwrap();
        assert_eq!(trace["traceEvents"].as_array().unwrap().len(), 2 * 4);
        assert_eq!(csv::Reader::from_path(folder.path().join("fused.csv")).unwrap().records().count(), 10);
    }
    for flags in ["--world-size 3", "--world-size 0", "--num-rounds 0", "--set-up pcie --device cpu"] {
        assert_eq!(
            runtime(&format!("fused llama_07B_FFN ag {flags}")).output().unwrap().status.code(),
            Some(2),
            "{flags}"
        );
    }
}

#[test]
fn sizes_from_flags_run_as_given_and_reach_the_csv() {
    let folder = tempfile::tempdir().unwrap();
    let sizes = "--world-size 3 --tokens 15 --in-features 24 --out-features 40";
    for (step, weights) in [("ag --weights 4", 4), ("ag", 1), ("rs", 1)] {
        let line = format!("fused linear {step} {sizes} {QUICK} --output-dir .");
        let text = succeeds(runtime(&line).current_dir(&folder));
        assert!(text.contains(&format!("set-up: cpu\nSizes: (3x5)x({weights}x40)x24\n")), "{text}");
        assert!(text.contains("bits are those of the unfused"), "{text}");
        let table = std::fs::read_to_string(folder.path().join("fused.csv")).unwrap();
        let columns = "scenario,step,world_size,set_up,method,mean_ms,stdev_ms,hidden,note,device,transport,\
            times_meaningful,tokens,in_features,out_features,weights,experts,top_k,skewed\nlinear,";
        assert!(
            table.starts_with(columns) && table.ends_with(&format!(",15,24,40,{weights},,,\n")),
            "{table}"
        );
    }
}

#[test]
fn a_config_gives_the_shapes_of_the_rank_with_the_largest_shards() {
    for (arguments, sizes) in [
        // Of two ranks, the first has two KV groups: four query heads, two key heads and two value heads.
        ("attention ag --tp 2", "(2x24)x(1x128)x64"),
        ("attention rs --tp 2", "(2x24)x(1x64)x64"),
        // Of four ranks, the first has a whole group. Of six, each has one query head and a copy of its KV head.
        ("attention ag --tp 4", "(4x12)x(1x64)x64"),
        ("attention rs --world-size 4", "(4x12)x(1x64)x32"),
        ("attention ag --tp 6", "(6x8)x(1x48)x64"),
        // The 200 hidden units are dealt out in eights.
        ("mlp ag --tp 2", "(2x24)x(2x104)x64"),
        ("mlp rs --tp 3", "(3x16)x(1x64)x72"),
    ] {
        let text =
            printed(&small_config(), &format!("{arguments} --model config.json --seq-len 16 --batch 3"));
        assert!(text.contains(&format!("Sizes: {sizes}\n")), "{arguments}: {text}");
    }
}

#[test]
fn a_model_with_experts_gives_its_attention_and_any_layer_that_has_an_mlp() {
    let config =
        small_config_with(json!({"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32, "mlp_only_layers": [1]}));
    for (arguments, sizes) in [("attention ag", "(2x8)x(1x128)x64"), ("mlp ag", "(2x8)x(2x104)x64")] {
        let text = printed(&config, &format!("{arguments} --model . --seq-len 16 --tp 2"));
        assert!(text.contains(&format!("Sizes: {sizes}\n")), "{arguments}: {text}");
    }
}

#[test]
fn experts_take_their_sizes_from_a_config_or_from_flags() {
    let folder = folder_with(&small_config_with(json!({"model_type": "mixtral", "num_local_experts": 8})));
    let model = "--model . --seq-len 48 --ep 4";
    let flags = "--world-size 3 --tokens 15 --in-features 24 --out-features 40 --experts 6 --top-k 1";
    for (arguments, sizes, columns) in [
        (
            format!("mlp dispatch {model}"),
            "(4x12)x(2x200)x64, top 2 of 8 experts, balanced",
            "48,64,200,2,8,2,0",
        ),
        (
            format!("mlp combine {model} --skewed"),
            "(4x12)x(1x64)x200, top 2 of 8 experts, skewed",
            "48,200,64,1,8,2,1",
        ),
        (
            format!("linear dispatch {flags} --weights 3 --skewed"),
            "(3x5)x(3x40)x24, top 1 of 6",
            "15,24,40,3,6,1,1",
        ),
        (format!("linear combine {flags}"), "(3x5)x(1x40)x24, top 1 of 6", "15,24,40,1,6,1,0"),
    ] {
        let text =
            succeeds(runtime(&format!("fused {arguments} {QUICK} --output-dir .")).current_dir(&folder));
        assert!(
            text.contains(&format!("Sizes: {sizes}")) && text.contains("bits are those of the unfused"),
            "{text}"
        );
        let table = std::fs::read_to_string(folder.path().join("fused.csv")).unwrap();
        assert!(table.ends_with(&format!(",{columns}\n")), "{table}");
    }
}

#[test]
fn a_skewed_load_crosses_the_link_for_the_busiest_rank() {
    // Mixtral's experts, one on each rank. A balanced rank gets an eighth of the other seven's 16,384 rows.
    let rows_received = |skewed| {
        let experts = Some(ExpertShape { experts: 8, top_k: 2, skewed });
        let shape =
            LinearShape { experts, ..LinearShape::of_block(FusedStep::Dispatch, 8 * 8192, [4096, 14336], 2) };
        FusedCase::of_shape(shape, FusedStep::Dispatch, SetUp::Modelled, 8).unwrap().bytes() / (2 * 4096)
    };
    assert!((7 * 2048..7 * 2100).contains(&rows_received(false)));
    assert_eq!(rows_received(true), 4 * 7 * 2048);
}

#[test]
fn a_large_model_is_scaled_down_on_the_cpu_and_its_real_sizes_are_named() {
    let llama_3_8b = small_config_with(json!({"num_hidden_layers": 32, "hidden_size": 4096, "head_dim": 128,
        "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}));
    let text = printed(&llama_3_8b, "attention ag --model config.json --seq-len 8192");
    let sizes = "scaled down\nSizes: (8x16)x(1x48)x256\nOn a GPU they would be (8x1024)x(1x768)x4096.\n";
    assert!(text.contains(sizes), "{text}");
}

#[test]
fn every_scenario_runs_in_every_set_up_and_is_scaled_down_once_for_the_cpu() {
    for &scenario in Scenario::value_variants() {
        for (step, world) in
            [2, 4, 8, 16].into_iter().flat_map(|world| [(FusedStep::Ag, world), (FusedStep::Rs, world)])
        {
            for &set_up in SetUp::value_variants() {
                let case = FusedCase::new(scenario, step, set_up, world).unwrap();
                let [n, k] = [case.n, case.k].map(|side| (side / 16).next_multiple_of(8));
                assert_eq!(case.scaled_for_cpu(), FusedCase { rows: case.rows / 64, n, k, ..case });
            }
        }
    }
}

#[test]
fn times_on_the_cpu_are_marked_as_meaningless_and_hide_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let line = format!("fused llama_70B_MHA ag --world-size 2 {QUICK} --output-dir .");
    let output = runtime(&line).current_dir(&folder).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("\nThe times are meaningless: ") && !text.contains("% of the"), "{text}");
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let rows = Row::from_csv(std::fs::File::open(folder.path().join("fused.csv")).unwrap()).unwrap();
    assert_eq!(rows.iter().filter(|row| !row.text("mean_ms").is_empty()).count(), 4);
    assert!(rows.iter().all(|row| row.text("times_meaningful") == "0" && row.text("hidden").is_empty()));
}

#[test]
fn a_terminal_gets_a_bar() {
    let command = runtime(&format!("fused llama_70B_MHA ag --world-size 2 {QUICK}"));
    let shown = shown_on_a_terminal(command, Command::stderr);
    assert!(shown.contains("timing ") && shown.contains("/4 "), "{shown}");
}

#[test]
fn shapes_that_cannot_run_and_flags_that_would_be_ignored_are_refused_with_their_cause() {
    let folder = folder_with(&small_config());
    let mixtral = json!({"model_type": "mixtral", "num_local_experts": 4});
    for (name, changes) in [("experts.json", mixtral), ("odd.json", json!({"intermediate_size": 100}))] {
        std::fs::write(folder.path().join(name), small_config_with(changes).to_string()).unwrap();
    }
    let widths = "--in-features 8 --out-features 8";
    let model = "--model config.json --seq-len 16";
    for (arguments, cause) in [
        (format!("linear ag {widths}"), "`linear` needs --tokens"),
        ("linear ag --tokens 8 --in-features 8".into(), "`linear` needs --out-features"),
        (format!("linear ag --tokens 0 {widths}"), "no tokens"),
        (format!("linear ag --tokens 12 {widths}"), "12 tokens do not divide among 8 ranks"),
        (format!("linear ag --tokens {} {widths}", 1u64 << 63), "the limit is 4194304 on each"),
        (format!("linear ag --tokens 8 {widths} --world-size 1"), "--world-size 1 is not between 2 and 16"),
        (format!("linear ag --tokens 17 {widths} --world-size 17"), "--world-size 17 is not between"),
        ("linear ag --tokens 8 --in-features 12 --out-features 8".into(), "12 input features"),
        ("linear rs --tokens 8 --in-features 8 --out-features 0".into(), "0 output features"),
        ("linear rs --tokens 8 --in-features 8 --out-features 2097152".into(), "the limit is 1048576"),
        (format!("linear ag --tokens 8 {widths} --weights 5"), "1 to 4 weights, and not 5"),
        (format!("linear ag --tokens 8 {widths} --weights 0"), "1 to 4 weights, and not 0"),
        (format!("linear rs --tokens 8 {widths} --weights 2"), "takes 1 weight, and not 2"),
        (format!("linear rs --tokens 8 {widths} --set-up pcie"), "a multiple of 512"),
        (
            "linear ag --tokens 16777216 --in-features 768 --out-features 8 --set-up modelled".into(),
            "344064 flags",
        ),
        (format!("linear ag --tokens 8 {widths} --batch 2"), "--batch is only for `attention` and `mlp`"),
        (format!("llama_07B_MHA ag {model}"), "--model is only for `attention` and `mlp`"),
        ("llama_07B_MHA ag --tokens 8".into(), "--tokens is only for `linear`"),
        (format!("mlp ag {model} --weights 2"), "--weights is only for `linear`"),
        ("mlp ag --seq-len 16".into(), "`mlp` needs --model"),
        ("attention ag --model config.json".into(), "`attention` needs --seq-len"),
        ("mlp ag --model swiglu --seq-len 16".into(), "--model swiglu is a stack"),
        ("mlp ag --model ./absent.json --seq-len 16".into(), "absent.json"),
        (format!("mlp ag {model} --batch 0"), "--batch"),
        (format!("mlp ag {model} --batch {}", u64::MAX), "is too large"),
        (format!("mlp ag {model} --tp 0"), "--world-size 0 is not between"),
        (format!("mlp ag {model} --tp 3"), "16 tokens do not divide among 3 ranks"),
        (format!("mlp ag {model} --tp 8"), "too many ranks for a model with 6 query heads"),
        ("mlp ag --model experts.json --seq-len 16 --tp 2".into(), "every layer has experts"),
        (format!("mlp dispatch {model} --ep 2"), "the model has no experts"),
        ("attention combine --model experts.json --seq-len 16 --ep 2".into(), "attention has no experts"),
        ("mlp dispatch --model experts.json --seq-len 16".into(), "4 experts do not divide among 8 ranks"),
        ("mlp combine --model experts.json --seq-len 16 --ep 2 --skewed".into(), "more than all tokens"),
        ("llama_07B_FFN dispatch".into(), "xformers' scenarios have no experts"),
        ("llama_07B_FFN ag --skewed".into(), "--skewed is only for `dispatch` and `combine`"),
        (format!("linear rs --tokens 8 {widths} --experts 8"), "--experts is only for `dispatch`"),
        (format!("linear dispatch --tokens 8 {widths} --experts 8"), "`dispatch` needs --top-k"),
        (format!("linear dispatch --tokens 8 {widths} --experts 0 --top-k 1"), "there are 0 experts"),
        (format!("linear combine --tokens 8 {widths} --experts 8 --top-k 9"), "9 of 8 experts cannot"),
        ("mlp rs --model odd.json --seq-len 16 --tp 2".into(), "50 input features"),
    ] {
        is_refused(runtime(&format!("fused {arguments} --device cpu")).current_dir(&folder), cause);
    }
}
