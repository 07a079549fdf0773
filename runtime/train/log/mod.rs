//! What rank 0 records as a run goes: `run.toml`, `metrics.csv`, `eval.csv`, TensorBoard's events and `report.html`.

mod chart;
mod events;
mod report;
mod table;

use super::{Ending, HeldOutLoss, TrainingRun};
use crate::backend::Step;
use crate::files::{Folder, read_text};
use crate::launch::Placement;
use crate::model::{Model, metric};
use crate::{Error, Result};
use report::{Report, ReportThread, StepFigures, Update};
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use table::{EarlierTable, Table, TableFormat, number, unwritten};

const SETTINGS: &str = "run.toml";
const STEPS: TableFormat = TableFormat {
    name: "metrics.csv",
    columns: &[
        "step",
        "loss",
        "balance_loss",
        "grad_norm",
        "lr",
        "step_ms",
        "rows_per_second",
        "tflops",
        "device",
        "transport",
    ],
};
const EVALUATIONS: TableFormat =
    TableFormat { name: "eval.csv", columns: &["step", "loss", "perplexity", "tokens"] };

/// What one step measured.
#[derive(Clone, Copy, Debug)]
pub struct StepRecord {
    /// The step's number, counted from 1.
    pub step: u64,
    pub loss: f32,
    pub balance_loss: f32,
    pub grad_norm: f32,
    pub lr: f32,
    pub seconds: f64,
}

impl StepRecord {
    pub(super) fn new(step: u64, report: &Step) -> Self {
        Self {
            step,
            loss: report.metrics[metric::LOSS],
            balance_loss: report.metrics[metric::BALANCE],
            grad_norm: report.metrics[metric::NORM],
            lr: report.metrics[metric::LEARNING_RATE],
            seconds: report.device_us.max(1e-3) / 1e6,
        }
    }
}

pub(super) struct RunLog {
    steps: Table,
    /// Only a run with held-out data has it.
    evaluations: Option<Table>,
    events_path: PathBuf,
    /// The events repeat what the tables hold, so a failure here stops no training, and is reported at the end.
    events: Result<File, Error>,
    report: ReportThread,
    batch: f64,
    flops_per_token: f64,
    has_experts: bool,
    device: String,
    transport: &'static str,
}

impl RunLog {
    /// Goes on with the records in a locked folder if they are this run's, and otherwise sets them aside. `in_place` says
    /// whether the run saves over the checkpoint that it resumes from.
    pub fn open(
        folder: Arc<Folder>,
        run: &TrainingRun,
        placement: &Placement,
        in_place: bool,
    ) -> Result<Self> {
        let steps = EarlierTable::open(&folder, STEPS)?;
        let evaluations = EarlierTable::open(&folder, EVALUATIONS)?;
        // An older run's folder has no `run.toml`, and counts as this run's.
        let is_own_folder = read_text(&folder.path(SETTINGS))
            .map_or(true, |earlier| separate_folders(&earlier) == separate_folders(&run.settings.file));
        let resumed_after = run.initial.checkpoint().map(|checkpoint| checkpoint.progress.step);
        let last = resumed_after
            .filter(|&last| is_own_folder || steps.rows_up_to(Some(last)).any(|(step, _)| step == last));
        if last.is_none() {
            let is_a_record = |name: &&String| name.ends_with(events::SUFFIX) || *name == EVALUATIONS.name;
            folder.names()?.iter().filter(is_a_record).try_for_each(|name| folder.set_aside(name))?;
        }
        if !read_text(&folder.path(report::FILE)).is_ok_and(|page| last.is_some() && report::is_ours(&page)) {
            folder.set_aside(report::FILE)?;
        }
        folder.write_if_changed(SETTINGS, run.settings.file.as_bytes())?;

        let mut report = Report::new(run, placement);
        for (step, row) in steps.rows_up_to(last) {
            let [loss, grad_norm, lr, tokens_per_second] =
                [1, 3, 4, 6].map(|column| number(&row, column).unwrap_or(f64::NAN));
            report.update(Update::Step(StepFigures { step, loss, grad_norm, lr, tokens_per_second }));
        }
        for (step, row) in evaluations.rows_up_to(last) {
            report.update(Update::HeldOut { step, loss: number(&row, 1).unwrap_or(f64::NAN) });
        }

        let continued = |table: EarlierTable| table.continue_after(&folder, last, is_own_folder && in_place);
        let events_path = folder.path(&events::file_name());
        let events = File::create_new(&events_path).map_err(|cause| unwritten(&events_path, cause));
        let mut log = Self {
            steps: continued(steps)?,
            evaluations: run.held_out.as_ref().map(|_| continued(evaluations)).transpose()?,
            events_path,
            events,
            report: ReportThread::start(report, folder.clone())?,
            batch: run.recipe.batch as f64,
            flops_per_token: run.recipe.flops_per_token(),
            has_experts: match run.recipe.model {
                Model::Stack(stack) => stack.experts > 1,
                Model::Decoder(decoder) => decoder.experts.is_some(),
            },
            device: placement.device.clone(),
            transport: placement.backend.transport(),
        };
        log.write_events(&events::start(resumed_after.map_or(0, |step| step + 1)));
        Ok(log)
    }

    fn write_events(&mut self, bytes: &[u8]) {
        if let Ok(Err(cause)) = self.events.as_mut().map(|file| file.write_all(bytes)) {
            self.events = Err(unwritten(&self.events_path, cause));
        }
    }

    pub fn write_step(&mut self, record: &StepRecord) -> Result<()> {
        let StepRecord { step, loss, balance_loss, grad_norm, lr, seconds } = *record;
        let tokens_per_second = self.batch / seconds;
        let speed = [seconds * 1e3, tokens_per_second, tokens_per_second * self.flops_per_token / 1e12]
            .map(|figure| figure as f32);
        let mut scalars = vec![
            ("train/loss", loss),
            ("train/grad_norm", grad_norm),
            ("train/lr", lr),
            ("speed/step_ms", speed[0]),
            ("speed/tokens_per_second", speed[1]),
            ("speed/tflops", speed[2]),
        ];
        scalars.extend(self.has_experts.then_some(("train/balance_loss", balance_loss)));
        self.write_events(&events::scalars(step, &scalars));
        let figures = StepFigures {
            step,
            loss: loss.into(),
            grad_norm: grad_norm.into(),
            lr: lr.into(),
            tokens_per_second,
        };
        self.report.send(Update::Step(figures));
        self.steps.write((step, loss, balance_loss, grad_norm, lr, speed, &self.device, self.transport))
    }

    pub fn write_evaluation(&mut self, step: u64, result: &HeldOutLoss) -> Result<()> {
        let HeldOutLoss { loss, perplexity, tokens } = *result;
        self.write_events(&events::scalars(
            step,
            &[("eval/loss", loss as f32), ("eval/perplexity", perplexity as f32)],
        ));
        self.report.send(Update::HeldOut { step, loss });
        self.evaluations.as_mut().map_or(Ok(()), |table| table.write((step, loss, perplexity, tokens)))
    }

    /// Has the report say how the run ended, and waits until it is written.
    pub fn finish(self, ending: &Result<Ending>) -> Result<()> {
        self.report.send(Update::Ended(ending.clone()));
        self.report.finish().and(self.events.map(drop))
    }
}

/// The lines of a `run.toml` that name its two folders, if the run keeps its records apart from its checkpoints.
fn separate_folders(settings: &str) -> Option<(&str, Option<&str>)> {
    let line = |start| settings.lines().find(|line| line.starts_with(start));
    Some((line("output-dir = ")?, line("save = ")))
}
