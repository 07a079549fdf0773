//! `--init`, and the export.

use crate::fixtures::{WorkDir, load, random, safetensors};
use crate::ranks::is_refused;
use safetensors::tensor::Dtype;
use warpweave::program::DType;
use warpweave::values::{decode, encode};

const SIZES: &str = "--d-model 6 --hidden 5";
/// Hugging Face's name inside a layer, ours, and the shape.
const PARTS: [(&str, &str, &[usize]); 4] = [
    ("mlp.gate_proj.weight", "gate_proj.weight", &[5, 6]),
    ("mlp.up_proj.weight", "up_proj.weight", &[5, 6]),
    ("mlp.down_proj.weight", "down_proj.weight", &[6, 5]),
    ("post_attention_layernorm.weight", "norm.weight", &[6]),
];

fn bf16_values(layer: usize, part: usize) -> Vec<u8> {
    encode(DType::Bf16, &random((4 * layer + part) as u64, PARTS[part].2.iter().product()))
}

/// Three layers in `whole/` as one file, and in `sharded/` as a file for each kind of weight.
fn llama() -> WorkDir {
    let dir = WorkDir::new();
    let name = |layer, part: usize| format!("model.layers.{layer}.{}", PARTS[part].0);
    let all: Vec<_> = (0..12).map(|at| (at % 4, name(at / 4, at % 4), bf16_values(at / 4, at % 4))).collect();
    let file = |only: Option<usize>| {
        let taken = all.iter().filter(|(part, ..)| only.is_none_or(|only| only == *part));
        safetensors(
            taken.map(|(part, name, bytes)| (&name[..], Dtype::BF16, PARTS[*part].2.to_vec(), &bytes[..])),
        )
    };
    dir.put("whole/model.safetensors", file(None));
    dir.put("whole/config.json", "{\"hidden_act\": \"silu\"}");
    (0..4).for_each(|part| drop(dir.put(&format!("sharded/part-{part}.safetensors"), file(Some(part)))));
    let mut places: serde_json::Map<_, _> =
        all.iter().map(|(part, name, _)| (name.clone(), format!("part-{part}.safetensors").into())).collect();
    places.insert("lm_head.weight".into(), "never-downloaded.safetensors".into());
    let index = serde_json::json!({"metadata": {"total_size": 576}, "weight_map": places});
    dir.put("sharded/model.safetensors.index.json", index.to_string());
    dir
}

#[test]
fn llama_layers_load_under_their_own_names() {
    let dir = llama();
    let sources = ["whole", "whole/model.safetensors", "sharded", "sharded/model.safetensors.index.json"];
    for (run, source) in sources.into_iter().enumerate() {
        let model = format!("--model swiglu --layers 2 {SIZES} --tp 2 --pp 2");
        dir.train(&format!("{model} --init {source} --init-layer 1 --steps 0 --save {run}"));
        let export = load(&dir.path(&format!("{run}/model.safetensors")));
        assert_eq!(export.len(), 8);
        for (layer, (part, (_, ours, shape))) in
            [0, 1].into_iter().flat_map(|n| [n; 4].into_iter().zip(PARTS.into_iter().enumerate()))
        {
            let expected = (shape.to_vec(), decode(DType::Bf16, &bf16_values(layer + 1, part)));
            assert_eq!(export[&format!("layers.{layer}.{ours}")], expected, "{source}");
        }
    }
}

#[test]
fn initial_weights_and_an_export_loaded_again_do_not_depend_on_the_layout() {
    for (block, layout) in
        [("mlp", "--tp 3 --pp 2"), ("moe --experts 4", "--tp 2 --sp --dp 4 --ep 2 --dtype bf16")]
    {
        let dir = WorkDir::new();
        let model = format!("--model {block} --layers 2 {SIZES} --steps 0");
        dir.train(&format!("{model} --seed 5 --save alone"));
        dir.train(&format!("{model} --seed 5 {layout} --save sharded"));
        dir.train(&format!("{model} {layout} --init alone --save loaded"));
        dir.train(&format!("{model} --save other"));
        let [alone, sharded, loaded, other] = ["alone", "sharded", "loaded", "other"]
            .map(|folder| dir.read(&format!("{folder}/model.safetensors")));
        assert!(alone == sharded && alone == loaded && alone != other, "{block}");
    }
}

#[test]
fn weights_that_do_not_suit_the_model_are_refused() {
    let dir = llama();
    std::fs::remove_file(dir.path("sharded/part-3.safetensors")).unwrap();
    dir.put("config.json", "{\"hidden_size\": 6}");
    let ones = encode(DType::F32, &[1.0; 30]);
    let nans = encode(DType::F32, &[f32::NAN; 30]);
    let layer = |gate: &[u8], extra: Option<&'static str>| {
        let names = ["layers.0.gate_proj.weight", "layers.0.up_proj.weight", "layers.0.down_proj.weight"];
        let weights = (0..3)
            .map(|at| (names[at], Dtype::F32, PARTS[at].2.to_vec(), if at == 0 { gate } else { &ones }));
        safetensors(weights.chain(extra.map(|name| (name, Dtype::F32, vec![5], &ones[..20]))))
    };
    dir.put("biased", layer(&ones, Some("layers.0.up_proj.bias")));
    dir.put("shared", layer(&ones, Some("layers.0.mlp.shared_expert_gate.weight")));
    dir.put("gemma/model.safetensors", layer(&ones, None));
    dir.put("gemma/config.json", "{\"hidden_act\": \"gelu_pytorch_tanh\"}");
    dir.put("nans", layer(&nans, None));
    let cases = [
        ("swiglu --layers 4 --init whole", "model.layers.3.mlp.gate_proj.weight"),
        ("swiglu --layers 1 --init whole --init-layer 18446744073709551615", "--init-layer"),
        ("mlp --layers 1 --init whole", "model.layers.0.mlp.up_proj.bias"),
        ("swiglu --layers 1 --init sharded", "part-3.safetensors cannot be read"),
        ("swiglu --layers 1 --init config.json", "config.json is not the index"),
        ("swiglu --layers 1 --init .", "has neither model.safetensors nor"),
        ("swiglu --layers 1 --init whole --save whole", "whole already has a model.safetensors"),
        ("swiglu --layers 1 --bare --init biased", "biased has layers.0.up_proj.bias"),
        ("swiglu --layers 1 --bare --init shared", "shared has layers.0.mlp.shared_expert_gate.weight"),
        ("swiglu --layers 1 --bare --init gemma", "names the activation gelu_pytorch_tanh"),
        ("swiglu --layers 1 --init owner/model", "hf download owner/model"),
    ];
    for (flags, cause) in cases {
        is_refused(&mut dir.command(&format!("train {SIZES} --model {flags}")), cause);
    }
    is_refused(
        &mut dir.command("train --model swiglu --init whole"),
        "[5, 6], and the flags ask for [1024, 512]",
    );
    let line = format!("verify {SIZES} --model swiglu --layers 1 --bare --init nans");
    is_refused(&mut dir.command(&line), "nans:layers.0.gate_proj.weight has values that are not finite");
}
