//! `runtime train`.

use super::model::{ONLY_FOR_MODELS, StackSizes, describe};
use super::progress::ProgressDisplay;
use super::{ModelFlags, PlacementFlags, say, train_language};
use crate::error::{error, require};
use crate::files::Folder;
use crate::launch::{Job, Placement, signals};
use crate::model::Optimizer;
use crate::tools::presets::{Mode, Preset, Settings, Training, TrainingReport, WORLD};
use crate::train::{
    Dataset, Ending, PretrainedFile, RunEvent, RunFiles, TrainingData, TrainingRun, check_recipe,
};
use crate::{Error, Result};
use clap::Args;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// Train a language model or a stack of blocks on any layout, or one of five presets on 2 x 2 ranks
#[derive(Args)]
pub struct TrainFlags {
    /// Write a Perfetto trace of a preset's measured steps, or a model's last three. It times every op, which slows a step
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Run one step without a graph, between the CUDA profiler's start and stop: a model's fourth, or a preset's first measured one
    #[arg(long)]
    profile_capture: bool,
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
}

/// A model's run that is ready to start.
pub(super) struct PreparedRun {
    pub run: TrainingRun,
    pub placement: Placement,
    pub job: Job,
    /// Lines for the data, and for whatever else this kind of model reports.
    pub summary: String,
    /// A stack's data, in which to look for the cause of a loss that is not finite.
    pub rows: Option<Arc<Dataset>>,
}

impl TrainFlags {
    fn settings(&self) -> Result<Settings> {
        self.common.language.refuse_all()?;
        let StackSizes { batch, d_model, hidden, dtype } = self.common.sizes.of_stack();
        let PresetFlags { mode, warmup, cycles, .. } = self.preset;
        let pp_microbatches = self.common.sizes.pp_microbatches;
        let mode = mode.unwrap_or(if pp_microbatches.is_some() { Mode::Pp } else { Mode::TpAr });
        let given = self.common.microbatches();
        require!(
            given.is_none_or(|count| count <= batch.max(1)),
            "{} microbatches are more than the {batch} tokens of --batch",
            given.unwrap_or(0)
        );
        let settings = Settings {
            preset: Preset { mode, batch, d_model, hidden, microbatches: given.unwrap_or(4), dtype },
            warmup,
            cycles,
            profile: self.profile_capture,
            timeline: self.common.run.output_dir.is_some(),
            export: self.common.run.save.is_some(),
        };
        settings.validate().map(|()| settings)
    }

    pub fn run(self) -> Result<()> {
        if self.common.has_model() { self.train_model() } else { self.train_preset() }
    }

    /// The checkpoint that a language model's run goes on from.
    pub(super) fn language_checkpoint(&self) -> Option<&Path> {
        self.common.run.resume.as_deref().filter(|_| self.common.has_language_model())
    }

    fn prepare_stack(&self, files: RunFiles) -> Result<PreparedRun> {
        let recipe = self.common.recipe()?;
        let (rows, initial) = files.open_inputs(&recipe)?;
        let summary = match &rows {
            Some(data) => {
                format!(
                    "data         {} rows of {} and {}\n",
                    data.rows(),
                    data.inputs.name,
                    data.targets.name
                )
            }
            None => {
                format!("data         random tokens and a fixed random teacher, from seed {}\n", recipe.seed)
            }
        };
        let rows = rows.map(Arc::new);
        let data = rows.clone().map(|rows| rows as Arc<dyn TrainingData>);
        let run = TrainingRun::new(recipe, self.common.steps(), files, data, initial)?;
        let (placement, job) = self.placement.choose(recipe.mesh().world())?;
        Ok(PreparedRun { run, placement, job, summary, rows })
    }

    fn train_model(&self) -> Result<()> {
        let files = RunFiles { trace: self.trace.clone(), ..self.common.files() };
        let PreparedRun { mut run, placement, mut job, summary, rows } = if self.common.has_language_model() {
            train_language::prepare(&self.common, &self.placement, files)?
        } else {
            self.prepare_stack(files)?
        };
        run.profiles = self.profile_capture;
        check_recipe(&run.recipe, &placement, 0)?;
        job.agree_on("the data's rows", run.data.as_ref().map_or(0, |data| data.samples()));
        job.agree_on("the checkpoint's step", run.initial.progress().step);
        if run.files.save.is_some() {
            signals::defer_first_signal();
        }
        if job.is_origin() {
            say(format_args!("running on   {}\n{}", placement.description, describe(&run.recipe)));
            say(format_args!("{summary}{}", sources(&run)));
        }

        let progress = Mutex::new(ProgressDisplay::new(&run, &placement));
        let show = |event: RunEvent| progress.lock().unwrap_or_else(PoisonError::into_inner).show(event);
        // Every rank's process exits with the run's ending, and only rank 0's prints it.
        let own = OnceLock::new();
        let on_rank_0 =
            job.run(|rank| run.train(rank, &placement, &show).map(|ending| *own.get_or_init(|| ending)));
        drop(progress);
        let on_rank_0 = on_rank_0?;
        if let Some(&Ending::NonFinite(step)) = own.get() {
            return Err(not_finite(&run, rows.as_deref(), step));
        }
        if let Some(Ending::Stopped(step)) = on_rank_0 {
            let folder = run.files.save.unwrap_or_default();
            say(format_args!(
                "stopped      at step {step}, as asked. Go on with --resume {}\n",
                folder.display()
            ));
        }
        Ok(())
    }

    fn train_preset(&self) -> Result<()> {
        let settings = self.settings()?;
        let open = |path: &Option<PathBuf>| path.as_deref().map(Folder::open).transpose();
        let output = open(&self.common.run.output_dir)?;
        let export = open(&self.common.run.save)?;
        let trace = self.trace.as_deref().map(Folder::open_for).transpose()?;
        let (placement, job) = self.placement.choose(WORLD)?;
        let mut training = Training::new(settings, placement.backend)?;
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
        export.map_or(Ok(()), |folder| training.export(&folder, &outcome))
    }
}

/// Lines for a checkpoint or `--init`, and for a learning rate that runs out before the steps do.
fn sources(run: &TrainingRun) -> String {
    let mut text = String::new();
    if let Some(checkpoint) = run.initial.checkpoint() {
        text +=
            &format!("resuming     {} after step {}\n", checkpoint.path.display(), checkpoint.progress.step);
        if !checkpoint.changes.is_empty() {
            text += &format!("changed      {}\n", checkpoint.changes.join(", "));
        }
    } else if let Some(PretrainedFile { path, first_layer }) = &run.files.init {
        text += &format!("weights      {}, from its layer {first_layer} on\n", path.display());
    }
    let Optimizer { warmup, decay_steps, .. } = run.recipe.optimizer;
    let last = warmup.saturating_add(decay_steps);
    if decay_steps > 0 && last < run.steps {
        text +=
            &format!("note         the learning rate is 0 after step {last}: later steps change no weight\n");
    }
    text
}

fn not_finite(run: &TrainingRun, rows: Option<&Dataset>, step: u64) -> Error {
    let position = run.position(step - 1);
    let rows = rows.map(|data| match data.first_not_finite(position, run.recipe.batch) {
        Some((row, name)) => format!(", because row {row} of {name} is not finite in f32"),
        None => format!(", whose rows start at row {position} of the data"),
    });
    error!(
        Failed,
        "the loss or a gradient is not finite at step {step}{}. Any checkpoint is as it was",
        rows.unwrap_or_default()
    )
}
