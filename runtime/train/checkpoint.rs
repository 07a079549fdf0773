//! What a checkpoint holds, and under which names. The manual describes the format.

use super::Part;
use crate::Result;
use crate::error::{error, require};
use crate::files::{Array, Tensors};
use crate::model::{Block, Model, Optimizer, OptimizerKind, Recipe, Weight};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(super) const FILE: &str = "checkpoint.safetensors";
pub(super) const SHARES: &str = "expert_shares";
const VERSION: (&str, &str) = ("warpweave_checkpoint", "1");
/// The settings that decide which tensors there are and what they mean. A resumed run may change the others.
const FIXED: [&str; 8] = ["model", "layers", "d-model", "hidden", "experts", "top-k", "bare", "optimizer"];

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The steps done.
    pub step: u64,
    /// The row of the data that the next step starts at.
    pub position: u64,
}

/// A checkpoint that suits a recipe.
pub struct Checkpoint {
    pub path: PathBuf,
    pub progress: Progress,
    /// The settings that differ from the recipe's, each as `name old -> new`.
    pub changes: Vec<String>,
    tensors: Tensors,
}

impl Checkpoint {
    /// Opens the file, or the one in a folder, and checks that it has all that the recipe needs.
    pub fn open(given: &Path, recipe: &Recipe, data_rows: Option<u64>) -> Result<Self> {
        let path = if given.is_file() { given.into() } else { given.join(FILE) };
        let tensors = Tensors::open(&path)?;
        let name = path.display();
        let Some(version) = tensors.note(VERSION.0) else {
            return Err(error!(Input, "{name} is not a checkpoint. To start from its weights, use --init"));
        };
        require!(
            version == VERSION.1,
            "{name} has checkpoint format {version}, and this release reads format {}",
            VERSION.1
        );
        let note =
            |key: &str| tensors.note(key).ok_or_else(|| error!(Input, "{name}: its header has no {key}"));
        let number = |key: &str| {
            let number = note(key)?.parse().ok().filter(|&number: &u64| number < 1 << 62);
            number.ok_or_else(|| error!(Input, "{name}: its header's {key} is not a count"))
        };
        let progress = Progress { step: number("step")?, position: number("position")? };

        let mut changes = Vec::new();
        for (key, now) in settings(recipe, data_rows) {
            let then = note(key)?;
            require!(
                then == now || !FIXED.contains(&key),
                "{name} was made with --{key} {then}, and this run has --{key} {now}"
            );
            changes.extend((then != now).then(|| format!("{key} {then} -> {now}")));
        }
        let checkpoint = Self { path: path.clone(), progress, changes, tensors };
        for weight in recipe.model.weights(recipe.seed) {
            parts(recipe).iter().try_for_each(|&part| checkpoint.part(&weight, part).map(drop))?;
        }
        checkpoint.shares(&recipe.model).map(drop).map(|()| checkpoint)
    }

    pub(super) fn part(&self, weight: &Weight, part: Part) -> Result<Array> {
        self.tensor(&name(weight, part), &weight.shape())
    }

    pub(super) fn shares(&self, model: &Model) -> Result<Option<Array>> {
        (model.block == Block::Moe).then(|| self.tensor(SHARES, &[model.layers, model.experts])).transpose()
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Array> {
        let array = self.tensors.get(name)?;
        require!(
            array.shape == shape,
            "{} has the shape {:?}, and must have {shape:?}",
            array.name,
            array.shape
        );
        Ok(array)
    }
}

/// What a checkpoint holds of each weight.
pub(super) fn parts(recipe: &Recipe) -> &'static [Part] {
    match recipe.optimizer.kind {
        OptimizerKind::Sgd => &[Part::Master],
        OptimizerKind::Adamw => &[Part::Master, Part::Moment(0), Part::Moment(1)],
    }
}

/// The moments have PyTorch's names.
pub(super) fn name(weight: &Weight, part: Part) -> String {
    match part {
        Part::Master => weight.name.clone(),
        Part::Gradient => format!("{}.grad", weight.name),
        Part::Moment(which) => format!("{}.{}", weight.name, ["exp_avg", "exp_avg_sq"][which]),
    }
}

/// The header's `__metadata__`.
pub(super) fn notes(recipe: &Recipe, data_rows: Option<u64>, progress: Progress) -> BTreeMap<String, String> {
    let state = [
        (VERSION.0, VERSION.1.into()),
        ("step", progress.step.to_string()),
        ("position", progress.position.to_string()),
    ];
    settings(recipe, data_rows).into_iter().chain(state).map(|(key, value)| (key.into(), value)).collect()
}

/// All that a run's results depend on, by its flag's name. The layout is not among it.
fn settings(recipe: &Recipe, data_rows: Option<u64>) -> Vec<(&'static str, String)> {
    let Model { block, layers, d_model, hidden, experts, top_k, bare, balance, epsilon } = recipe.model;
    let Optimizer { kind, rate, warmup, decay_steps, clip, betas, weight_decay, .. } = recipe.optimizer;
    vec![
        ("model", format!("{block:?}").to_lowercase()),
        ("layers", layers.to_string()),
        ("d-model", d_model.to_string()),
        ("hidden", hidden.to_string()),
        ("experts", experts.to_string()),
        ("top-k", top_k.to_string()),
        ("bare", bare.to_string()),
        ("balance", balance.to_string()),
        ("norm-eps", epsilon.to_string()),
        ("optimizer", format!("{kind:?}").to_lowercase()),
        ("lr", rate.to_string()),
        ("lr-warmup", warmup.to_string()),
        ("lr-decay-steps", decay_steps.to_string()),
        ("clip", clip.map_or("none".into(), |clip| clip.to_string())),
        ("betas", format!("{},{}", betas[0], betas[1])),
        ("adam-eps", recipe.optimizer.epsilon.to_string()),
        ("weight-decay", weight_decay.to_string()),
        ("batch", recipe.batch.to_string()),
        ("dtype", recipe.dtype.name().into()),
        ("seed", recipe.seed.to_string()),
        ("data-rows", data_rows.map_or("none".into(), |rows| rows.to_string())),
    ]
}
