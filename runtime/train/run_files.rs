//! The files that a run reads and writes, and the checks on them before it starts.

use super::save::{EXPORT, export_dtype};
use super::{Checkpoint, DataIdentity, Dataset, InitialState, ModelFiles, PretrainedFile, checkpoint, kept};
use crate::Result;
use crate::error::{error, require};
use crate::files::{FileIdentity, Folder, has_content};
use crate::model::{Model, Recipe};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The entries of this many tensors fit in a .safetensors header.
const MAX_TENSORS: usize = 150_000;

/// The files that a run reads and writes, by their flags' names.
#[derive(Clone, Debug, Default)]
pub struct RunFiles {
    /// A language model's config, weights and tokenizer files.
    pub model: Option<ModelFiles>,
    /// A stack's data.
    pub data: Option<DataFiles>,
    pub init: Option<PretrainedFile>,
    pub resume: Option<PathBuf>,
    pub save: Option<PathBuf>,
    pub save_every: Option<u64>,
    /// How many checkpoints to keep, at least 1. With none, the newest replaces the last, and no other is deleted.
    pub keep: Option<u64>,
    /// The folder for `metrics.csv` and the run's other records.
    pub metrics: Option<PathBuf>,
    pub trace: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct DataFiles {
    pub inputs: PathBuf,
    pub targets: PathBuf,
}

/// The folders that rank 0 has locked. They may be the same one.
#[derive(Default)]
pub(super) struct LockedFolders {
    pub save: Option<Arc<Folder>>,
    pub metrics: Option<Arc<Folder>>,
}

impl RunFiles {
    /// Opens and checks a stack's data.
    pub fn open_data(&self, recipe: &Recipe) -> Result<Option<Dataset>> {
        let d_model = recipe.architecture().sizes().d_model;
        self.data.as_ref().map(|files| Dataset::open(files, d_model)).transpose()
    }

    /// The state that a run on this data starts from. A checkpoint takes the place of pretrained weights.
    pub fn initial_state(&self, recipe: &Recipe, data: Option<&DataIdentity>) -> Result<InitialState> {
        Ok(if let Some(path) = &self.resume {
            InitialState::Resumed(Checkpoint::open(path, recipe, data)?.into())
        } else if let Some(file) = &self.init {
            let Model::Stack(stack) = &recipe.model else {
                return Err(error!(Input, "--init is not for a language model: give its folder as --model"));
            };
            InitialState::Pretrained(file.import(stack)?)
        } else if let Some(model) = &self.model {
            model.initial_state()?
        } else {
            InitialState::Fresh
        })
    }

    /// Refuses outputs that cannot be written, or that would replace another run's work. The folders are not locked
    /// yet, so this is only an early check, and [`Self::lock`] checks the save folder again.
    pub fn check_outputs(&self, recipe: &Recipe, initial: &InitialState) -> Result<()> {
        let tensors = recipe.architecture().weight_count() * checkpoint::tensor_kinds(recipe).len();
        require!(
            tensors <= MAX_TENSORS || self.save.is_none(),
            "--save would write {tensors} tensors, and the limit is {MAX_TENSORS}"
        );
        self.check_save_folder(recipe, initial)?;
        for folder in self.save.iter().chain(&self.metrics) {
            Folder::open(folder)?;
        }
        self.save.iter().filter(|_| self.keep > Some(1)).try_for_each(|folder| kept::check_links(folder))?;
        self.trace.as_deref().map(Folder::open_for).transpose().map(drop)
    }

    /// Locks the run's folders, and only then looks at what they hold.
    pub(super) fn lock(&self, recipe: &Recipe, initial: &InitialState) -> Result<LockedFolders> {
        let lock =
            |path: &Option<PathBuf>| path.as_deref().map(|path| Folder::lock(path).map(Arc::new)).transpose();
        let identity = |path: &Option<PathBuf>| FileIdentity::of(path.as_deref()?);
        let save = lock(&self.save)?;
        let metrics =
            if identity(&self.metrics) == identity(&self.save) { save.clone() } else { lock(&self.metrics)? };
        self.check_save_folder(recipe, initial).map(|()| LockedFolders { save, metrics })
    }

    /// Whether the run saves over the checkpoint that it resumes from.
    pub(super) fn saves_in_place(&self, initial: &InitialState) -> bool {
        let existing = self.save.as_ref().and_then(|folder| FileIdentity::of(&folder.join(checkpoint::FILE)));
        initial.checkpoint().is_some_and(|checkpoint| existing == Some(checkpoint.identity()))
    }

    fn check_save_folder(&self, recipe: &Recipe, initial: &InitialState) -> Result<()> {
        let Some(folder) = self.save.as_deref().filter(|_| !self.saves_in_place(initial)) else {
            return Ok(());
        };
        refuse_checkpoints_in(folder)?;
        let name = folder.display();
        let taken = |file| {
            error!(
                Input,
                "{name} already has a {file}, which the export would replace. Save elsewhere, or delete it"
            )
        };
        if folder.join(EXPORT).exists() {
            return Err(taken(EXPORT));
        }
        // A run that was killed during its first save has left these, and may start again.
        let mut files = self.model.iter().flat_map(|model| model.exported(export_dtype(recipe)));
        let other =
            files.find(|(file, bytes)| folder.join(file).exists() && !has_content(&folder.join(file), bytes));
        other.map_or(Ok(()), |(file, _)| Err(taken(file)))
    }
}

/// Refuses to save to a folder that has the checkpoint of a run that is not being resumed.
pub fn refuse_checkpoints_in(folder: &Path) -> Result<()> {
    let name = folder.display();
    require!(
        !folder.join(checkpoint::FILE).exists(),
        "{name} already has a checkpoint. Go on from it with --resume {name}, save elsewhere, or delete it"
    );
    let kept = if folder.is_dir() { kept::steps(&Folder::open(folder)?)? } else { Vec::new() };
    require!(kept.is_empty(), "{name} has checkpoints that --keep left. Save elsewhere, or delete them");
    Ok(())
}
