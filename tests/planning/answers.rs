//! The command's answers, against closed-form expressions.

use crate::ranks::{is_refused, runtime, succeeds};
use serde_json::{Value, json};

const LARGE: &str = "swiglu --layers 32 --d-model 4096 --hidden 14336 --dtype bf16";

fn plan(flags: &str) -> Value {
    serde_json::from_str(&succeeds(&mut runtime(&format!("plan --json --model {flags}")))).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[track_caller]
fn assert_near(value: &Value, expected: f64, tolerance: f64) {
    assert!((number(value) / expected - 1.0).abs() <= tolerance, "{value}, and not {expected}");
}

#[test]
fn traffic_follows_from_the_sizes() {
    let plan =
        plan("swiglu --layers 6 --d-model 64 --hidden 256 --batch 960 --tp 2 --pp 3 --dp 4 --microbatches 5");
    let row = |group, ranks, collective, calls, bytes| json!({"group": group, "ranks": ranks, "collective": collective, "calls": calls, "bytes": bytes, "worst_bytes": bytes});
    // The middle stage has two layers, each with one bucket of sharded weights and one for its norm.
    let microbatch = 960 / 4 / 5 * 64 * 4;
    let layer = (3 * 64 * 256 / 2 + 64) * 4;
    let expected = [
        row("tp", 2, "AllReduce", 2 * 2 * 5, 2 * 2 * 5 * microbatch),
        row("pp", 3, "Send", 2 * 5, 2 * 5 * microbatch),
        row("dp", 4, "AllReduce", 2 * 2, 2 * layer),
    ];
    assert_eq!(plan["kinds"][1]["traffic"].as_array().unwrap()[..3], expected);
}

#[test]
fn state_is_18_bytes_a_weight_with_adamw_and_10_with_sgd() {
    let weights = f64::from(32 / 4 * 4096 * (3 * 14336 / 8 + 1));
    for (optimizer, bytes) in [("adamw", 18.0), ("sgd", 10.0)] {
        let plan = plan(&format!("{LARGE} --tp 8 --pp 4 --optimizer {optimizer}"));
        assert_near(&plan["kinds"][1]["memory"]["state_bytes"], bytes * weights, 1e-4);
    }
}

#[test]
fn a_first_stage_keeps_a_microbatch_for_each_stage_under_1f1b_and_all_under_gpipe() {
    let kept = |schedule: &str| {
        let plan = plan(&format!("{LARGE} --batch 65536 --pp 4 --microbatches 16 --schedule {schedule}"));
        number(&plan["kinds"][0]["memory"]["activation_bytes"])
    };
    assert_near(&json!(kept("gpipe") / kept("1f1b")), 16.0 / 4.0, 0.15);
}

/// Hardware whose memory and links are so fast that only GEMMs take time.
const IDEAL: &str = "--gpu-tflops 1 --gpu-bandwidth 1e6 --link-bandwidth 1e6 --network-bandwidth 1e6";

#[test]
fn with_free_links_time_is_arithmetic_and_the_bubble_is_the_fill_and_drain() {
    let flops = 6.0 * 65536.0 * 32.0 * 3.0 * 4096.0 * 14336.0;
    // For each microbatch a chunk runs three equal passes: forward, dgrad and wgrad. The next stage waits for all of
    // them but the wgrad of the chunk's first block, which is one of 8 blocks or of 4. A stage is idle for that time
    // once for each of the 3 other stages, and busy for 3 x microbatches x chunks passes.
    let bubble = |chunks: f64| {
        let idle = 3.0 * (3.0 - chunks / 8.0);
        idle / (idle + 3.0 * 8.0 * chunks)
    };
    for (layout, ranks, bubble) in [
        ("--tp 4 --sp --dp 4", 16.0, 0.0),
        ("--pp 4 --microbatches 8", 4.0, bubble(1.0)),
        ("--pp 4 --microbatches 8 --schedule gpipe", 4.0, bubble(1.0)),
        ("--pp 4 --microbatches 8 --schedule interleaved", 4.0, bubble(2.0)),
    ] {
        let plan = plan(&format!("{LARGE} --batch 65536 {layout} {IDEAL}"));
        assert_near(&plan["modelled_step_seconds"], flops / 1e12 / ranks / (1.0 - bubble), 0.02);
        assert!(
            (number(&plan["modelled_bubble"]) - bubble).abs() < 0.01,
            "{layout}: {}",
            plan["modelled_bubble"]
        );
    }
}

#[test]
fn the_bubble_is_all_that_the_busiest_stage_loses_and_includes_slow_messages() {
    let layout = format!("{LARGE} --batch 65536 --pp 4 --microbatches 8 --gpu-tflops 1 --gpu-bandwidth 1e6");
    let stage_seconds = 6.0 * 65536.0 * 8.0 * 3.0 * 4096.0 * 14336.0 / 1e12;
    let slow = plan(&format!("{layout} --link-bandwidth 0.005"));
    assert_near(&slow["modelled_bubble"], 1.0 - stage_seconds / number(&slow["modelled_step_seconds"]), 0.01);

    let messages = number(&slow["modelled_exposed_messages"]);
    assert!(messages > 0.1, "{messages}");
    assert_near(&slow["modelled_bubble"], number(&slow["modelled_schedule_bubble"]) + messages, 1e-9);
    let table = succeeds(&mut runtime(&format!("plan --model {layout} --link-bandwidth 0.005")));
    let line = format!("\nbubble       {:.1}% (modelled)\n", 100.0 * number(&slow["modelled_bubble"]));
    assert!(table.contains(&line), "{table}");
}

#[test]
fn a_group_takes_the_network_only_if_it_leaves_a_node() {
    let slow = "--gpu-tflops 1e6 --gpu-bandwidth 1e6 --link-bandwidth 1 --network-bandwidth 0.1";
    // An all-reduce among eight moves 2 x 7/8 of its bytes.
    let gigabytes = 1.75 * 4.0 * 32.0 * 3.0 * 4096.0 * 14336.0 / 1e9;
    for (gpus, bandwidth) in [(8, 1.0), (4, 0.4), (1, 0.1)] {
        let plan = plan(&format!("{LARGE} --dp 8 --gpus-per-node {gpus} {slow}"));
        assert_near(&plan["modelled_step_seconds"], gigabytes / bandwidth, 0.01);
    }
}

#[test]
fn one_rank_with_every_token_takes_as_long_as_its_whole_expert_group() {
    let sizes = "--d-model 2048 --hidden 8192 --batch 65536 --experts 16 --top-k 2 --dp 8 --ep 8";
    let experts = plan(&format!("moe {sizes} {IDEAL}"));
    assert_near(
        &experts["modelled_worst_step_seconds"],
        8.0 * number(&experts["modelled_step_seconds"]),
        0.02,
    );
    assert!(plan("mlp")["modelled_worst_step_seconds"].is_null());
}

#[test]
fn a_layout_that_does_not_fit_is_an_answer() {
    let peak = number(&plan(LARGE)["peak_bytes"]) / f64::from(1 << 30);
    for (gib, fits, text) in
        [(peak + 0.01, true, "fits         yes"), (peak - 0.01, false, "fits         NO")]
    {
        let flags = format!("{LARGE} --gpu-memory {gib}");
        assert_eq!(plan(&flags)["fits"], fits);
        let tables = succeeds(&mut runtime(&format!("plan --model {flags}")));
        assert!(tables.contains(text) && tables.contains("(modelled)"), "{tables}");
    }
    let ranking = plan(&format!("{LARGE} --gpus 2 --gpu-memory 8"));
    assert_eq!((&ranking["fits"], &ranking["layouts"]), (&json!(false), &json!([])));
}

#[test]
fn a_ranking_has_layouts_that_fit_in_order_with_flags_that_give_them_again() {
    let model = format!("{LARGE} --batch 262144 --gpu-memory 40");
    let ranking = plan(&format!("{model} --gpus 8"));
    let layouts = ranking["layouts"].as_array().unwrap();
    assert!(layouts.len() > 1 && (layouts.len() as f64) < number(&ranking["tried"]), "{ranking}");
    assert!(layouts.is_sorted_by_key(|plan| number(&plan["modelled_step_seconds"])));
    assert!(layouts.iter().all(|plan| plan["world"] == 8 && plan["peak_bytes"].as_u64() <= Some(40 << 30)));

    let table = succeeds(&mut runtime(&format!("plan --model {model} --gpus 8")));
    let flags = table.lines().find_map(|line| line.split_once("--tp")).unwrap().1;
    let mut again = plan(&format!("{model} --tp {flags}"));
    again.as_object_mut().unwrap().remove("checked_ranks");
    assert_eq!(again, layouts[0]);
}

#[test]
fn a_ranking_searches_microbatches_recomputation_and_schedules_unless_they_are_given() {
    let best = |flags: &str| plan(&format!("{LARGE} --batch 262144 --gpus 16 {flags}"))["layouts"][0].clone();
    let open = best("");
    for given in ["--microbatches 2", "--microbatches 32", "--schedule 1f1b"] {
        assert!(
            number(&open["modelled_step_seconds"]) <= number(&best(given)["modelled_step_seconds"]),
            "{given}"
        );
    }
    let fixed = best("--microbatches 8 --schedule gpipe --recompute selective")["layout"].clone();
    assert_eq!(
        json!([fixed["microbatches"], fixed["schedule"], fixed["recompute"]]),
        json!([8, "gpipe", "selective"])
    );
    assert_eq!(best("--microbatches 1 --gpu-memory 30")["layout"]["recompute"], "full");
}

#[test]
fn across_nodes_more_chunks_give_a_smaller_bubble_and_messages_move_beside_the_work() {
    let of_chunks = |mesh: &str, chunks: u32| {
        plan(&format!(
            "{LARGE} --batch 131072 --microbatches 16 --pp 4 {mesh} --schedule interleaved --chunks {chunks}"
        ))
    };
    for mesh in ["--gpus-per-node 1", "--tp 8 --sp"] {
        let bubbles = [2, 4, 8].map(|chunks| number(&of_chunks(mesh, chunks)["modelled_schedule_bubble"]));
        assert!(bubbles.is_sorted_by(|a, b| a > b), "{mesh}: {bubbles:?}");
    }
    // With no collective in a layer the messages hide behind the work, so the smaller bubble is also a shorter step.
    let plans = [2, 4, 8].map(|chunks| of_chunks("--gpus-per-node 1", chunks));
    for key in ["modelled_bubble", "modelled_step_seconds"] {
        let figures = plans.each_ref().map(|plan| number(&plan[key]));
        assert!(figures.is_sorted_by(|a, b| a > b), "{key}: {figures:?}");
    }
}

#[test]
fn four_replicas_with_four_times_the_batch_add_under_5_percent_to_a_step() {
    let step = |flags: &str| number(&plan(&format!("{LARGE} --tp 2 --sp {flags}"))["modelled_step_seconds"]);
    let alone = step("--batch 8192");
    for sharded in [false, true] {
        let four = step(&format!("--batch 32768 --dp 4 --shard-optimizer={sharded}"));
        assert!(four < 1.05 * alone, "{four} s, and {alone} s with one replica");
    }
}

#[test]
fn sp_keeps_no_gathered_input_and_a_pipeline_recomputes_one_block_at_a_time() {
    let kept = |flags: &str| {
        number(&plan(&format!("{LARGE} --batch 65536 {flags}"))["kinds"][0]["memory"]["activation_bytes"])
    };
    // A block keeps its input, its norm's output and three hidden matrices, each split eight ways.
    assert_near(
        &json!(kept("--tp 8 --sp")),
        32.0 * 65536.0 * 2.0 * (2.0 * 4096.0 + 3.0 * 14336.0) / 8.0,
        0.1,
    );
    // Two microbatches' inputs to 16 blocks, and one block's five hidden matrices with a few narrow ones.
    let row = 2.0 * 16.0 * 4096.0 + 5.0 * 14336.0 + 4.0 * 4096.0;
    assert_near(&json!(kept("--pp 2 --microbatches 8 --recompute full")), 8192.0 * 2.0 * row, 0.15);
}

#[test]
fn the_json_keys_are_those_of_the_manual() {
    fn check(value: &Value) {
        for (key, value) in value.as_object().into_iter().flatten() {
            assert!(include_str!("../../docs/planning.md").contains(&format!("`{key}`")), "{key}");
            value.as_array().map_or_else(|| check(value), |items| items.iter().for_each(check));
        }
    }
    let experts = plan("moe --dp 2 --ep 2");
    assert_eq!(experts["layout"]["schedule"], "1f1b");
    [experts, plan("moe --gpus 2")].iter().for_each(check);
}

#[test]
fn trains_command_line_is_planned_with_no_file_touched() {
    let folder = tempfile::tempdir().unwrap();
    let line = "plan --model mlp --steps 9 --data x.npy --targets y.npy --save run --device cuda --timeout 5";
    succeeds(runtime(line).current_dir(&folder));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn bad_flags_are_refused_with_their_cause() {
    for (flags, cause) in [
        ("", "--model is missing"),
        ("--model mlp --tp 2 --gpus 4", "is 2, and --gpus is 4"),
        ("--model mlp --gpus 0", "--gpus 0"),
        ("--model mlp --gpus 67", "no layout of 67 GPUs can run: --batch 64 is too few tokens"),
        ("--model mlp --gpus 4 --layers 0", "--layers is 0"),
        ("--model mlp --pp 5", "--layers 4 is too few"),
        ("--model mlp --gpu-memory 0", "--gpu-memory"),
        ("--model mlp --gpu-tflops nan", "--gpu-tflops"),
        ("--model mlp --link-bandwidth -1", "--link-bandwidth"),
        ("--model mlp --gpus-per-node 0", "--gpus-per-node"),
    ] {
        is_refused(&mut runtime(&format!("plan {flags}")), cause);
    }
}
