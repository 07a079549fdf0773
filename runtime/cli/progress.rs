//! What a model's run prints as it goes: a bar on a terminal, and plain lines elsewhere.

use super::say;
use crate::train::{RunEvent, StepRecord, TrainingRun};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

/// A run has about this many plain lines, and more if they would be further apart than `SILENCE`.
const LINES: u64 = 20;
const SILENCE: Duration = Duration::from_secs(30);
const REDRAW: Duration = Duration::from_millis(100);

pub struct ProgressDisplay<'a> {
    run: &'a TrainingRun,
    bar: Option<ProgressBar>,
    /// When the figures were last shown, and the steps and their seconds since.
    shown: Option<Instant>,
    steps: u64,
    seconds: f64,
}

impl<'a> ProgressDisplay<'a> {
    pub fn new(run: &'a TrainingRun) -> Self {
        Self { run, bar: None, shown: None, steps: 0, seconds: 0.0 }
    }

    pub fn show(&mut self, event: RunEvent) {
        match event {
            RunEvent::Step(record) => self.step(record),
            RunEvent::Saved { path, step } => {
                let line = || say(format_args!("saved        {} at step {step}\n", path.display()));
                self.bar.as_ref().map_or_else(line, |bar| bar.suspend(line));
            }
        }
    }

    fn step(&mut self, StepRecord { step, loss, seconds, .. }: StepRecord) {
        let TrainingRun { recipe, steps: last, .. } = *self.run;
        if self.shown.is_none() && std::io::stdout().is_terminal() {
            self.bar = bar(step, last);
        }
        self.steps += 1;
        self.seconds += seconds;
        let pause = if self.bar.is_some() { REDRAW } else { SILENCE };
        let is_due = self.shown.is_none_or(|shown| shown.elapsed() > pause);
        if !(is_due || step == last || step.is_multiple_of(last.div_ceil(LINES))) {
            return;
        }
        let tokens_per_second = self.steps as f64 * recipe.batch as f64 / self.seconds;
        let tflops = tokens_per_second * recipe.flops_per_token() / 1e12;
        let figures = format!("loss {loss:.4e}  {tokens_per_second:.0} rows/s  {tflops:.3} TFLOP/s");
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
