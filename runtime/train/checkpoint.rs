//! What a checkpoint holds, and under which names. The manual describes the format.

use super::TensorKind;
use crate::Result;
use crate::error::{error, require};
use crate::files::{Array, Folder, TensorFile, TensorWriter};
use crate::model::arch::CheckpointKey;
use crate::model::{Optimizer, OptimizerKind, Recipe, Weight};
use std::path::{Path, PathBuf};

pub(super) const FILE: &str = "checkpoint.safetensors";
const EXPERT_LOAD: &str = "expert_shares";
const VERSION_KEY: &str = "warpweave_checkpoint";
const VERSION: &str = "1";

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
    tensors: TensorFile,
}

impl Checkpoint {
    /// Opens the file, or the one in a folder, and checks that it has all that the recipe needs.
    pub fn open(given: &Path, recipe: &Recipe, data_rows: Option<u64>) -> Result<Self> {
        let path = if given.is_file() { given.into() } else { given.join(FILE) };
        let tensors = TensorFile::open(&path)?;
        let name = path.display();
        let Some(version) = tensors.metadata(VERSION_KEY) else {
            return Err(error!(Input, "{name} is not a checkpoint. To start from its weights, use --init"));
        };
        require!(
            version == VERSION,
            "{name} has checkpoint format {version}, and this release reads format {VERSION}"
        );
        let metadata =
            |key: &str| tensors.metadata(key).ok_or_else(|| error!(Input, "{name}: its header has no {key}"));
        let number = |key: &str| {
            let number = metadata(key)?.parse().ok().filter(|&number: &u64| number < 1 << 62);
            number.ok_or_else(|| error!(Input, "{name}: its header's {key} is not a count"))
        };
        let progress = Progress { step: number("step")?, position: number("position")? };

        let mut changes = Vec::new();
        for CheckpointKey { name: key, value: now, must_match } in settings(recipe, data_rows) {
            let then = metadata(key)?;
            require!(
                then == now || !must_match,
                "{name} was made with --{key} {then}, and this run has --{key} {now}"
            );
            changes.extend((then != now).then(|| format!("{key} {then} -> {now}")));
        }
        let checkpoint = Self { path: path.clone(), progress, changes, tensors };
        for weight in recipe.weights() {
            for &kind in tensor_kinds(recipe) {
                checkpoint.tensor(&weight, kind)?;
            }
        }
        if let Some(shape) = recipe.architecture().expert_load_shape() {
            checkpoint.expert_load(shape)?;
        }
        Ok(checkpoint)
    }

    pub(super) fn tensor(&self, weight: &Weight, kind: TensorKind) -> Result<Array> {
        self.array(&tensor_name(weight, kind), &weight.dimensions())
    }

    pub(super) fn expert_load(&self, shape: [usize; 2]) -> Result<Array> {
        self.array(EXPERT_LOAD, &shape)
    }

    fn array(&self, name: &str, shape: &[usize]) -> Result<Array> {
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

/// Starts a checkpoint. The caller writes each weight's [`tensor_kinds`] in turn, then any expert load, and commits.
pub(super) fn begin<'a>(
    folder: &'a Folder,
    recipe: &Recipe,
    weights: &[Weight],
    data_rows: Option<u64>,
    progress: Progress,
) -> Result<TensorWriter<'a>> {
    let mut entries = Vec::new();
    for weight in weights {
        entries.extend(
            tensor_kinds(recipe).iter().map(|&kind| (tensor_name(weight, kind), weight.dimensions())),
        );
    }
    entries.extend(recipe.architecture().expert_load_shape().map(|shape| (EXPERT_LOAD.into(), shape.into())));
    let state = [
        (VERSION_KEY, VERSION.into()),
        ("step", progress.step.to_string()),
        ("position", progress.position.to_string()),
    ];
    let settings = settings(recipe, data_rows).into_iter().map(|key| (key.name, key.value));
    let metadata = settings.chain(state).map(|(key, value)| (key.into(), value)).collect();
    TensorWriter::create(folder, FILE, &entries, metadata)
}

/// What a checkpoint holds of each weight.
pub(super) fn tensor_kinds(recipe: &Recipe) -> &'static [TensorKind] {
    match recipe.optimizer.kind {
        OptimizerKind::Sgd => &[TensorKind::Master],
        OptimizerKind::Adamw => &[TensorKind::Master, TensorKind::FirstMoment, TensorKind::SecondMoment],
    }
}

/// The moments have PyTorch's names.
pub(super) fn tensor_name(weight: &Weight, kind: TensorKind) -> String {
    let suffix = match kind {
        TensorKind::Master => "",
        TensorKind::Gradient => ".grad",
        TensorKind::FirstMoment => ".exp_avg",
        TensorKind::SecondMoment => ".exp_avg_sq",
    };
    format!("{}{suffix}", weight.name)
}

/// All that a run's results depend on: the architecture's own keys, and those that every run has. The layout is not
/// among them. Opening a checkpoint requires each key, so a new one belongs to the architecture that needs it.
fn settings(recipe: &Recipe, data_rows: Option<u64>) -> Vec<CheckpointKey> {
    let Optimizer { kind, learning_rate, warmup, decay_steps, clip, betas, epsilon, weight_decay } =
        recipe.optimizer;
    let mut keys = recipe.architecture().checkpoint_keys();
    keys.extend([
        CheckpointKey::fixed("optimizer", format!("{kind:?}").to_lowercase()),
        CheckpointKey::changeable("lr", learning_rate),
        CheckpointKey::changeable("lr-warmup", warmup),
        CheckpointKey::changeable("lr-decay-steps", decay_steps),
        CheckpointKey::changeable("clip", clip.map_or("none".into(), |clip| clip.to_string())),
        CheckpointKey::changeable("betas", format!("{},{}", betas[0], betas[1])),
        CheckpointKey::changeable("adam-eps", epsilon),
        CheckpointKey::changeable("weight-decay", weight_decay),
        CheckpointKey::changeable("batch", recipe.batch),
        CheckpointKey::changeable("dtype", recipe.dtype.name()),
        CheckpointKey::changeable("seed", recipe.seed),
        CheckpointKey::changeable("data-rows", data_rows.map_or("none".into(), |rows| rows.to_string())),
    ]);
    keys
}
