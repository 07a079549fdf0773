//! A process that trains one model in PyTorch. `baselines/models.py` lists its requests.

use crate::support::float64::assert_close;
use crate::support::torch::Torch;
use serde_json::{Value, json};
use std::sync::OnceLock;
use warpweave::model::{Model, Optimizer, Recipe};

const SCRIPTS: [(&str, &str); 4] = [
    ("models.py", include_str!("../baselines/models.py")),
    ("decoder.py", include_str!("../baselines/decoder.py")),
    ("stack.py", include_str!("../baselines/stack.py")),
    ("weights.py", include_str!("../baselines/weights.py")),
];
/// How many of the first steps have their losses and gradient norms compared. It equals `EXACT_STEPS` in
/// `baselines/stack.py`.
pub const CHECKED_STEPS: u64 = 3;

/// PyTorch's version, once a baseline has answered.
pub static VERSION: OnceLock<String> = OnceLock::new();

pub struct Baseline {
    pub name: String,
    torch: Result<Torch, String>,
}

impl Baseline {
    /// Starts the process and sends it `request`, without waiting. `model` has the keys that only its kind of model has.
    pub fn start(name: &str, recipe: &Recipe, mut model: Value, options: &[&str], request: &str) -> Self {
        let Optimizer { kind, learning_rate, clip, .. } = recipe.optimizer;
        let decays_vectors = matches!(recipe.model, Model::Stack(_));
        model["rule"] = json!({ "kind": kind, "learning_rate": learning_rate, "clip": clip, "decays_vectors": decays_vectors });
        model["batch"] = recipe.batch.into();
        model["microbatches"] = recipe.parallelism.microbatches.into();
        model["options"] = options.into();
        let torch = Torch::spawn(&SCRIPTS)
            .and_then(|torch| torch.send(&format!("model {model}\n{request}")).map(|()| torch));
        Self { name: name.into(), torch }
    }

    /// Waits for the answer to the first request. If that fails, it prints why this baseline is skipped and returns
    /// `None`.
    pub fn ready(&self) -> Option<(&Torch, String)> {
        let answer =
            self.torch.as_ref().map_err(String::clone).and_then(|torch| Ok((torch, torch.receive()?)));
        let (torch, answer) = answer.inspect_err(|why| println!("{} is skipped: {why}", self.name)).ok()?;
        VERSION.get_or_init(|| torch.ask("version").unwrap());
        Some((torch, answer))
    }
}

pub fn numbers(answer: &str) -> Vec<f64> {
    answer.split(' ').map(|number| number.parse().unwrap()).collect()
}

/// Fails unless the first steps' losses and gradient norms agree within 2%. Returns the largest relative difference.
pub fn assert_agreement(name: &str, ours: &[f64], theirs: &[f64]) -> f64 {
    assert_close(&format!("losses and norms against {name}"), ours, theirs, 0.02, 0.0);
    ours.iter().zip(theirs).fold(0.0, |worst, (a, b)| (a / b - 1.0).abs().max(worst))
}

/// Describes the agreement check, for a row's note. `metrics` has each step's loss and then its gradient norm.
pub fn describe_check(metrics: &[f64], worst: f64) -> String {
    format!("loss {:.3} to {:.3}; differences up to {worst:.1e}", metrics[0], metrics[metrics.len() - 2])
}
