//! The forms in which a Hugging Face folder may hold its weights, and those that are refused.

use crate::fixtures::Fixture;
use crate::support::merged;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::json;
use std::collections::BTreeMap;
use warpweave::Result;
use warpweave::model::arch::Architecture;
use warpweave::model::arch::decoder::{EMBEDDING, HEAD};
use warpweave::train::WeightSource;

type Tensors<'a> = BTreeMap<String, TensorView<'a>>;

/// The family's fixture, with its tensors changed.
fn edited(family: &'static str, change: impl FnOnce(&mut Tensors)) -> Fixture {
    let fixture = Fixture::new(family);
    let bytes = std::fs::read(fixture.path("model.safetensors")).unwrap();
    let mut tensors: Tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().collect();
    change(&mut tensors);
    safetensors::serialize_to_file(tensors, None, &fixture.path("model.safetensors")).unwrap();
    fixture
}

fn copy(tensors: &mut Tensors, from: &str, to: &str) {
    tensors.insert(to.into(), tensors[from].clone());
}

fn values(fixture: &Fixture) -> Result<Vec<Vec<f32>>> {
    let files = fixture.open();
    let initial = files.initial_state()?;
    files.decoder.weights(0).iter().map(|weight| initial.master(weight, weight.whole())).collect()
}

#[test]
fn other_forms_of_the_same_weights_are_taken() {
    let expected = values(&Fixture::new("llama")).unwrap();
    let forms: [fn(&mut Tensors); 4] = [
        |tensors| copy(tensors, EMBEDDING, HEAD),
        |tensors| {
            copy(tensors, EMBEDDING, HEAD);
            tensors.remove(EMBEDDING);
        },
        |tensors| copy(tensors, "model.norm.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        |tensors| {
            *tensors =
                tensors.iter().map(|(name, view)| (name["model.".len()..].into(), view.clone())).collect()
        },
    ];
    for (index, form) in forms.into_iter().enumerate() {
        assert!(values(&edited("llama", form)).unwrap() == expected, "form {index}");
    }

    let sharded = Fixture::new("llama");
    let bytes = std::fs::read(sharded.path("model.safetensors")).unwrap();
    std::fs::remove_file(sharded.path("model.safetensors")).unwrap();
    let mut weight_map = BTreeMap::new();
    for (index, shard) in SafeTensors::deserialize(&bytes).unwrap().tensors().chunks(10).enumerate() {
        let file = format!("model-{index}.safetensors");
        safetensors::serialize_to_file(shard.to_vec(), None, &sharded.path(&file)).unwrap();
        weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), file.clone())));
    }
    std::fs::write(
        sharded.path("model.safetensors.index.json"),
        json!({"weight_map": weight_map}).to_string(),
    )
    .unwrap();
    assert!(values(&sharded).unwrap() == expected);
}

#[test]
fn weights_that_are_not_the_configs_are_refused_by_name() {
    let with_config = |family, change| {
        let fixture = Fixture::new(family);
        fixture.set_config(&merged(fixture.config(), change));
        fixture
    };
    let bare = Fixture::new("qwen2");
    std::fs::remove_file(bare.path("model.safetensors")).unwrap();
    for (fixture, cause) in [
        (edited("mistral", |all| copy(all, "model.norm.weight", "score.weight")), "has score.weight"),
        (edited("mistral", |all| drop(all.remove(HEAD))), "no tensor lm_head.weight"),
        (
            with_config("mistral", json!({"tie_word_embeddings": true})),
            "lm_head.weight that is not its embedding",
        ),
        (with_config("llama", json!({"mlp_bias": false})), "mlp.down_proj.bias, for which"),
        (
            with_config(
                "qwen3",
                json!({"model_type": "llama", "architectures": null, "sliding_window": null}),
            ),
            "k_norm.weight",
        ),
        (with_config("qwen2", json!({"num_hidden_layers": 1})), "has model.layers.1."),
        (with_config("qwen2", json!({"vocab_size": 32})), "[29, 24], and config.json asks for [32, 24]"),
        (
            with_config("qwen3_moe", json!({"moe_intermediate_size": 4})),
            "gate_up_proj has the shape [4, 10, 16]",
        ),
        (bare, "give its config.json as --model"),
    ] {
        let error = values(&fixture).err().unwrap_or_else(|| panic!("nothing was refused for {cause}"));
        assert!(error.to_string().contains(cause), "{cause}: {error}");
    }
}
