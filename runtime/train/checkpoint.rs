//! What a checkpoint holds, and under which names. The manual describes the format.

use super::{DataIdentity, TensorKind, TrainingRun};
use crate::Result;
use crate::error::{error, require};
use crate::files::{Array, FileIdentity, TensorFile, TensorLayout};
use crate::model::arch::{CheckpointKey, ResumeRule};
use crate::model::{Model, Optimizer, OptimizerKind, Recipe, Weight};
use crate::program::DType;
use serde_json::json;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(super) const FILE: &str = "checkpoint.safetensors";
const EXPERT_LOAD: &str = "expert_shares";
const VERSION_KEY: &str = "warpweave_checkpoint";
const VERSION: &str = "1";
/// These three keys are optional.
const SETTINGS_KEY: &str = "run";
const CONFIG_KEY: &str = "config";
const DATA_KEY: &str = "data-hash";
/// The settings that older checkpoints lack. A missing one counts as 0.
const LATER_KEYS: [&str; 2] = ["lr-constant-steps", "min-lr"];
/// The moments have PyTorch's names.
const MOMENT_SUFFIXES: [&str; 2] = [".exp_avg", ".exp_avg_sq"];

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The steps done.
    pub step: u64,
    /// Where in the data the next step starts: a row for a stack, and a sequence for a language model.
    pub position: u64,
}

/// A run's resolved settings, in the TOML that `runtime train` reads.
#[derive(Clone, Debug, Default)]
pub struct RunSettings {
    /// The text of `run.toml`.
    pub file: String,
    /// The settings that the checkpoint records, and that a resumed run takes from it.
    pub in_checkpoint: String,
}

/// What can be read of a checkpoint before there is a recipe.
pub struct CheckpointHeader {
    pub path: PathBuf,
    pub progress: Progress,
    tensors: TensorFile,
}

impl CheckpointHeader {
    /// Opens the file, or the one in a folder.
    pub fn open(given: &Path) -> Result<Self> {
        let path = if given.is_file() { given.into() } else { given.join(FILE) };
        Self::of(TensorFile::open(&path)?, path)
    }

    pub(super) fn of(tensors: TensorFile, path: PathBuf) -> Result<Self> {
        let name = path.display();
        let Some(version) = tensors.metadata(VERSION_KEY) else {
            return Err(error!(Input, "{name} is not a checkpoint. To start from its weights, use --init"));
        };
        require!(
            version == VERSION,
            "{name} has checkpoint format {version}, and this release reads format {VERSION}"
        );
        let header = Self { path, progress: Progress::default(), tensors };
        let progress = Progress { step: header.count("step")?, position: header.count("position")? };
        Ok(Self { progress, tensors: header.tensors.with_checksums()?, ..header })
    }

    /// One of the keys that every checkpoint of its architecture has, such as `lr`.
    pub fn value(&self, key: &str) -> Result<&str> {
        let missing = || error!(Input, "{}: its header has no {key}", self.path.display());
        self.tensors.metadata(key).or(LATER_KEYS.contains(&key).then_some("0")).ok_or_else(missing)
    }

    fn count(&self, key: &str) -> Result<u64> {
        let count = self.value(key)?.parse().ok().filter(|&count: &u64| count < 1 << 62);
        count.ok_or_else(|| error!(Input, "{}: its header's {key} is not a count", self.path.display()))
    }

    /// The text of [`RunSettings::in_checkpoint`]. Older checkpoints have none.
    pub fn settings(&self) -> Option<&str> {
        self.tensors.metadata(SETTINGS_KEY)
    }

    pub fn is_language_model(&self) -> bool {
        self.tensors.metadata("model_type").is_some()
    }

    /// A language model's `config.json`.
    pub(super) fn config(&self) -> Option<&str> {
        self.tensors.metadata(CONFIG_KEY)
    }

    /// The names of the parts of `data` whose hashes differ from those that the checkpoint records.
    pub fn other_data<'a>(&self, data: &'a DataIdentity) -> Vec<&'a str> {
        let recorded = self.tensors.metadata(DATA_KEY).into_iter().flat_map(|hashes| hashes.split(' '));
        let others =
            data.parts.iter().zip(recorded).filter(|((_, hash), then)| format!("{hash:016x}") != *then);
        others.map(|((name, _), _)| name.as_str()).collect()
    }

    pub(super) fn into_tensors(self) -> TensorFile {
        self.tensors
    }
}

pub(super) fn is_checkpoint(file: &TensorFile) -> bool {
    file.metadata(VERSION_KEY).is_some()
}

