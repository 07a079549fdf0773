//! What a model's run prints as it goes: a bar on a terminal, and plain lines elsewhere.

use super::say;
use crate::launch::{Backend, Placement};
use crate::model::{Model, Recipe};
use crate::program::DType;
use crate::train::{HeldOutLoss, RunEvent, StepRecord, TrainingRun};
use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

/// A run has about this many plain lines, and more if they would be further apart than `MAX_LINE_INTERVAL`.
const LINES: u64 = 20;
const MAX_LINE_INTERVAL: Duration = Duration::from_secs(30);
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
/// The first step includes set-up work, so the time left is estimated from this step, or from the first slow one.
const ESTIMATE_STEP: u64 = 3;
const SLOW_STEP_SECONDS: f64 = 10.0;

/// NVIDIA's figures for dense bf16 GEMMs, in TFLOP/s, by a word or two of the GPU's name. The first match counts.
const PEAK_TFLOPS: [(&str, f64); 6] = [
    ("H100 PCIe", 756.0),
    ("H100 NVL", 835.0),
    ("H200 NVL", 835.0),
    ("H100", 989.0),
    ("H200", 989.0),
    ("A100", 312.0),
];

pub struct ProgressDisplay<'a> {
    run: &'a TrainingRun,
    /// The peak TFLOP/s of all the run's GPUs together, where it is known.
    peak_tflops: Option<f64>,
    bar: Option<ProgressBar>,
    /// When the figures were last shown. `steps` and `seconds` count from then.
    shown: Option<Instant>,
    steps: u64,
    seconds: f64,
    /// Whether a language model's run has yet to say how long it will take.
    estimate_pending: bool,
    evaluation_seconds: f64,
}

impl<'a> ProgressDisplay<'a> {
    pub fn new(run: &'a TrainingRun, placement: &Placement) -> Self {
        Self {
            run,
            peak_tflops: peak_tflops(&run.recipe, placement),
            bar: None,
            shown: None,
            steps: 0,
            seconds: 0.0,
            estimate_pending: matches!(run.recipe.model, Model::Decoder(_)),
            evaluation_seconds: 0.0,
        }
    }

    pub fn show(&mut self, event: RunEvent) {
        match event {
            RunEvent::Step(record) => {
                self.step(record);
                self.print_time_left(record);
            }
            RunEvent::Evaluated { step, result, seconds } => {
                self.evaluation_seconds = seconds;
                self.line(&format!("held out     {} at step {step}", describe_loss(&result)));
            }
            RunEvent::Saved { path, step } => {
                self.line(&format!("saved        {} at step {step}", path.display()))
            }
        }
    }

    fn line(&self, text: &str) {
        let print = || say(format_args!("{text}\n"));
        self.bar.as_ref().map_or_else(print, |bar| bar.suspend(print));
    }

    fn print_time_left(&mut self, StepRecord { step, seconds, .. }: StepRecord) {
        let is_due = step - self.run.initial.progress().step >= ESTIMATE_STEP || seconds > SLOW_STEP_SECONDS;
        let steps_left = self.run.steps - step;
        if !(self.estimate_pending && is_due && steps_left > 0) {
            return;
        }
        self.estimate_pending = false;
        let evaluations =
            self.run.held_out.as_ref().map_or(0, |held_out| steps_left.div_ceil(held_out.every));
        let left = steps_left as f64 * seconds + evaluations as f64 * self.evaluation_seconds;
        let left = HumanDuration(Duration::from_secs_f64(left.clamp(1.0, 1e12)));
        self.line(&format!("expected     about {left} more"));
    }

