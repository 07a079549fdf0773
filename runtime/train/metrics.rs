//! `metrics.csv` and `eval.csv`: a row for each step and for each evaluation, written as the run goes.

use super::{HeldOutLoss, TrainingRun};
use crate::Result;
use crate::backend::Step;
use crate::error::error;
use crate::launch::Placement;
use crate::model::metric;
use serde::Serialize;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

const EVALUATIONS_HEADER: &str = "step,loss,perplexity,tokens\n";
const STEPS_HEADER: &str =
    "step,loss,balance_loss,grad_norm,lr,step_ms,rows_per_second,tflops,device,transport\n";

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

pub(super) struct MetricsFiles {
    steps: StepLog,
    /// Only a run with held-out data has it.
    evaluations: Option<StepLog>,
    batch: f64,
    flops_per_token: f64,
    device: String,
    transport: &'static str,
}

impl MetricsFiles {
    /// Keeps the rows of an earlier run up to the step that this one starts after.
    pub fn open(folder: &Path, run: &TrainingRun, placement: &Placement) -> Result<Self> {
        let resumed_after = run.initial.checkpoint().map(|checkpoint| checkpoint.progress.step);
        let open = |name, header| StepLog::open(folder.join(name), header, resumed_after);
        Ok(Self {
            steps: open("metrics.csv", STEPS_HEADER)?,
            evaluations: run.held_out.as_ref().map(|_| open("eval.csv", EVALUATIONS_HEADER)).transpose()?,
            batch: run.recipe.batch as f64,
            flops_per_token: run.recipe.flops_per_token(),
            device: placement.device.clone(),
            transport: placement.backend.transport(),
        })
    }

    pub fn write(&mut self, record: &StepRecord) -> Result<()> {
        let StepRecord { step, loss, balance_loss, grad_norm, lr, seconds } = *record;
        let tokens_per_second = self.batch / seconds;
        let speed = [seconds * 1e3, tokens_per_second, tokens_per_second * self.flops_per_token / 1e12]
            .map(|figure| figure as f32);
        self.steps.write((step, loss, balance_loss, grad_norm, lr, speed, &self.device, self.transport))
    }

    pub fn write_evaluation(&mut self, step: u64, result: &HeldOutLoss) -> Result<()> {
        let row = (step, result.loss, result.perplexity, result.tokens);
        self.evaluations.as_mut().map_or(Ok(()), |log| log.write(row))
    }
}

/// A CSV file whose first column is a step's number.
struct StepLog {
    path: PathBuf,
    writer: csv::Writer<File>,
}

impl StepLog {
    fn open(path: PathBuf, header: &str, last_kept: Option<u64>) -> Result<Self> {
        let open = || {
            let mut file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
            let kept = last_kept.map_or(Ok(0), |last| length_up_to(&file, header, last))?;
            file.set_len(kept)?;
            file.seek(SeekFrom::Start(kept))?;
            file.write_all(if kept == 0 { header.as_bytes() } else { &[] }).map(|()| file)
        };
        Ok(Self { writer: csv::Writer::from_writer(open().map_err(|cause| unwritten(&path, cause))?), path })
    }

    fn write(&mut self, row: impl Serialize) -> Result<()> {
        let written = self.writer.serialize(row).map_err(io::Error::from).and_then(|()| self.writer.flush());
        written.map_err(|cause| unwritten(&self.path, cause))
    }
}

/// The length of the file's start that holds this header and the complete rows up to the step `last`.
fn length_up_to(file: &File, header: &str, last: u64) -> io::Result<u64> {
    let mut reader = BufReader::new(file);
    let mut line = Vec::new();
    let mut length = 0;
    while reader.read_until(b'\n', &mut line)? > 0 {
        let text = String::from_utf8_lossy(&line);
        let step = text.split_once(',').and_then(|(step, _)| step.parse::<u64>().ok());
        let is_kept = if length == 0 {
            text == header
        } else {
            text.ends_with('\n') && step.is_some_and(|step| step <= last)
        };
        if !is_kept {
            break;
        }
        length += line.len() as u64;
        line.clear();
    }
    Ok(length)
}

fn unwritten(path: &Path, cause: io::Error) -> crate::Error {
    error!(Failed, "{} cannot be written: {cause}", path.display())
}
