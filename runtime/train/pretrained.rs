//! Imports weights to start from: a run's folder or export, or a Hugging Face checkpoint. The architecture says what they
//! are called.

use super::save::EXPORT;
use super::{CheckpointHeader, checkpoint};
use crate::Result;
use crate::error::{error, require};
use crate::files::{Array, TensorFile, listed, read_json, read_text};
use crate::model::arch::ModuleImport;
use crate::model::arch::stack::StackSettings;
use crate::model::{Block, Stack, Weight};
use serde::Deserialize;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

const INDEX: &str = "model.safetensors.index.json";

/// Weights for a stack to start from.
#[derive(Clone, Debug)]
pub struct PretrainedFile {
    pub path: PathBuf,
    /// The layer in the file that the model's first block takes.
    pub first_layer: usize,
}

impl PretrainedFile {
    /// The settings of a stack of this block, from the file's header or the `config.json` beside it. The layer count
    /// starts at `first_layer`. The second value is whether either source names the model that the weights belong to.
    pub fn settings(&self, block: Block) -> Result<(StackSettings, bool)> {
        let tensors = PretrainedTensors::open(&self.path)?;
        let config_path = tensors.path.with_file_name("config.json");
        let (mut settings, is_known) = if tensors.metadata("model").is_some() && tensors.step().is_some() {
            let settings = StackSettings::from_header(block, |key| tensors.metadata(key));
            (settings.map_err(|error| error.within(tensors.path.display()))?, true)
        } else if config_path.exists() {
            let config = read_json(&config_path)?;
            let settings = StackSettings::from_config(block, &config);
            (settings.map_err(|error| error.within(config_path.display()))?, config["model_type"].is_string())
        } else {
            (StackSettings::default(), false)
        };
        if let Some(layers) = &mut settings.layers {
            let Self { path, first_layer } = self;
            require!(
                first_layer < layers,
                "--init-layer {first_layer} is past the {layers} layers of {}",
                path.display()
            );
            *layers -= first_layer;
        }
        Ok((settings, is_known))
    }

    /// Finds an array for each of a model's weights, and returns them by the weights' names.
    pub(super) fn import(&self, stack: &Stack) -> Result<BTreeMap<String, Array>> {
        let mut tensors = PretrainedTensors::open(&self.path)?;
        let mut arrays = BTreeMap::new();
        for module in stack.imports(self.first_layer) {
            for (weight, names) in &module.weights {
                arrays.insert(weight.name.clone(), tensors.find(weight, names)?);
            }
            if let Some(name) = tensors.left_out(&module) {
                return Err(error!(
                    Input,
                    "{} has {name}, for which this --model has no place",
                    self.path.display()
                ));
            }
        }
        Ok(arrays)
    }
}

/// The file that a path to weights stands for, with the step that it records, if it is a run's.
pub fn describe_weights(given: &Path) -> Result<Option<String>> {
    let tensors = PretrainedTensors::open(given)?;
    Ok(tensors.step().map(|step| format!("{} at step {step}", tensors.path.display())))
}

/// The file with a folder's newest weights. A run that was killed has a checkpoint that is newer than any export. An
/// export that records no step counts as older than the checkpoint.
pub(super) fn newest_in(folder: &Path) -> Result<Option<PathBuf>> {
    let export = [EXPORT, INDEX].iter().map(|name| folder.join(name)).find(|path| path.exists());
    let path = folder.join(checkpoint::FILE);
    let file = path.exists().then(|| TensorFile::open(&path)).transpose()?;
    let Some(file) = file.filter(checkpoint::is_checkpoint) else { return Ok(export) };
    let checkpoint = CheckpointHeader::of(file, path)?;
    let step = export.as_deref().map(PretrainedTensors::open).transpose()?.and_then(|export| export.step());
    Ok(if step >= Some(checkpoint.progress.step) { export } else { Some(checkpoint.path) })
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, PathBuf>,
}

/// One file, or several and their index. A shard is opened only if a tensor of it is asked for.
pub(super) struct PretrainedTensors {
    pub path: PathBuf,
    file_of_tensor: BTreeMap<String, PathBuf>,
    files: BTreeMap<PathBuf, TensorFile>,
}

