//! The state that a run starts from.

use super::checkpoint::Progress;
use super::{Checkpoint, Part, upload};
use crate::Result;
use crate::backend::Executor;
use crate::error::{error, require};
use crate::files::Array;
use crate::model::{Model, Training, Weight};
use crate::train::Pretrained;
use std::collections::BTreeMap;
use std::path::Path;

/// Where the first weights come from.
pub enum Start {
    /// The seed.
    Fresh,
    /// `--init`: an array for each weight, by its name.
    Weights(BTreeMap<String, Array>),
    /// `--resume`.
    Resumed(Box<Checkpoint>),
}

impl Start {
    /// Finds all of a model's weights, from the file's layer `first_layer` on.
    pub fn pretrained(path: &Path, model: &Model, first_layer: usize) -> Result<Self> {
        let mut files = Pretrained::open(path)?;
        let mut arrays = BTreeMap::new();
        for layer in 0..model.layers {
            let weights = model.layer_weights(layer, 0);
            for weight in &weights {
                arrays.insert(weight.name.clone(), files.find(weight, first_layer)?);
            }
            if let Some(name) = files.left_out(&weights, first_layer) {
                return Err(error!(
                    Input,
                    "{} has {name}, for which this --model has no place",
                    path.display()
                ));
            }
        }
        files.check_activation(model.block).map(|()| Self::Weights(arrays))
    }

    pub fn progress(&self) -> Progress {
        if let Self::Resumed(checkpoint) = self { checkpoint.progress } else { Progress::default() }
    }

    /// `size` rows and columns of a weight or a moment, from `origin` on.
    pub fn block(&self, weight: &Weight, part: Part, origin: [u64; 2], size: [u64; 2]) -> Result<Vec<f32>> {
        match (self, part) {
            (Self::Resumed(checkpoint), _) => finite(&checkpoint.part(weight, part)?, origin, size),
            (Self::Weights(arrays), Part::Master) => finite(&arrays[&weight.name], origin, size),
            (Self::Fresh, Part::Master) => Ok(weight.initial_block(origin, size)),
            _ => Ok(vec![0.0; (size[0] * size[1]) as usize]),
        }
    }

    /// Gives a rank all of its state.
    pub fn upload(&self, executor: &mut dyn Executor, training: &Training, model: &Model) -> Result<()> {
        upload(executor, &training.parameters, |weight, part, origin, size| {
            self.block(weight, part, origin, size)
        })?;
        let Self::Resumed(checkpoint) = self else { return Ok(()) };
        if let Some((view, shares)) = training.expert_load.zip(checkpoint.shares(model)?) {
            let shares = finite(&shares, [0, 0], [shares.rows(), shares.cols()])?;
            executor.write(view, bytemuck::cast_slice(&shares))?;
        }
        executor.write(training.program.main().step, &checkpoint.progress.step.to_le_bytes())
    }
}

fn finite(array: &Array, origin: [u64; 2], size: [u64; 2]) -> Result<Vec<f32>> {
    let values = array.block(origin, size);
    require!(values.iter().all(|value| value.is_finite()), "{} has values that are not finite", array.name);
    Ok(values)
}
