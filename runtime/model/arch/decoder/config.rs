//! A decoder's sizes and settings, read from a Hugging Face `config.json`.
//!
//! A key that is absent has the value that transformers gives it in that family. A key that asks for a function that we
//! do not implement is refused by name.

use super::json::ConfigObject;
use super::rope_config::RopeConfig;
use crate::Result;
use crate::error::{error, require};
use crate::model::recipe::{MAX_LAYERS, MAX_TOP_K, MAX_WIDTH, require_not_negative, require_within};
use gpu_kernels::routing::MAX_EXPERTS;
use serde_json::Value;

const MAX_HEAD_WIDTH: u64 = gpu_kernels::attention::MAX_WIDTH as u64;
const MAX_VOCABULARY: u64 = 1 << 24;

/// A `model_type` that we implement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Mixtral,
    Qwen3Moe,
}

impl Family {
    pub const ALL: [Self; 6] =
        [Self::Llama, Self::Mistral, Self::Qwen2, Self::Qwen3, Self::Mixtral, Self::Qwen3Moe];

    /// Its `model_type`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Mistral => "mistral",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Mixtral => "mixtral",
            Self::Qwen3Moe => "qwen3_moe",
        }
    }

    /// The class in transformers that has its language-model head.
    pub fn class(self) -> &'static str {
        match self {
            Self::Llama => "LlamaForCausalLM",
            Self::Mistral => "MistralForCausalLM",
            Self::Qwen2 => "Qwen2ForCausalLM",
            Self::Qwen3 => "Qwen3ForCausalLM",
            Self::Mixtral => "MixtralForCausalLM",
            Self::Qwen3Moe => "Qwen3MoeForCausalLM",
        }
    }
}

/// A decoder-only language model: an embedding, pre-norm layers of attention and SwiGLU, a norm and a head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decoder {
    pub family: Family,
    pub layers: usize,
    pub d_model: u64,
    pub heads: u64,
    /// The number of key and value heads. It divides `heads`.
    pub kv_heads: u64,
    pub head_width: u64,
    /// The hidden width of a layer that has no experts.
    pub hidden: u64,
    pub vocabulary: u64,
    /// Whether the head multiplies by the embedding's matrix.
    pub tied: bool,
    /// Whether the q, k and v projections have biases.
    pub qkv_bias: bool,
    /// Whether attention's output projection has a bias.
    pub output_bias: bool,
    /// Whether the three projections of a layer's MLP have biases.
    pub mlp_bias: bool,
    /// Whether each head of q and k has an RMS norm before RoPE.
    pub qk_norm: bool,
    /// Added to the mean square in every norm.
    pub epsilon: f32,
    pub rope: RopeConfig,
    /// The most tokens that one may attend to, itself included. A run's sequences must be no longer.
    pub sliding_window: Option<u64>,
    /// The longest sequence that the model was made for.
    pub max_positions: u64,
    /// The token whose row of the embedding gets no gradient from being looked up, as with PyTorch's `padding_idx`.
    pub padding_token: Option<u32>,
    /// The standard deviation of random initial matrices.
    pub initial_deviation: f32,
    pub experts: Option<DecoderExperts>,
}

/// The experts that take the place of the MLP in some or all layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DecoderExperts {
    pub count: usize,
    pub top_k: usize,
    /// The hidden width of each expert.
    pub hidden: u64,
    /// Whether a token's weights are scaled to add up to 1 over its chosen experts.
    pub renormalize: bool,
    /// The weight of the load-balancing loss, with the meaning of `router_aux_loss_coef`. `--balance` replaces it.
    pub balance: f32,
    /// Only every layer whose number, counted from 1, is a multiple of this has experts.
    pub sparse_step: usize,
    /// Bit `i` is set if layer `i` has a dense MLP whatever `sparse_step` says: the config's `mlp_only_layers`.
    pub dense_layers: u128,
}

