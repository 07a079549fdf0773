//! The training loop: stretches of steps, with an evaluation or a checkpoint after each.

use super::checkpoint::Progress;
use super::driver::StepDriver;
use super::log::RunLog;
use super::run_files::LockedFolders;
use super::save::{SavedTensors, Saver};
use super::{
    DataIdentity, Evaluation, HeldOutLoss, InitialState, RunFiles, RunSettings, StepRecord, Trace,
    TrainingData,
};
use crate::Result;
use crate::backend::{Executor, Rank, Step};
use crate::error::require;
use crate::files::Folder;
use crate::launch::Placement;
use crate::model::{LoweredModel, Recipe, StepState};
use crate::program::RoutineId;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

const MAX_STEPS: u64 = 1 << 48;
/// A profiled run takes this many steps before the one that is captured, if it has as many.
const STEPS_BEFORE_PROFILE: u64 = 3;

/// What rank 0 reports as the run goes.
pub enum RunEvent<'a> {
    Step(StepRecord),
    /// The held-out loss after this step, and how long it took to measure.
    Evaluated {
        step: u64,
        result: HeldOutLoss,
        seconds: f64,
    },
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

/// Data that a run evaluates at its start, at its end, and at every multiple of some steps.
pub struct HeldOut {
    pub data: Arc<dyn TrainingData>,
    /// At least 1.
    pub every: u64,
}

/// A run whose recipe and files have been checked.
pub struct TrainingRun {
    pub recipe: Recipe,
    /// The step to stop at.
    pub steps: u64,
    /// With no data, a stack trains on random tokens, with a fixed random teacher's outputs as targets.
    pub data: Option<Arc<dyn TrainingData>>,
    pub initial: InitialState,
    pub files: RunFiles,
    /// The recipe's purpose must include evaluating it.
    pub held_out: Option<HeldOut>,
    /// What its checkpoints record of the data.
    pub data_identity: Option<DataIdentity>,
    pub settings: RunSettings,
    /// Whether one step runs op by op, between the CUDA profiler's start and stop.
    pub profiles: bool,
    /// The tensors of the checkpoint and the export, if the run saves.
    pub saved_tensors: Option<SavedTensors>,
    /// How long a writer waits before it starts. Tests make it slower than the steps.
    pub writer_delay: Duration,
}

impl TrainingRun {
    /// Checks the recipe, the steps and the output folders, so that a mistake fails at the start and not at the first
    /// save.
    pub fn new(
        recipe: Recipe,
        steps: u64,
        files: RunFiles,
        data: Option<Arc<dyn TrainingData>>,
        initial: InitialState,
    ) -> Result<Self> {
        recipe.validate()?;
        require!(steps <= MAX_STEPS, "--steps {steps} is too large: the limit is {MAX_STEPS}");
        require!(files.save_every != Some(0), "--save-every is 0, and must be at least 1");
        let done = initial.progress().step;
        require!(
            done <= steps,
            "--steps {steps} is the step to stop at, and the checkpoint is already at {done}"
        );
        files.check_outputs(&recipe, &initial)?;
        Ok(Self {
            saved_tensors: files.save.is_some().then(|| SavedTensors::new(&recipe)),
            writer_delay: Duration::ZERO,
            recipe,
            steps,
            data,
            initial,
            files,
            held_out: None,
            data_identity: None,
            settings: RunSettings::default(),
            profiles: false,
        })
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
        let folders =
            if is_writer { self.files.lock(&self.recipe, &self.initial)? } else { LockedFolders::default() };
        self.initial.check_integrity(rank.rank(), rank.size())?;
        rank.barrier()?;
        let model = self.recipe.lower(rank.rank());
        let timed_ops = if self.files.trace.is_some() { model.program.main().ops.len() } else { 0 };
        let mut executor = rank.load(&model.program, &Vec::from_iter(0..timed_ops))?;
        self.initial.upload(&mut *executor, &model)?;
        rank.barrier()?;

        let in_place = self.files.saves_in_place(&self.initial);
        let log = folders
            .metrics
            .clone()
            .map(|folder| RunLog::open(folder, self, placement, in_place))
            .transpose()?;
        let saver = Saver::new(self, rank, &model, placement, folders.save.clone(), listener)?;
        let mut driver = StepDriver::new(self, &model.feeds, log, saver, listener);
        let ending = self.run_steps(&mut *executor, &model, &mut driver, listener).and_then(|ending| {
            if let Some(path) = self.files.trace.as_ref().filter(|_| !matches!(ending, Ending::NonFinite(_)))
            {
                self.write_trace(path, rank, placement, &driver.latest_steps)?;
            }
            driver.failure.take().map_or(Ok(ending), Err)
        });
        let logged = driver.log.take().map_or(Ok(()), |log| log.finish(&ending));
        ending.and_then(|ending| logged.map(|()| ending))
    }

