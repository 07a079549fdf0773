//! `runtime train`.

use super::{PlacementFlags, say};
use crate::Result;
use crate::error::{error, require};
use crate::model::{Mode, Preset, WORLD};
use crate::plan::DType;
use crate::report::{Folder, TrainingReport};
use crate::train::{Settings, Training, save};
use clap::{Args, ValueEnum};
use std::path::PathBuf;

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    /// With f32 master weights and gradients
    Bf16,
}

/// Train one of five reference models on 2 x 2 ranks
#[derive(Args)]
pub struct Flags {
    /// The model [default: tp_ar]
    #[arg(long, value_enum)]
    mode: Option<Mode>,
    /// Rows for each data-parallel replica
    #[arg(long, default_value_t = 64)]
    batch: u64,
    /// The width of the input and output
    #[arg(long, default_value_t = 512)]
    d_model: u64,
    /// The width between the two layers
    #[arg(long, default_value_t = 1024)]
    hidden: u64,
    /// Pieces that `pp` cuts the batch into; the other modes take it whole [default: 4]
    #[arg(long)]
    microbatches: Option<u64>,
    /// The same as --microbatches, and implies `--mode pp` where no mode is given
    #[arg(long, value_name = "MICROBATCHES", conflicts_with = "microbatches")]
    pp_microbatches: Option<u64>,
    /// The type of weights and activations
    #[arg(long, value_enum, default_value = "f32")]
    dtype: Precision,
    /// Steps before those that are measured
    #[arg(long, default_value_t = 3)]
    warmup: u64,
    /// Steps to measure
    #[arg(long, default_value_t = 8)]
    cycles: u64,
    /// Write each rank's CSV and JSON files here, and print no table
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// The run's name in those files [default: the mode]
    #[arg(long, value_name = "NAME")]
    config: Option<String>,
    /// Export the trained weights to DIR/model.safetensors
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    /// Run the first measured step without a graph, between the CUDA profiler's start and stop
    #[arg(long)]
    profile_capture: bool,
    /// Write a Perfetto trace of the measured steps. It stamps every op, which slows a step
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    placement: PlacementFlags,
}

impl Flags {
    fn settings(&self) -> Result<Settings> {
        let mode = self.mode.unwrap_or(if self.pp_microbatches.is_some() { Mode::Pp } else { Mode::TpAr });
        let given = self.pp_microbatches.or(self.microbatches);
        require!(
            given.is_none_or(|count| count <= self.batch.max(1)),
            "{} microbatches are more than the {} rows of --batch",
            given.unwrap_or(0),
            self.batch
        );
        let dtype = match self.dtype {
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::Bf16,
        };
        let Self { batch, d_model, hidden, warmup, cycles, .. } = *self;
        let settings = Settings {
            preset: Preset { mode, batch, d_model, hidden, microbatches: given.unwrap_or(4), dtype },
            warmup,
            cycles,
            profile: self.profile_capture,
            timeline: self.output_dir.is_some(),
            export: self.save.is_some(),
        };
        settings.validate().map(|()| settings)
    }

    pub fn run(self) -> Result<()> {
        let settings = self.settings()?;
        let open = |path: &Option<PathBuf>| path.as_deref().map(Folder::open).transpose();
        let (output, export) = (open(&self.output_dir)?, open(&self.save)?);
        let trace = self.trace.as_deref().map(Folder::open_for).transpose()?;
        let (placement, job) = self.placement.choose(WORLD)?;
        let mut training = Training::new(settings, placement.venue)?;
        training.traced = trace.is_some();
        training.check_memory(&placement)?;
        if job.is_origin() {
            say(format_args!("running on   {}\n", placement.description));
        }

        let Some(outcome) = job.run(|rank| training.run(rank))? else { return Ok(()) };
        let config = self.config.as_deref().unwrap_or(settings.preset.mode.name());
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