impl Decoder {
    /// Reads a `config.json`. The caller puts the file's name in front of an error.
    pub fn from_config(config: &Value) -> Result<Self> {
        use Family::*;
        let config = ConfigObject::new(config, "it")?;
        let family = family(config)?;
        reject_unsupported_keys(config, family)?;
        let d_model = config.required_count("hidden_size")?;
        let heads = config.required_count("num_attention_heads")?;
        let kv_heads = match family {
            _ if config.has("num_key_value_heads") => config.count("num_key_value_heads")?.unwrap_or(heads),
            Llama => heads,
            Mistral | Mixtral => 8,
            Qwen2 | Qwen3 => 32,
            Qwen3Moe => 4,
        };
        let default_width = if family == Qwen3 { 128 } else { d_model / heads.max(1) };
        let attention_bias = matches!(family, Llama | Qwen3 | Qwen3Moe) && config.flag("attention_bias")?;
        let default_positions = match family {
            Llama => 2048,
            Mistral | Mixtral => 131_072,
            Qwen2 | Qwen3 | Qwen3Moe => 32_768,
        };
        let max_positions = config.count("max_position_embeddings")?.unwrap_or(default_positions);
        let layers = config.required_count("num_hidden_layers")?;
        require_within("num_hidden_layers", layers, MAX_LAYERS)?;
        let vocabulary = config.required_count("vocab_size")?;
        let default_epsilon = if family == Mixtral { 1e-5 } else { 1e-6 };
        let decoder = Self {
            family,
            layers: layers as usize,
            d_model,
            heads,
            kv_heads,
            head_width: config.count("head_dim")?.unwrap_or(default_width),
            hidden: config.required_count("intermediate_size")?,
            vocabulary,
            tied: config.flag("tie_word_embeddings")?,
            qkv_bias: attention_bias || family == Qwen2,
            output_bias: attention_bias,
            mlp_bias: family == Llama && config.flag("mlp_bias")?,
            qk_norm: matches!(family, Qwen3 | Qwen3Moe),
            epsilon: config.number("rms_norm_eps")?.unwrap_or(default_epsilon) as f32,
            rope: RopeConfig::read(config, family, max_positions)?,
            sliding_window: sliding_window(config, family, layers)?,
            max_positions,
            padding_token: padding_token(config, vocabulary)?,
            initial_deviation: config.number("initializer_range")?.unwrap_or(0.02) as f32,
            experts: experts(config, family, layers as usize)?,
        };
        decoder.validate_sizes().map(|()| decoder)
    }

    /// A layer's experts, unless it has an MLP.
    pub fn experts_of(&self, layer: usize) -> Option<DecoderExperts> {
        self.experts.filter(|experts| experts.are_in(layer))
    }

    /// The number of layers before `layer` that have experts.
    pub fn expert_layers_before(&self, layer: usize) -> usize {
        (0..layer).filter(|&earlier| self.experts_of(earlier).is_some()).count()
    }

    pub(super) fn validate_sizes(&self) -> Result<()> {
        let Self { heads, kv_heads, head_width, .. } = *self;
        require_within("num_hidden_layers", self.layers as u64, MAX_LAYERS)?;
        require_within("hidden_size", self.d_model, MAX_WIDTH)?;
        require_within("intermediate_size", self.hidden, MAX_WIDTH)?;
        require_within("vocab_size", self.vocabulary, MAX_VOCABULARY)?;
        require_within("num_attention_heads", heads, MAX_WIDTH / MAX_HEAD_WIDTH)?;
        require_within("num_key_value_heads", kv_heads, u64::MAX)?;
        require_within("head_dim", head_width, MAX_HEAD_WIDTH)?;
        require_within("max_position_embeddings", self.max_positions, u64::MAX)?;
        require!(head_width % 2 == 0, "head_dim is {head_width}, and must be even for RoPE");
        require!(
            heads % kv_heads == 0,
            "num_key_value_heads {kv_heads} does not divide num_attention_heads {heads}"
        );
        self.rope.frequencies(head_width)?;
        require_not_negative("rms_norm_eps", self.epsilon)?;
        require_not_negative("initializer_range", self.initial_deviation)?;
        let Some(DecoderExperts { count, top_k, hidden, balance, .. }) = self.experts else { return Ok(()) };
        require_within("the number of experts", count as u64, MAX_EXPERTS.into())?;
        require_within("num_experts_per_tok", top_k as u64, MAX_TOP_K)?;
        require!(top_k <= count, "num_experts_per_tok {top_k} is more than the {count} experts");
        require_within("moe_intermediate_size", hidden, MAX_WIDTH)?;
        require_not_negative("--balance or router_aux_loss_coef", balance)
    }
}

impl DecoderExperts {
    fn are_in(&self, layer: usize) -> bool {
        let is_listed = layer < u128::BITS as usize && self.dense_layers >> layer & 1 == 1;
        (layer + 1).is_multiple_of(self.sparse_step) && !is_listed
    }
}

fn family(config: ConfigObject) -> Result<Family> {
    let known = Family::ALL.map(Family::name).join(", ");
    let name = config.text("model_type")?;
    let name = name.ok_or_else(|| error!(Input, "it has no model_type, which must be one of {known}"))?;
    let family = Family::ALL.into_iter().find(|family| family.name() == name);
    family.ok_or_else(|| error!(Input, "model_type {name} is not implemented: it must be one of {known}"))
}

