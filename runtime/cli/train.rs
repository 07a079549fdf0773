//! `runtime train`.

use super::model::{ONLY_FOR_MODELS, SizeFlags};
use super::{ModelFlags, PlacementFlags, say};
use crate::Result;
use crate::error::{error, require};
use crate::model::{Mode, Preset, WORLD};
use crate::report::{Folder, TrainingReport};
use crate::train::{Settings, Training, save};
use clap::Args;
use std::path::PathBuf;

/// Train a model on any layout, or one of five presets on 2 x 2 ranks
#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    common: ModelFlags,
    #[command(flatten)]
    preset: PresetFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Presets, in place of a model")]
struct PresetFlags {
    /// The preset [default: tp_ar]
    #[arg(long, value_enum, conflicts_with_all = ONLY_FOR_MODELS)]
    mode: Option<Mode>,
    /// Steps before those that are measured
    #[arg(long, default_value_t = 3, conflicts_with_all = ONLY_FOR_MODELS)]
    warmup: u64,
    /// Steps to measure
    #[arg(long, default_value_t = 8, conflicts_with_all = ONLY_FOR_MODELS)]
    cycles: u64,
    /// The run's name in the files of --output-dir [default: the mode]
    #[arg(long, value_name = "NAME", conflicts_with_all = ONLY_FOR_MODELS)]
    config: Option<String>,
    /// Run the first measured step without a graph, between the CUDA profiler's start and stop
    #[arg(long, conflicts_with_all = ONLY_FOR_MODELS)]
    profile_capture: bool,
    /// Write a Perfetto trace of the measured steps. It stamps every op, which slows a step
    #[arg(long, value_name = "FILE", conflicts_with_all = ONLY_FOR_MODELS)]
    trace: Option<PathBuf>,
}

impl Flags {
    fn settings(&self) -> Result<Settings> {
        let SizeFlags { batch, d_model, hidden, pp_microbatches, .. } = self.common.sizes;
        let PresetFlags { mode, warmup, cycles, profile_capture, .. } = self.preset;
        let mode = mode.unwrap_or(if pp_microbatches.is_some() { Mode::Pp } else { Mode::TpAr });
        let (given, dtype) = (self.common.microbatches(), self.common.sizes.dtype());
        require!(
            given.is_none_or(|count| count <= batch.max(1)),
            "{} microbatches are more than the {batch} rows of --batch",
            given.unwrap_or(0)
        );
        let settings = Settings {
            preset: Preset { mode, batch, d_model, hidden, microbatches: given.unwrap_or(4), dtype },
            warmup,
            cycles,
            profile: profile_capture,
            timeline: self.common.run.output_dir.is_some(),
            export: self.common.run.save.is_some(),
        };
        settings.validate().map(|()| settings)
    }

    pub fn run(self) -> Result<()> {
        require!(!self.common.has_model(), "this build trains only the presets");
        let settings = self.settings()?;
        let open = |path: &Option<PathBuf>| path.as_deref().map(Folder::open).transpose();
        let (output, export) = (open(&self.common.run.output_dir)?, open(&self.common.run.save)?);
        let trace = self.preset.trace.as_deref().map(Folder::open_for).transpose()?;
        let (placement, job) = self.placement.choose(WORLD)?;
        let mut training = Training::new(settings, placement.venue)?;
        training.traced = trace.is_some();
        training.check_memory(&placement)?;
        if job.is_origin() {
            say(format_args!("running on   {}\n", placement.description));
        }

        let Some(outcome) = job.run(|rank| training.run(rank))? else { return Ok(()) };
        let config = self.preset.config.as_deref().unwrap_or(settings.preset.mode.name());
        let report = TrainingReport { config, training: &training, placement: &placement, outcome: &outcome };
        match output {
            Some(folder) => report.write(&folder)?,
            None => say(&report),
        }
        trace.iter().try_for_each(|file| report.write_trace(file))?;
        if let Some(failure) = outcome.failure() {
            return Err(error!(Failed, "a check failed: {failure}"));
        }
        export.map_or(Ok(()), |folder| save(&folder, &settings.preset.weights(), &outcome.weights))
    }
}
