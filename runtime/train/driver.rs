//! The host's work round each step: feeding its data, recording its metrics, and asking for a stop.

use super::log::RunLog;
use super::save::Saver;
use super::{RunEvent, StepRecord, TrainingRun};
use crate::backend::{Driver, Step};
use crate::error::error;
use crate::launch::signals;
use crate::model::{Feed, StepState};
use crate::{Error, Result};
use std::ops::ControlFlow;
use std::time::Duration;

const TRACED_STEPS: usize = 3;

/// One rank's side of a run's steps.
pub(super) struct StepDriver<'a> {
    run: &'a TrainingRun,
    feeds: &'a [Feed],
    /// Only rank 0 has a log.
    pub log: Option<RunLog>,
    /// A save that fails in the background stops the steps.
    pub saver: Option<Saver<'a>>,
    listener: &'a dyn Fn(RunEvent),
    /// Why `metrics.csv` cannot be written. The run then stops as for a signal, so that its work is saved.
    pub failure: Option<Error>,
    /// The last [`TRACED_STEPS`] steps.
    pub latest_steps: Vec<Step>,
    /// The number of the last step that was reported. The device's own count runs on after a stop.
    pub step: u64,
    /// How that step ended.
    pub state: StepState,
}

impl<'a> StepDriver<'a> {
    pub fn new(
        run: &'a TrainingRun,
        feeds: &'a [Feed],
        log: Option<RunLog>,
        saver: Option<Saver<'a>>,
        listener: &'a dyn Fn(RunEvent),
    ) -> Self {
        Self {
            run,
            feeds,
            log,
            saver,
            listener,
            failure: None,
            latest_steps: Vec::new(),
            step: run.initial.progress().step,
            state: StepState::Running,
        }
    }

    /// Writes to the log, if this rank has it, and keeps a failure for later.
    pub fn record(&mut self, write: impl FnOnce(&mut RunLog) -> Result<()>) {
        if self.failure.is_none() {
            self.failure = self.log.as_mut().and_then(|log| write(log).err());
        }
    }
}

impl Driver for StepDriver<'_> {
    fn feed(&mut self, step: u64, bytes: &mut [u8]) -> Result<()> {
        let data =
            self.run.data.as_ref().ok_or_else(|| error!(Input, "the recipe needs data, and has none"))?;
        data.fill(self.feeds, self.run.position(step), self.run.recipe.sequences(), bytes).map(drop)
    }

    fn wants_stop(&mut self) -> bool {
        let save_failed = self.saver.as_mut().is_some_and(|saver| saver.poll(Duration::ZERO));
        signals::stop_requested() || self.failure.is_some() || save_failed
    }

    fn report(&mut self, step: Step) -> ControlFlow<()> {
        self.step += 1;
        self.state = StepState::of(&step.metrics);
        let record = StepRecord::new(self.step, &step);
        self.record(|log| log.write_step(&record));
        (self.listener)(RunEvent::Step(record));
        self.latest_steps.push(step);
        self.latest_steps.drain(..self.latest_steps.len().saturating_sub(TRACED_STEPS));
        if self.state == StepState::Running { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}