/// Refuses the keys that ask for something other than a family's plain causal language model.
fn reject_unsupported_keys(config: ConfigObject, family: Family) -> Result<()> {
    /// Each of these changes nothing only while it is null, false or 0.
    const MUST_BE_OFF: [&str; 11] = [
        "quantization_config",
        "auto_map",
        "attention_dropout",
        "router_jitter_noise",
        "rope_interleaved",
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "dual_chunk_attention_config",
        "attention_chunk_size",
        "shared_expert_intermediate_size",
        "clip_qkv",
    ];
    for key in MUST_BE_OFF {
        if let Some(value) = config.get(key).filter(|value| **value != false && value.as_f64() != Some(0.0)) {
            let shown = if value.is_object() { String::new() } else { format!(" {value}") };
            return Err(error!(Input, "{key}{shown} is not implemented"));
        }
    }
    require!(
        config.get("is_causal").is_none_or(|value| *value == true),
        "is_causal false is not implemented"
    );
    let activation = config.text("hidden_act")?.unwrap_or("silu");
    require!(
        matches!(activation, "silu" | "swish"),
        "hidden_act {activation} is not implemented: it must be silu"
    );
    let class = family.class();
    for name in config.list("architectures")?.unwrap_or_default() {
        let is_ours = name.as_str().is_some_and(|name| {
            name.eq_ignore_ascii_case(class) || name == class.replace("ForCausalLM", "Model")
        });
        require!(is_ours, "architectures has {name}, and only {class} is implemented for this model_type");
    }
    Ok(())
}

/// The sliding window of attention, if any layer uses one.
fn sliding_window(config: ConfigObject, family: Family, layers: u64) -> Result<Option<u64>> {
    use Family::*;
    let default_window =
        (!config.has("sliding_window") && !matches!(family, Llama | Mixtral)).then_some(4096);
    let window = config.count("sliding_window")?.or(default_window);
    let types = config.list("layer_types")?;
    for kind in types.unwrap_or_default() {
        require!(
            kind == "full_attention" || kind == "sliding_attention",
            "layer_types has {kind}, which is not implemented"
        );
    }
    let is_used = match (family, types) {
        (Llama | Mistral | Mixtral, _) => true,
        (Qwen3Moe, _) => config.flag("use_sliding_window")?,
        (Qwen2 | Qwen3, Some(types)) => types.iter().any(|kind| kind == "sliding_attention"),
        (Qwen2 | Qwen3, None) => {
            config.flag("use_sliding_window")? && config.count("max_window_layers")?.unwrap_or(28) < layers
        }
    };
    Ok(window.filter(|_| is_used))
}

/// Reads `pad_token_id`. As in PyTorch, a negative index counts from the end.
fn padding_token(config: ConfigObject, vocabulary: u64) -> Result<Option<u32>> {
    let Some(value) = config.get("pad_token_id") else { return Ok(None) };
    let size = vocabulary.min(MAX_VOCABULARY) as i64;
    let index = value.as_i64().filter(|index| (-size..size).contains(index));
    let index =
        index.ok_or_else(|| error!(Input, "pad_token_id {value} is not within vocab_size {vocabulary}"))?;
    Ok(Some(index.rem_euclid(size) as u32))
}

/// Reads the experts' settings. It returns `None` if no layer has experts.
fn experts(config: ConfigObject, family: Family, layers: usize) -> Result<Option<DecoderExperts>> {
    let count = config.count("num_local_experts")?.or(config.count("num_experts")?);
    let top_k = config.count("num_experts_per_tok")?;
    let balance = config.number("router_aux_loss_coef")?.unwrap_or(0.001) as f32;
    let experts = match family {
        Family::Llama | Family::Mistral | Family::Qwen2 | Family::Qwen3 => return Ok(None),
        Family::Mixtral => DecoderExperts {
            count: count.unwrap_or(8) as usize,
            top_k: top_k.unwrap_or(2) as usize,
            hidden: config.required_count("intermediate_size")?,
            renormalize: true,
            balance,
            sparse_step: 1,
            dense_layers: 0,
        },
        Family::Qwen3Moe if count == Some(0) => return Ok(None),
        Family::Qwen3Moe => {
            let sparse_step = config.count("decoder_sparse_step")?.unwrap_or(1);
            require_within("decoder_sparse_step", sparse_step, u64::MAX)?;
            let mut dense_layers = 0;
            for value in config.list("mlp_only_layers")?.unwrap_or_default() {
                let layer = value.as_u64().filter(|&layer| layer < u128::BITS.into());
                let refusal = || error!(Input, "mlp_only_layers has {value}, and each must be from 0 to 127");
                dense_layers |= 1 << layer.ok_or_else(refusal)?;
            }
            DecoderExperts {
                count: count.unwrap_or(128) as usize,
                top_k: top_k.unwrap_or(8) as usize,
                hidden: config.count("moe_intermediate_size")?.unwrap_or(768),
                renormalize: config.flag("norm_topk_prob")?,
                balance,
                sparse_step: sparse_step as usize,
                dense_layers,
            }
        }
    };
    Ok((0..layers).any(|layer| experts.are_in(layer)).then_some(experts))
}
