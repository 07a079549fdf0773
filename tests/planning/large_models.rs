//! Plans for the shapes of published models, with 64 sequences of 8,192 tokens.

use crate::ranks::{runtime, succeeds};
use serde_json::{Value, json};

/// A config with Llama 3's vocabulary and 8 KV heads.
pub fn llama(layers: u64, width: u64, heads: u64, hidden: u64) -> Value {
    json!({"model_type": "llama", "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden,
        "vocab_size": 128256, "num_attention_heads": heads, "num_key_value_heads": 8, "max_position_embeddings": 8192})
}

fn llama_3_8b() -> Value {
    llama(32, 4096, 32, 14336)
}

fn mixtral_8x7b() -> Value {
    let mut config = llama_3_8b();
    config["model_type"] = "mixtral".into();
    config["vocab_size"] = 32000.into();
    config["num_local_experts"] = 8.into();
    config["num_experts_per_tok"] = 2.into();
    config
}

fn tables(config: &Value, flags: &str) -> String {
    tables_at_any_size(config, &format!("--seq-len 8192 --batch 64 {flags}"))
}

fn tables_at_any_size(config: &Value, flags: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let line = format!("plan --model config.json {flags}");
    succeeds(runtime(&line).current_dir(&folder))
}

fn plan(config: &Value, flags: &str) -> Value {
    serde_json::from_str(&tables(config, &format!("{flags} --json"))).unwrap()
}

#[test]
fn a_ranking_finds_one_microbatch_where_two_need_more_memory() {
    let plan = |flags: &str| -> Value {
        let flags = format!("--seq-len 2048 --batch 2 --recompute none {flags} --json");
        serde_json::from_str(&tables_at_any_size(&llama_3_8b(), &flags)).unwrap()
    };
    let [one, two] =
        [1, 2].map(|count| plan(&format!("--microbatches {count}"))["peak_bytes"].as_f64().unwrap());
    assert!(one < two);
    let ranking = plan(&format!("--gpus 1 --gpu-memory {}", one.midpoint(two) / f64::from(1 << 30)));
    assert_eq!(ranking["layouts"][0]["layout"]["microbatches"], 1);
}

#[test]
fn llama_3_8b_fits_eight_gpus_with_dp_8_only_if_it_is_sharded() {
    let sharded = plan(&llama_3_8b(), "--dp 8");
    assert_eq!(sharded["fits"], true);
    assert_eq!(sharded["layout"]["recompute"], "full");
    let bytes_a_weight = sharded["kinds"][0]["memory"]["state_bytes"].as_f64().unwrap() / 8_030_261_248.0;
    assert!((bytes_a_weight - (6.0 + 12.0 / 8.0)).abs() < 1e-3, "{bytes_a_weight}");
    assert_eq!(plan(&llama_3_8b(), "--dp 8 --shard-optimizer=false")["fits"], false);
}

#[test]
fn mixtral_8x7b_fits_64_gpus_with_ep_8() {
    assert_eq!(plan(&mixtral_8x7b(), "--dp 64 --ep 8")["fits"], true);
}

#[test]
fn each_model_has_a_ranking_that_never_cuts_a_sequence() {
    for (config, gpus) in [(llama_3_8b(), 8), (llama(80, 8192, 64, 28672), 64), (mixtral_8x7b(), 64)] {
        let ranking = plan(&config, &format!("--gpus {gpus}"));
        assert_eq!(ranking["fits"], true);
        for layout in ranking["layouts"].as_array().unwrap().iter().map(|plan| &plan["layout"]) {
            assert!(
                layout["dp"].as_u64().unwrap() * layout["microbatches"].as_u64().unwrap() <= 64,
                "{layout}"
            );
        }
    }
}

#[test]
fn a_layout_that_does_not_fit_comes_with_flags_that_do() {
    for (flags, start) in [
        ("--dp 8 --recompute none --microbatches 1", "This layout would fit: --tp 1 --pp 1 --dp 8"),
        ("--dp 2", "This layout would fit: --tp 2 --sp --pp 1 --dp 1"),
        ("--dp 1", "On 2 such GPUs"),
    ] {
        let said = tables(&llama_3_8b(), flags);
        let advice = said.lines().last().unwrap();
        assert!(advice.starts_with(start), "{said}");
        assert_eq!(plan(&llama_3_8b(), advice.split_once(": ").unwrap().1)["fits"], true, "{advice}");
    }
}

#[test]
fn recomputation_trades_modelled_time_for_activations() {
    let [none, selective, full] = ["none", "selective", "full"].map(|level| {
        let plan = plan(&llama(28, 3072, 24, 8192), &format!("--microbatches 64 --recompute {level}"));
        [&plan["modelled_step_seconds"], &plan["kinds"][0]["memory"]["activation_bytes"]]
            .map(|x| x.as_f64().unwrap())
    });
    assert!(selective[0] < 1.05 * none[0] && selective[1] < 0.75 * none[1], "{selective:?}, {none:?}");
    assert!(full[0] < 1.35 * none[0] && full[1] < 0.25 * none[1], "{full:?}, {none:?}");
}
