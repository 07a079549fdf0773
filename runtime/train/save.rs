//! Writing checkpoints and exports. Every rank brings its shards, and rank 0 writes them as they come.

use super::transfer::all_finite;
use super::{Gatherer, ModelFiles, RunEvent, RunRecord, TensorKind, checkpoint};
use crate::Result;
use crate::backend::{Executor, Rank};
use crate::error::error;
use crate::files::{Folder, TensorWriter};
use crate::model::{LoweredModel, Model, Recipe, Weight};
use crate::program::DType;
use std::collections::BTreeMap;

pub(super) const EXPORT: &str = "model.safetensors";

/// Starts the export of some weights for PyTorch. The caller writes each one whole, in this order, and commits.
pub fn begin_export<'a>(folder: &'a Folder, weights: &[Weight], dtype: DType) -> Result<TensorWriter<'a>> {
    let entries: Vec<_> = weights.iter().map(|weight| (weight.name.clone(), weight.dimensions())).collect();
    TensorWriter::create(folder, EXPORT, &entries, dtype, BTreeMap::new())
}

/// One rank's side of a run's saves. All ranks make the same calls.
pub(super) struct Saver<'a> {
    pub recipe: &'a Recipe,
    /// With a language model, what makes the folder a Hugging Face one.
    pub model_files: Option<&'a ModelFiles>,
    pub rank: &'a dyn Rank,
    pub model: &'a LoweredModel,
    /// Only rank 0 has it.
    pub folder: Option<Folder>,
    pub listener: &'a dyn Fn(RunEvent),
}

impl Saver<'_> {
    /// Saves all of the run's state after a step.
    pub fn checkpoint(&self, executor: &mut dyn Executor, record: &RunRecord) -> Result<()> {
        let recipe = self.recipe;
        let step = record.progress.step;
        let weights = recipe.weights();
        // They go first, so that a checkpoint is never without the tokenizer that a resumed run needs.
        self.write_model_files()?;
        let begin = |folder| checkpoint::begin(folder, recipe, &weights, self.model_files, record);
        let mut file = self.folder.as_ref().map(begin).transpose()?;
        self.write_tensors(executor, &mut file, &weights, checkpoint::tensor_kinds(recipe), step)?;
        if let Some(file) = &mut file
            && let Some(expert_load) = self.model.expert_load
        {
            file.write(&bytemuck::pod_collect_to_vec(&executor.read(expert_load)?))?;
        }
        self.commit(file, step)
    }

    /// Saves the weights alone.
    pub fn export(&self, executor: &mut dyn Executor, step: u64) -> Result<()> {
        let weights = self.recipe.weights();
        self.write_model_files()?;
        let dtype = self.export_dtype();
        let mut file =
            self.folder.as_ref().map(|folder| begin_export(folder, &weights, dtype)).transpose()?;
        self.write_tensors(executor, &mut file, &weights, &[TensorKind::Master], step)?;
        self.commit(file, step)
    }

    fn export_dtype(&self) -> DType {
        match self.recipe.model {
            Model::Stack(_) => DType::F32,
            Model::Decoder(_) => self.recipe.dtype,
        }
    }

    fn write_model_files(&self) -> Result<()> {
        match (self.model_files, &self.folder) {
            (Some(files), Some(folder)) => files.write(folder, self.export_dtype()),
            _ => Ok(()),
        }
    }

    /// Gathers these tensors of each weight into rank 0's file, and refuses values that are not finite.
    fn write_tensors(
        &self,
        executor: &mut dyn Executor,
        file: &mut Option<TensorWriter>,
        weights: &[Weight],
        kinds: &[TensorKind],
        step: u64,
    ) -> Result<()> {
        let gatherer = Gatherer::new(self.rank, &self.model.program, &self.model.parameters);
        for weight in weights {
            for &kind in kinds {
                gatherer.stream(executor, weight, kind, |values| {
                    let Some(file) = file else { return Ok(()) };
                    if !all_finite(values) {
                        let tensor = checkpoint::tensor_name(weight, kind);
                        return Err(error!(
                            Failed,
                            "step {step} left {tensor} not finite, so {} is as it was",
                            file.name()
                        ));
                    }
                    file.write(values)
                })?;
            }
        }
        Ok(())
    }

    fn commit(&self, file: Option<TensorWriter>, step: u64) -> Result<()> {
        if let Some(file) = file {
            (self.listener)(RunEvent::Saved { path: &file.commit()?, step });
        }
        self.rank.barrier()
    }
}
