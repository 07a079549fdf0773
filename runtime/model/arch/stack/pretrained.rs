//! What a file of pretrained weights says of the stack that they make.

use super::Block;
use crate::Result;
use crate::error::{error, require};
use crate::model::arch::decoder::json::ConfigObject;
use serde_json::Value;

/// A `model_type` whose feed-forward part is `x + f(rmsnorm(x) * gain)` with one of our blocks as `f`.
struct KnownFamily {
    name: &'static str,
    /// transformers' value for an `rms_norm_eps` that is absent.
    epsilon: f64,
    /// transformers' value for a `num_experts_per_tok` that is absent, if the family has experts.
    top_k: Option<u64>,
}

const FAMILIES: [KnownFamily; 8] = [
    KnownFamily { name: "llama", epsilon: 1e-6, top_k: None },
    KnownFamily { name: "mistral", epsilon: 1e-6, top_k: None },
    KnownFamily { name: "qwen2", epsilon: 1e-6, top_k: None },
    KnownFamily { name: "qwen3", epsilon: 1e-6, top_k: None },
    KnownFamily { name: "smollm3", epsilon: 1e-6, top_k: None },
    KnownFamily { name: "mixtral", epsilon: 1e-5, top_k: Some(2) },
    KnownFamily { name: "olmoe", epsilon: 1e-5, top_k: Some(8) },
    KnownFamily { name: "qwen3_moe", epsilon: 1e-6, top_k: Some(8) },
];

/// The settings of a stack that a file decides. A field is `None` if the file leaves it open.
#[derive(Clone, Copy, Debug, Default)]
pub struct StackSettings {
    /// The layers that the file has. A stack may take fewer.
    pub layers: Option<usize>,
    pub d_model: Option<u64>,
    pub hidden: Option<u64>,
    pub experts: Option<usize>,
    pub top_k: Option<usize>,
    pub epsilon: Option<f32>,
    /// Whether the blocks have no norm. A stack may also leave out a norm that the file has.
    pub bare: bool,
}

impl StackSettings {
    /// From the header of one of our exports or checkpoints, whose `model` must be this block.
    pub fn from_header<'a>(block: Block, value: impl Fn(&str) -> Option<&'a str>) -> Result<Self> {
        let model = value("model").unwrap_or_default();
        require!(
            model == block.name(),
            "it is of --model {model}, and this run has --model {}",
            block.name()
        );
        let count = |key| value(key)?.parse::<usize>().ok();
        Ok(Self {
            layers: count("layers"),
            d_model: count("d-model").map(|width| width as u64),
            hidden: count("hidden").map(|width| width as u64),
            experts: count("experts"),
            top_k: count("top-k"),
            epsilon: value("norm-eps").and_then(|epsilon| epsilon.parse().ok()),
            bare: value("bare") == Some("true"),
        })
    }

    /// From a Hugging Face `config.json`. It refuses a model whose feed-forward part is not known to be this block.
    pub fn from_config(block: Block, config: &Value) -> Result<Self> {
        let config = ConfigObject::new(config, "it")?;
        let family = config.text("model_type")?.map(known_family).transpose()?;
        let ours: &[&str] = if block == Block::Mlp { &["gelu"] } else { &["silu", "swish"] };
        let activation =
            config.text("hidden_activation")?.or(config.text("hidden_act")?).or(family.map(|_| "silu"));
        if let Some(theirs) = activation.filter(|theirs| !ours.contains(theirs)) {
            return Err(error!(
                Input,
                "it names the activation {theirs}, and --model {} has {}",
                block.name(),
                ours[0]
            ));
        }
        for key in ["quantization_config", "auto_map"] {
            require!(config.get(key).is_none(), "it has {key}, so the model is not its family's plain one");
        }
        let mut settings = Self {
            layers: config.count("num_hidden_layers")?.map(|layers| layers as usize),
            d_model: config.count("hidden_size")?,
            hidden: config.count("intermediate_size")?,
            epsilon: config
                .number("rms_norm_eps")?
                .or(family.map(|family| family.epsilon))
                .map(|value| value as f32),
            ..Self::default()
        };
        if let Some(KnownFamily { name, top_k, .. }) = family {
            // A qwen3_moe model may have both dense layers and layers of experts, so it suits either block.
            let suits = *name == "qwen3_moe" || top_k.is_some() == (block == Block::Moe);
            require!(
                suits,
                "a {name} model needs --model {}",
                if top_k.is_some() { "moe" } else { "swiglu" }
            );
        }
        if block == Block::Moe {
            let top_k = config.count("num_experts_per_tok")?.or(family.and_then(|family| family.top_k));
            if let Some((family, top_k)) = family.zip(top_k) {
                let renormalizes = family.name == "mixtral" || config.flag("norm_topk_prob")?;
                require!(
                    renormalizes == (top_k > 1),
                    "this {} model routes to the top {top_k} with norm_topk_prob {renormalizes}, which is not supported: \
                     --model moe scales the chosen probabilities to sum to 1 exactly where --top-k is above 1",
                    family.name
                );
            }
            let experts = config.count("num_local_experts")?.or(config.count("num_experts")?);
            settings.experts = experts.map(|count| count as usize);
            settings.top_k = top_k.map(|count| count as usize);
            settings.hidden = config.count("moe_intermediate_size")?.or(settings.hidden);
        }
        Ok(settings)
    }
}

fn known_family(name: &str) -> Result<&'static KnownFamily> {
    let known = Vec::from_iter(FAMILIES.iter().map(|family| family.name)).join(", ");
    let family = FAMILIES.iter().find(|family| family.name == name);
    family.ok_or_else(|| {
        error!(Input, "the family {name} is not supported: --init knows the blocks of {known}")
    })
}
