//! What a `config.json` means, and what is refused in it or in a layout.

use crate::support::{config, decoder, merged, recipe};
use serde_json::{Value, json};
use warpweave::ErrorKind;
use warpweave::model::{Decoder, Purpose, Recipe};

#[track_caller]
fn is_refused<T>(result: warpweave::Result<T>, cause: &str) {
    let error = result.err().unwrap_or_else(|| panic!("nothing was refused for {cause}"));
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(cause), "{cause}: {error}");
}

#[test]
fn absent_keys_have_their_familys_values() {
    let bare = |family: &str| {
        let sizes = json!({"model_type": family, "num_hidden_layers": 2, "hidden_size": 2048, "intermediate_size": 8,
            "vocab_size": 9, "num_attention_heads": 64});
        Decoder::from_config(&sizes).unwrap()
    };
    let read = |model: Decoder| {
        let experts =
            model.experts.map(|experts| (experts.count, experts.top_k, experts.hidden, experts.renormalize));
        (model.kv_heads, model.head_width, model.epsilon, model.rope.theta, model.sliding_window, experts)
    };
    assert_eq!(read(bare("llama")), (64, 32, 1e-6, 1e4, None, None));
    assert_eq!(read(bare("mistral")), (8, 32, 1e-6, 1e4, Some(4096), None));
    assert_eq!(read(bare("qwen2")), (32, 32, 1e-6, 1e4, None, None));
    assert_eq!(read(bare("qwen3")), (32, 128, 1e-6, 1e4, None, None));
    assert_eq!(read(bare("mixtral")), (8, 32, 1e-5, 1e6, None, Some((8, 2, 8, true))));
    assert_eq!(read(bare("qwen3_moe")), (4, 32, 1e-6, 1e4, None, Some((128, 8, 768, false))));
    assert!(
        !bare("llama").tied
            && !bare("llama").qkv_bias
            && bare("qwen2").qkv_bias
            && !bare("qwen2").output_bias
    );

    let sparse = decoder(json!({"model_type": "qwen3_moe", "num_hidden_layers": 6, "decoder_sparse_step": 2,
        "mlp_only_layers": [3]}));
    assert!((0..6).filter(|&layer| sparse.experts_of(layer).is_some()).eq([1, 5]));
}

#[test]
fn a_key_that_would_change_the_function_is_refused_by_name() {
    for (change, cause) in [
        (json!({"model_type": "gemma2"}), "model_type gemma2 is not implemented"),
        (json!({"model_type": null}), "no model_type"),
        (json!({"hidden_act": "gelu"}), "hidden_act gelu"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (json!({"auto_map": {"AutoModel": "own.Model"}}), "auto_map"),
        (json!({"attention_dropout": 0.1}), "attention_dropout 0.1"),
        (json!({"model_type": "mixtral", "router_jitter_noise": 0.01}), "router_jitter_noise"),
        (json!({"rope_interleaved": true}), "rope_interleaved"),
        (json!({"is_causal": false}), "is_causal"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 4.0}}), "rope_type yarn"),
        (json!({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}), "rope_type dynamic"),
        (json!({"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1]}}), "mrope_section"),
        (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}), "low_freq_factor"),
        (json!({"rope_theta": 0}), "rope_theta"),
        (json!({"model_type": "qwen3", "layer_types": ["linear_attention"]}), "linear_attention"),
        (json!({"head_dim": 256}), "head_dim 256 is too large"),
        (json!({"head_dim": 5}), "must be even"),
        (json!({"num_key_value_heads": 3}), "num_key_value_heads 3 does not divide"),
        (json!({"num_key_value_heads": 0}), "num_key_value_heads is 0"),
        (json!({"num_attention_heads": 0, "head_dim": null}), "num_attention_heads is 0"),
        (json!({"hidden_size": "12"}), "hidden_size is \"12\""),
        (json!({"hidden_size": -1}), "hidden_size is -1"),
        (json!({"vocab_size": null}), "no vocab_size"),
        (json!({"num_hidden_layers": u64::MAX}), "num_hidden_layers"),
        (json!({"pad_token_id": 19}), "pad_token_id 19"),
        (json!({"model_type": "mixtral", "num_local_experts": 1}), "num_experts_per_tok 2"),
        (json!({"model_type": "qwen3_moe", "decoder_sparse_step": 0}), "decoder_sparse_step"),
    ] {
        is_refused(Decoder::from_config(&config(change)), cause);
    }
    is_refused(Decoder::from_config(&json!([])), "must be a JSON object");
    decoder(
        json!({"attention_dropout": 0.0, "rope_interleaved": false, "rope_scaling": null, "pretraining_tp": 2}),
    );
}

#[test]
fn a_window_is_refused_only_where_it_would_hide_a_token() {
    let at = |change: &Value, seq_len| {
        recipe(decoder(merged(json!({"sliding_window": 3}), change.clone())), "", 1, seq_len).validate()
    };
    for used in [
        json!({"model_type": "mistral"}),
        json!({"model_type": "mixtral"}),
        json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1}),
        json!({"model_type": "qwen3", "use_sliding_window": true, "layer_types": ["full_attention", "sliding_attention"]}),
        json!({"model_type": "qwen3_moe", "use_sliding_window": true}),
    ] {
        at(&used, 3).unwrap();
        is_refused(at(&used, 4), "sliding_window of 3 is shorter than --seq-len 4");
    }
    for unused in [
        json!({"model_type": "mistral", "sliding_window": null}),
        json!({"model_type": "qwen2", "use_sliding_window": false, "max_window_layers": 0}),
        json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 2}),
        json!({"model_type": "qwen3_moe"}),
    ] {
        at(&unused, 8).unwrap();
    }
}

#[test]
fn a_layout_that_cannot_split_the_model_is_refused() {
    let mixtral = json!({"model_type": "mixtral", "num_local_experts": 3});
    for (model, words, cause) in [
        (json!({}), "tp=5", "4 query heads"),
        (json!({"vocab_size": 3}), "tp=4", "3 tokens in its vocabulary"),
        (json!({"intermediate_size": 3}), "tp=4", "3 hidden units"),
        (json!({}), "dp=2 ep=2", "--ep is only for a model that has experts"),
        (mixtral.clone(), "dp=2 ep=2", "the model's 3 experts"),
        (mixtral, "dp=2 ep=3", "does not divide --dp 2"),
        (json!({}), "pp=4", "too few for 4 stages"),
        (json!({}), "dp=2 microbatches=3", "--batch 4 is too few sequences"),
        (json!({}), "tp=4 sp microbatches=4", "too few for --sp"),
    ] {
        is_refused(recipe(decoder(model), words, 4, 3).validate(), cause);
    }
    let generate = Recipe { purpose: Purpose::Generate, ..recipe(decoder(json!({})), "tp=2", 1, 3) };
    is_refused(generate.validate(), "on one rank");
    is_refused(recipe(decoder(json!({})), "", 1, 0).validate(), "--seq-len is 0");
}
