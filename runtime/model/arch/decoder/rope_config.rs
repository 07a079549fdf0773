//! RoPE's settings in a `config.json`. transformers 5 keeps them in `rope_parameters`, and version 4 in `rope_theta` and
//! `rope_scaling`.

use super::Family;
use super::json::ConfigObject;
use crate::Result;
use crate::error::{error, require};
use serde_json::{Map, Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeConfig {
    /// The base of the wavelengths.
    pub theta: f64,
    pub scaling: FrequencyScaling,
}

/// A `rope_type` that we implement.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FrequencyScaling {
    Default,
    Linear { factor: f64 },
    Llama3 { factor: f64, low_frequency_factor: f64, high_frequency_factor: f64, original_positions: u64 },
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
        let usual_theta = if family == Family::Mixtral { 1e6 } else { 1e4 };
        let theta = parameters.number("rope_theta")?.or(config.number("rope_theta")?).or(Some(usual_theta));
        let scaling = match parameters.text("rope_type")?.or(parameters.text("type")?).unwrap_or("default") {
            "default" => FrequencyScaling::Default,
            "linear" => FrequencyScaling::Linear { factor: parameter("factor")? },
            "llama3" => {
                const ORIGINAL: &str = "original_max_position_embeddings";
                let low_frequency_factor = parameter("low_freq_factor")?;
                let high_frequency_factor = parameter("high_freq_factor")?;
                require!(
                    high_frequency_factor > low_frequency_factor,
                    "RoPE's high_freq_factor must be above its low_freq_factor"
                );
                let original =
                    config.count(ORIGINAL)?.or(parameters.count(ORIGINAL)?).unwrap_or(max_positions);
                FrequencyScaling::Llama3 {
                    factor: parameter("factor")?,
                    low_frequency_factor,
                    high_frequency_factor,
                    original_positions: positive(ORIGINAL, Some(original as f64))? as u64,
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

    /// The value of `rope_parameters`.
    pub(super) fn parameters(&self) -> Value {
        let mut parameters = self.scaling_parameters();
        parameters["rope_theta"] = self.theta.into();
        parameters
    }

    fn scaling_parameters(&self) -> Value {
        match self.scaling {
            FrequencyScaling::Default => json!({"rope_type": "default"}),
            FrequencyScaling::Linear { factor } => json!({"rope_type": "linear", "factor": factor}),
            FrequencyScaling::Llama3 {
                factor,
                low_frequency_factor,
                high_frequency_factor,
                original_positions,
            } => {
                json!({
                    "rope_type": "llama3",
                    "factor": factor,
                    "low_freq_factor": low_frequency_factor,
                    "high_freq_factor": high_frequency_factor,
                    "original_max_position_embeddings": original_positions,
                })
            }
        }
    }

    /// Writes the settings in both forms, so that transformers 4 and 5 read the same ones.
    pub fn write(&self, config: &mut Map<String, Value>) {
        let is_scaled = self.scaling != FrequencyScaling::Default;
        config.insert("rope_parameters".into(), self.parameters());
        config.insert("rope_theta".into(), self.theta.into());
        config.remove("rope_scaling");
        config.extend(is_scaled.then(|| ("rope_scaling".into(), self.scaling_parameters())));
    }
}