impl PretrainedTensors {
    /// Opens a .safetensors file, an index, or a folder's newest weights. Of a checkpoint it shows only the weights.
    pub fn open(given: &Path) -> Result<Self> {
        let looks_like_a_name = given.is_relative() && given.iter().count() == 2 && !given.exists();
        require!(
            !looks_like_a_name || given.parent().is_some_and(Path::exists),
            "{0} does not exist. If it is a model on the Hugging Face hub, run `hf download {0} --local-dir DIR` \
             and give that folder",
            given.display()
        );
        let inside = newest_in(given)?;
        require!(inside.is_some() || !given.is_dir(), "{}", has_no_weights(given));
        let path = inside.unwrap_or(given.into());
        if path.extension().is_some_and(|extension| extension == "json") {
            let ShardIndex { weight_map } = serde_json::from_str(&read_text(&path)?).map_err(|cause| {
                error!(Input, "{} is not the index of a sharded checkpoint: {cause}", path.display())
            })?;
            let file_of_tensor =
                weight_map.into_iter().map(|(name, file)| (name, path.with_file_name(file))).collect();
            return Ok(Self { path, file_of_tensor, files: BTreeMap::new() });
        }
        let mut tensors = TensorFile::open(&path)?;
        let is_checkpoint = checkpoint::is_checkpoint(&tensors);
        if is_checkpoint {
            tensors = CheckpointHeader::of(tensors, path.clone())?.into_tensors();
        }
        let names = tensors.names().iter().filter(|name| !is_checkpoint || checkpoint::is_weight(name));
        let file_of_tensor = names.map(|name| (name.clone(), path.clone())).collect();
        Ok(Self { files: [(path.clone(), tensors)].into(), file_of_tensor, path })
    }

    /// An entry of a single file's metadata.
    fn metadata(&self, key: &str) -> Option<&str> {
        self.files.get(&self.path)?.metadata(key)
    }

    fn step(&self) -> Option<u64> {
        self.metadata("step")?.parse().ok()
    }

    /// The names of all tensors.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.file_of_tensor.keys()
    }

    /// A tensor, if there is one of this name.
    pub fn get(&mut self, name: &str) -> Result<Option<Array>> {
        let Some(file) = self.file_of_tensor.get(name) else { return Ok(None) };
        match self.files.entry(file.clone()) {
            Entry::Occupied(open) => open.get().get(name).map(Some),
            Entry::Vacant(place) => place.insert(TensorFile::open(file)?).get(name).map(Some),
        }
    }

    /// The values of a weight, under the first of these names that the checkpoint has.
    fn find(&mut self, weight: &Weight, names: &[String]) -> Result<Array> {
        let Some(array) = names.iter().find_map(|name| self.get(name).transpose()).transpose()? else {
            return Err(error!(
                Input,
                "{} has none of {} among its {}: check --model, --layers, --bare and --init-layer",
                self.path.display(),
                names.join(", "),
                listed(&self.file_of_tensor.keys().cloned().collect::<Vec<_>>())
            ));
        };
        require!(
            array.shape == weight.dimensions(),
            "{} has the shape {:?}, and the flags ask for {:?}: check --d-model, --hidden and --experts",
            array.name,
            array.shape,
            weight.dimensions()
        );
        Ok(array)
    }

    /// A tensor that belongs to a module, and is none of its weights.
    fn left_out(&self, module: &ModuleImport) -> Option<&String> {
        let known: BTreeSet<&String> = module.weights.iter().flat_map(|(_, names)| names).collect();
        module.exclusive_prefixes.iter().find_map(|prefix| {
            let names = self.file_of_tensor.range(prefix.clone()..).map(|(name, _)| name);
            names.take_while(|name| name.starts_with(prefix)).find(|name| !known.contains(name))
        })
    }
}

pub(super) fn has_no_weights(folder: &Path) -> String {
    format!("the folder {} has neither {EXPORT} nor {INDEX}", folder.display())
}
