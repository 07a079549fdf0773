//! The training loop: stretches of steps, with a checkpoint after each.

use super::checkpoint::Progress;
use super::driver::StepDriver;
use super::metrics::MetricsFile;
use super::save::Saver;
use super::{Dataset, InitialState, RunFiles, RunRecord, StepRecord, Trace};
use crate::Result;
use crate::backend::{Rank, Step};
use crate::error::require;
use crate::files::Folder;
use crate::launch::Placement;
use crate::model::{Recipe, StepState};
use crate::program::RoutineId;
use std::path::Path;

const MAX_STEPS: u64 = 1 << 48;

/// What rank 0 reports as the run goes.
pub enum RunEvent<'a> {
    Step(StepRecord),
    /// A file is in place, with the state after this step.
    Saved {
        path: &'a Path,
        step: u64,
    },
}

/// How a run ended, and at which step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Finished(u64),
    /// A signal asked it to stop.
    Stopped(u64),
    /// The loss or a gradient was not finite. Nothing was saved from that step on.
    NonFinite(u64),
}

/// A run whose recipe and files have been checked.
pub struct TrainingRun {
    pub recipe: Recipe,
    /// The step to stop at.
    pub steps: u64,
    pub data: Option<Dataset>,
    pub initial: InitialState,
    pub files: RunFiles,
}

impl TrainingRun {
    /// Refuses now what would otherwise fail after hours.
    pub fn new(recipe: Recipe, steps: u64, files: RunFiles) -> Result<Self> {
        recipe.validate()?;
        require!(steps <= MAX_STEPS, "--steps {steps} is too large: the limit is {MAX_STEPS}");
        require!(files.save_every != Some(0), "--save-every is 0, and must be at least 1");
        let (data, initial) = files.open_inputs(&recipe)?;
        let done = initial.progress().step;
        require!(
            done <= steps,
            "--steps {steps} is the step to stop at, and the checkpoint is already at {done}"
        );
        files.check_outputs(&recipe, &initial)?;
        Ok(Self { recipe, steps, data, initial, files })
    }

    /// Trains on one rank. Only rank 0 writes files and calls the `listener`.
    pub fn train(
        &self,
        rank: &dyn Rank,
        placement: &Placement,
        listener: &dyn Fn(RunEvent),
    ) -> Result<Ending> {
        let is_writer = rank.rank() == 0;
        let listener = if is_writer { listener } else { &|_: RunEvent| {} };
        let save_folder = self.files.save.as_deref().filter(|_| is_writer).map(Folder::lock).transpose()?;
        let model = self.recipe.lower(rank.rank());
        let timed_ops = if self.files.trace.is_some() { model.program.main().ops.len() } else { 0 };
        let mut executor = rank.load(&model.program, &Vec::from_iter(0..timed_ops))?;
        self.initial.upload(&mut *executor, &model)?;
        rank.barrier()?;

        let open_metrics =
            |folder| MetricsFile::open(folder, self.initial.progress().step, &self.recipe, placement);
        let metrics = self.files.metrics.as_deref().filter(|_| is_writer).map(open_metrics).transpose()?;
        let mut driver = StepDriver::new(self, &model.feeds, metrics, listener);
        let saver = (self.files.save.is_some()).then(|| Saver {
            recipe: &self.recipe,
            model_files: self.files.model.as_ref(),
            rank,
            model: &model,
            folder: save_folder,
            listener,
        });
        let save_every = self.files.save_every.unwrap_or(u64::MAX);
        loop {
            let stretch = (save_every - driver.step % save_every).min(self.steps - driver.step);
            executor.drive(RoutineId::MAIN, stretch, &mut driver)?;
            if matches!(driver.state, StepState::NonFinite | StepState::Halted) {
                return Ok(Ending::NonFinite(driver.step));
            }
            if let Some(saver) = &saver {
                let record = RunRecord {
                    progress: Progress { step: driver.step, position: self.position(driver.step) },
                    data_rows: self.data.as_ref().map(Dataset::rows),
                    settings: Default::default(),
                };
                saver.checkpoint(&mut *executor, &record)?;
            }
            if driver.state == StepState::Stopped || driver.step == self.steps {
                break;
            }
        }
        if let Some(saver) = &saver {
            saver.export(&mut *executor, driver.step)?;
        }
        if let Some(path) = &self.files.trace {
            self.write_trace(path, rank, placement, &driver.latest_steps)?;
        }
        let ending = if driver.step == self.steps { Ending::Finished } else { Ending::Stopped };
        driver.failure.map_or(Ok(ending(driver.step)), Err)
    }

    /// The row of the data that the step after `done` steps starts at.
    pub fn position(&self, done: u64) -> u64 {
        let Progress { step, position } = self.initial.progress();
        let rows = u128::from(position) + u128::from(done - step) * u128::from(self.recipe.batch);
        self.data.as_ref().map_or(0, |data| (rows % u128::from(data.rows())) as u64)
    }

    /// Every rank brings its last steps, and rank 0 writes them.
    fn write_trace(&self, path: &Path, rank: &dyn Rank, placement: &Placement, steps: &[Step]) -> Result<()> {
        let steps = rank.all_gather_value(&steps.to_vec())?;
        if rank.rank() != 0 {
            return Ok(());
        }
        let programs: Vec<_> = (0..steps.len()).map(|rank| self.recipe.lower(rank).program).collect();
        let ranks: Vec<_> = programs.iter().zip(steps.iter().map(Vec::as_slice)).collect();
        Trace::new("model", placement, &ranks).write(&Folder::open_for(path)?)
    }
}