    /// Takes the steps, with their evaluations and saves.
    fn run_steps(
        &self,
        executor: &mut dyn Executor,
        model: &LoweredModel,
        driver: &mut StepDriver,
        listener: &dyn Fn(RunEvent),
    ) -> Result<Ending> {
        let first = driver.step;
        let starting_loss = self.evaluate(executor, model, first, listener)?;
        // The run that wrote a checkpoint has already written the rows up to its step.
        if let Some(result) = starting_loss.filter(|_| self.initial.checkpoint().is_none()) {
            driver.record(|log| log.write_evaluation(first, &result));
        }
        let save_every = self.files.save_every.unwrap_or(u64::MAX);
        let evaluate_every = self.held_out.as_ref().map_or(u64::MAX, |held_out| held_out.every);
        let before_profile =
            (self.profiles && first < self.steps).then(|| (first + STEPS_BEFORE_PROFILE).min(self.steps - 1));
        loop {
            let done = driver.step;
            if before_profile == Some(done) {
                executor.profile(driver)?;
            } else {
                let next_multiple = |every: u64| (done - done % every).saturating_add(every);
                let pauses = [save_every, evaluate_every].map(next_multiple).into_iter();
                let end = pauses.chain(before_profile.filter(|&step| step > done)).fold(self.steps, u64::min);
                executor.drive(RoutineId::MAIN, end - done, driver)?;
            }
            let step = driver.step;
            if matches!(driver.state, StepState::NonFinite | StepState::Halted) {
                driver.saver.iter_mut().try_for_each(Saver::finish)?;
                return Ok(Ending::NonFinite(step));
            }
            let is_stopped = driver.state == StepState::Stopped;
            let is_due = |every: u64| step == self.steps || step.is_multiple_of(every);
            // A run that was asked to stop may have little time left, so it saves at once.
            if is_due(evaluate_every)
                && step > first
                && !is_stopped
                && let Some(result) = self.evaluate(executor, model, step, listener)?
            {
                driver.record(|log| log.write_evaluation(step, &result));
            }
            if let Some(saver) = driver.saver.as_mut().filter(|_| is_stopped || is_due(save_every)) {
                saver.checkpoint(executor, step)?;
            }
            if is_stopped || step == self.steps {
                break;
            }
        }
        if let Some(saver) = &mut driver.saver {
            saver.export(executor, driver.step)?;
        }
        Ok(if driver.step == self.steps {
            Ending::Finished(driver.step)
        } else {
            Ending::Stopped(driver.step)
        })
    }

    /// Measures and reports the held-out loss, if there is held-out data.
    fn evaluate(
        &self,
        executor: &mut dyn Executor,
        model: &LoweredModel,
        step: u64,
        listener: &dyn Fn(RunEvent),
    ) -> Result<Option<HeldOutLoss>> {
        let Some(HeldOut { data, .. }) = &self.held_out else { return Ok(None) };
        let began = Instant::now();
        let result = Evaluation { recipe: &self.recipe, data: &**data }.run(executor, model, &|| {})?;
        listener(RunEvent::Evaluated { step, result, seconds: began.elapsed().as_secs_f64() });
        Ok(Some(result))
    }

    /// The position in the data of the step after `done` steps.
    pub fn position(&self, done: u64) -> u64 {
        let Progress { step, position } = self.initial.progress();
        let samples = u128::from(done - step) * u128::from(self.recipe.sequences());
        self.data.as_ref().map_or(0, |data| data.advance(position, samples))
    }

    /// Every rank brings its last steps, and rank 0 writes them.
    fn write_trace(&self, path: &Path, rank: &dyn Rank, placement: &Placement, steps: &[Step]) -> Result<()> {
        let steps = rank.gather_value(&steps.to_vec())?;
        if rank.rank() != 0 {
            return Ok(());
        }
        let programs: Vec<_> = (0..steps.len()).map(|rank| self.recipe.lower(rank).program).collect();
        let ranks: Vec<_> = programs.iter().zip(steps.iter().map(Vec::as_slice)).collect();
        Trace::new("model", placement, &ranks).write(&Folder::open_for(path)?)
    }
}