/// Whether a checkpoint's tensor is a weight, and not other state.
pub(super) fn is_weight(name: &str) -> bool {
    name != EXPERT_LOAD && !MOMENT_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// A checkpoint that suits a recipe.
pub struct Checkpoint {
    pub path: PathBuf,
    pub progress: Progress,
    /// The settings that differ from the recipe's, each as `name old -> new`, and any data that is new.
    pub changes: Vec<String>,
    tensors: TensorFile,
}

impl Checkpoint {
    /// Opens the file, or the one in a folder, and checks that it has all that the recipe needs.
    pub fn open(given: &Path, recipe: &Recipe, data: Option<&DataIdentity>) -> Result<Self> {
        let header = CheckpointHeader::open(given)?;
        let name = header.path.display();
        match (&recipe.model, header.is_language_model()) {
            (Model::Stack(_), true) => {
                Err(error!(Input, "{name} is a language model's, and this --model is not one"))
            }
            (Model::Decoder(_), false) => {
                Err(error!(Input, "{name} is not a language model's, and this --model is one"))
            }
            _ => Ok(()),
        }?;
        let mut changes = Vec::new();
        for CheckpointKey { name: key, value: now, rule } in settings(recipe, data.map(|data| data.samples)) {
            let then = header.value(key)?;
            let dashes = if rule == ResumeRule::SameFlag { "--" } else { "" };
            require!(
                then == now || rule == ResumeRule::MayChange,
                "{name} was made with {dashes}{key} {then}, and this run has {dashes}{key} {now}"
            );
            changes.extend((then != now).then(|| format!("{key} {then} -> {now}")));
        }
        let other_data = data.map(|data| header.other_data(data)).unwrap_or_default();
        changes.extend(
            other_data
                .iter()
                .map(|name| format!("{name} is not the data that the checkpoint was trained on")),
        );
        let CheckpointHeader { path, progress, tensors } = header;
        let checkpoint = Self { path, progress, changes, tensors };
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

    pub(super) fn identity(&self) -> FileIdentity {
        self.tensors.identity
    }

    /// Every `parts`-th tensor from number `part` on, so that the ranks can divide the tensors among them.
    pub(super) fn arrays(&self, part: usize, parts: usize) -> Result<Vec<Array>> {
        self.tensors.names().iter().skip(part).step_by(parts).map(|name| self.tensors.get(name)).collect()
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

/// A checkpoint's tensors: each weight's [`tensor_kinds`] in turn, and then any expert load.
pub(super) fn layout(recipe: &Recipe, weights: &[Weight]) -> TensorLayout {
    let tensors = weights.iter().flat_map(|weight| {
        tensor_kinds(recipe).iter().map(|&kind| (tensor_name(weight, kind), weight.dimensions()))
    });
    let expert_load =
        recipe.architecture().expert_load_shape().map(|shape| (EXPERT_LOAD.into(), shape.into()));
    TensorLayout::new(DType::F32, tensors.chain(expert_load))
}

/// What the header of a run's checkpoint after a step says, apart from the checksums.
pub(super) fn metadata(run: &TrainingRun, step: u64) -> BTreeMap<String, String> {
    let mut state = vec![
        (VERSION_KEY, VERSION.into()),
        ("step", step.to_string()),
        ("position", run.position(step).to_string()),
    ];
    let recorded = &run.settings.in_checkpoint;
    state.extend((!recorded.is_empty()).then(|| (SETTINGS_KEY, recorded.clone())));
    state.extend(run.files.model.as_ref().map(|files| (CONFIG_KEY, json!(files.config).to_string())));
    if let Some(data) = &run.data_identity {
        let hashes = Vec::from_iter(data.parts.iter().map(|(_, hash)| format!("{hash:016x}")));
        state.push((DATA_KEY, hashes.join(" ")));
    }
    let data_rows = run.data.as_ref().map(|data| data.samples());
    let settings = settings(&run.recipe, data_rows).into_iter().map(|key| (key.name, key.value));
    settings.chain(state).map(|(key, value)| (key.into(), value)).collect()
}

/// What an export's header says: the step, and the model under the keys of a checkpoint.
pub(super) fn export_metadata(recipe: &Recipe, step: u64) -> BTreeMap<String, String> {
    let model = recipe.architecture().checkpoint_keys().into_iter().map(|key| (key.name.into(), key.value));
    model.chain([("step".into(), step.to_string())]).collect()
}

/// What a checkpoint holds of each weight.
pub(super) fn tensor_kinds(recipe: &Recipe) -> &'static [TensorKind] {
    match recipe.optimizer.kind {
        OptimizerKind::Sgd => &[TensorKind::Master],
        OptimizerKind::Adamw => &[TensorKind::Master, TensorKind::FirstMoment, TensorKind::SecondMoment],
    }
}

fn tensor_name(weight: &Weight, kind: TensorKind) -> String {
    let suffix = match kind {
        TensorKind::Master => "",
        TensorKind::Gradient => ".grad",
        TensorKind::FirstMoment => MOMENT_SUFFIXES[0],
        TensorKind::SecondMoment => MOMENT_SUFFIXES[1],
    };
    format!("{}{suffix}", weight.name)
}

/// All that a run's results depend on: the architecture's own keys, and those that every run has. The layout is not
/// among them. Opening a checkpoint requires each key that is not among [`LATER_KEYS`].
fn settings(recipe: &Recipe, data_rows: Option<u64>) -> Vec<CheckpointKey> {
    let Optimizer {
        kind,
        learning_rate,
        warmup,
        constant_steps,
        decay_steps,
        min_learning_rate,
        clip,
        betas,
        epsilon,
        weight_decay,
    } = recipe.optimizer;
    let mut keys = recipe.architecture().checkpoint_keys();
    keys.extend([
        CheckpointKey::fixed("optimizer", format!("{kind:?}").to_lowercase()),
        CheckpointKey::changeable("lr", learning_rate),
        CheckpointKey::changeable("lr-warmup", warmup),
        CheckpointKey::changeable("lr-constant-steps", constant_steps),
        CheckpointKey::changeable("lr-decay-steps", decay_steps),
        CheckpointKey::changeable("min-lr", min_learning_rate),
        CheckpointKey::changeable("clip", clip.map_or("none".into(), |clip| clip.to_string())),
        CheckpointKey::changeable("betas", format!("{},{}", betas[0], betas[1])),
        CheckpointKey::changeable("adam-eps", epsilon),
        CheckpointKey::changeable("weight-decay", weight_decay),
        CheckpointKey::changeable("batch", recipe.batch),
        CheckpointKey::changeable("dtype", recipe.precision().name()),
        CheckpointKey::changeable("seed", recipe.seed),
        CheckpointKey::changeable("data-rows", data_rows.map_or("none".into(), |rows| rows.to_string())),
    ]);
    keys
}
