//! RoPE's settings in a `config.json`. transformers 5 keeps them in `rope_parameters`, and version 4 in `rope_theta` and
//! `rope_scaling`.

use super::Family;
use super::json::ConfigObject;
use crate::Result;
use crate::error::{error, require};
use crate::program::kernels::{RopeFrequencies, RopeScaling};
use serde_json::{Map, Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeConfig {
    /// The base of the wavelengths.
    pub theta: f64,
    pub scaling: RopeScaling,
}

impl RopeConfig {
    pub(super) fn read(config: ConfigObject, family: Family, max_positions: u64) -> Result<Self> {
        let nothing = json!({});
        // transformers 5 prefers `rope_scaling` too, where a file has both.
        let parameters = match config.object("rope_scaling")?.filter(|scaling| !scaling.is_empty()) {
            Some(scaling) => scaling,
            None => config.object("rope_parameters")?.unwrap_or(ConfigObject::new(&nothing, "")?),
        };
        for object in [config, parameters] {
            let part = object.number("partial_rotary_factor")?.unwrap_or(1.0);
            require!(part == 1.0, "partial_rotary_factor {part} is not implemented");
        }
        let positive = |key: &str, number: Option<f64>| match number {
            Some(number) if number > 0.0 => Ok(number),
            Some(number) => Err(error!(Input, "RoPE's {key} is {number}, and must be above 0")),
            None => Err(error!(Input, "RoPE's settings have no {key}")),
        };
        let parameter = |key| positive(key, parameters.number(key)?);
        let default_theta = if family == Family::Mixtral { 1e6 } else { 1e4 };
        let theta = parameters.number("rope_theta")?.or(config.number("rope_theta")?).or(Some(default_theta));
        let scaling = match parameters.text("rope_type")?.or(parameters.text("type")?).unwrap_or("default") {
            "default" => RopeScaling::Default,
            "linear" => RopeScaling::Linear { factor: parameter("factor")? },
            "llama3" => {
                const ORIGINAL: &str = "original_max_position_embeddings";
                let low_freq_factor = parameter("low_freq_factor")?;
                let high_freq_factor = parameter("high_freq_factor")?;
                require!(
                    high_freq_factor > low_freq_factor,
                    "RoPE's high_freq_factor must be above its low_freq_factor"
                );
                let original =
                    config.count(ORIGINAL)?.or(parameters.count(ORIGINAL)?).unwrap_or(max_positions);
                RopeScaling::Llama3 {
                    factor: parameter("factor")?,
                    low_freq_factor,
                    high_freq_factor,
                    original_max_position_embeddings: positive(ORIGINAL, Some(original as f64))? as u64,
                }
            }
            other => {
                return Err(error!(
                    Input,
                    "rope_type {other} is not implemented: it must be default, linear or llama3"
                ));
            }
        };
        let rope = Self { theta: positive("rope_theta", theta)?, scaling };
        let known = rope.parameters();
        let is_known =
            |key: &&str| known.get(key).is_some() || ["type", "partial_rotary_factor"].contains(key);
        match parameters.keys().find(|key| !is_known(key) && parameters.get(key).is_some()) {
            Some(key) => {
                Err(error!(Input, "RoPE's {key} is not implemented for rope_type {}", known["rope_type"]))
            }
            None => Ok(rope),
        }
    }

    pub fn frequencies(&self, head_width: u64) -> Result<RopeFrequencies> {
        RopeFrequencies::new(head_width, self.theta, self.scaling)
    }

    /// The value of `rope_parameters`.
    pub(super) fn parameters(&self) -> Value {
        let mut parameters = self.scaling_parameters();
        parameters["rope_theta"] = self.theta.into();
        parameters
    }

    fn scaling_parameters(&self) -> Value {
        match self.scaling {
            RopeScaling::Default => json!({"rope_type": "default"}),
            RopeScaling::Linear { factor } => json!({"rope_type": "linear", "factor": factor}),
            RopeScaling::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                original_max_position_embeddings,
            } => {
                json!({
                    "rope_type": "llama3",
                    "factor": factor,
                    "low_freq_factor": low_freq_factor,
                    "high_freq_factor": high_freq_factor,
                    "original_max_position_embeddings": original_max_position_embeddings,
                })
            }
        }
    }

    /// Writes the settings in both forms, so that transformers 4 and 5 read the same ones.
    pub fn write(&self, config: &mut Map<String, Value>) {
        let is_scaled = self.scaling != RopeScaling::Default;
        config.insert("rope_parameters".into(), self.parameters());
        config.insert("rope_theta".into(), self.theta.into());
        config.remove("rope_scaling");
        config.extend(is_scaled.then(|| ("rope_scaling".into(), self.scaling_parameters())));
    }
}