    fn step(&mut self, StepRecord { step, loss, seconds, .. }: StepRecord) {
        let TrainingRun { recipe, steps: last, .. } = *self.run;
        if self.shown.is_none() && std::io::stdout().is_terminal() {
            self.bar = bar(step, last);
        }
        self.steps += 1;
        self.seconds += seconds;
        let pause = if self.bar.is_some() { REDRAW_INTERVAL } else { MAX_LINE_INTERVAL };
        let is_due = self.shown.is_none_or(|shown| shown.elapsed() > pause);
        if !(is_due || step == last || step.is_multiple_of(last.div_ceil(LINES))) {
            return;
        }
        let tokens_per_second = self.steps as f64 * recipe.batch as f64 / self.seconds;
        let tflops = tokens_per_second * recipe.flops_per_token() / 1e12;
        let figures = match recipe.model {
            Model::Stack(_) => format!("loss {loss:.4e}  {tokens_per_second:.0} rows/s  {tflops:.3} TFLOP/s"),
            Model::Decoder(_) => {
                let of_peak = self.peak_tflops.map(|peak| format!("  {:.1}% of peak", 100.0 * tflops / peak));
                let of_peak = of_peak.unwrap_or_default();
                format!("loss {loss:.4}  {tokens_per_second:.0} tokens/s  {tflops:.3} TFLOP/s{of_peak}")
            }
        };
        match &self.bar {
            Some(bar) => {
                bar.set_message(figures);
                bar.set_position(step);
            }
            None => say(format_args!("step {:<7} {figures}\n", format!("{step}/{last}"))),
        }
        self.shown = Some(Instant::now());
        self.steps = 0;
        self.seconds = 0.0;
    }
}

impl Drop for ProgressDisplay<'_> {
    /// The bar stays, with its last figures, and what follows starts on a new line.
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.abandon();
            say("\n");
        }
    }
}

/// A progress bar, unless the terminal cannot redraw a line.
fn bar(step: u64, last: u64) -> Option<ProgressBar> {
    let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}  {eta} left").ok()?;
    let bar = ProgressBar::with_draw_target(Some(last), ProgressDrawTarget::stdout());
    let bar = bar.with_style(style).with_position(step);
    bar.reset_eta();
    (!bar.is_hidden()).then_some(bar)
}

fn peak_tflops(recipe: &Recipe, placement: &Placement) -> Option<f64> {
    let (_, peak) = PEAK_TFLOPS.iter().find(|(name, _)| placement.device.contains(name))?;
    let gpus = if placement.backend == Backend::SharedGpu { 1 } else { placement.world };
    (recipe.dtype == DType::Bf16 && placement.times_are_meaningful()).then_some(peak * gpus as f64)
}

/// A bar for work that leaves no trace on the screen. It shows only where standard error is a terminal.
pub(super) struct TransientBar(ProgressBar);

impl TransientBar {
    /// For work that every rank's process repeats. Only the process that the user started shows it.
    pub fn of_bytes() -> Self {
        let target = if super::source::is_origin() {
            ProgressDrawTarget::stderr()
        } else {
            ProgressDrawTarget::hidden()
        };
        Self::new("{msg} {wide_bar} {bytes}/{total_bytes}  {eta} left", target)
    }

    pub fn of_batches() -> Self {
        Self::new("{msg} {wide_bar} {pos}/{len}  {eta} left", ProgressDrawTarget::stderr())
    }

    fn new(template: &str, target: ProgressDrawTarget) -> Self {
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Self(
            ProgressBar::with_draw_target(None, target)
                .with_style(style)
                .with_finish(ProgressFinish::AndClear),
        )
    }

    pub fn show(&self, work: &str, done: u64, total: u64) {
        if self.0.message() != work {
            self.0.set_length(total);
            self.0.reset();
            self.0.set_message(work.to_string());
        }
        self.0.set_position(done);
    }
}

/// A count with commas between its thousands.
pub(super) fn grouped(count: u64) -> String {
    HumanCount(count).to_string()
}

/// A count with its noun, which is plural unless the count is 1.
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

pub(super) fn describe_loss(HeldOutLoss { loss, perplexity, tokens }: &HeldOutLoss) -> String {
    format!("loss {loss:.4}  perplexity {perplexity:.2}  over {} tokens", grouped(*tokens))
}
