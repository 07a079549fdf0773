//! `runtime train`.

use super::model::{ONLY_FOR_MODELS, StackSizes, describe};
use super::progress::ProgressDisplay;
use super::unused::note_unused;
use super::{ModelFlags, PlacementFlags, resolved, say, train_language};
use crate::error::{error, require};
use crate::files::Folder;
use crate::launch::{Backend, Job, Placement, signals};
use crate::model::{Optimizer, Parallelism, Recipe};
use crate::tools::plan::MemoryBudget;
use crate::tools::presets::{Mode, Preset, Settings, Training, TrainingReport, WORLD};
use crate::train::{
    CheckpointHeader, Dataset, Ending, InitialState, PretrainedFile, RunEvent, RunFiles, TrainingData,
    TrainingRun, check_recipe, describe_weights,
};
use crate::{Error, Result};
use clap::Args;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

const ABOUT: &str =
    "Train a language model or a stack of blocks on any layout, or one of five presets on 2 x 2 ranks";
const HELP: &str = "\
{about}

  runtime train --model HuggingFaceTB/SmolLM2-135M --data notes.txt --save out
  runtime train --resume out
  runtime train run.toml

{usage-heading} {usage}

{all-args}";

#[derive(Args)]
#[command(about = ABOUT, help_template = HELP)]
pub struct TrainFlags {
    #[command(flatten)]
    common: ModelFlags,
    #[command(flatten)]
    placement: PlacementFlags,
    /// Write a Perfetto trace of a preset's measured steps, or a model's last three. It times every op, which slows a step
    #[arg(long, value_name = "FILE", help_heading = "Profiling")]
    trace: Option<PathBuf>,
    /// Run one step without a graph, between the CUDA profiler's start and stop: a model's fourth, or a preset's first measured one
    #[arg(long, help_heading = "Profiling")]
    profile_capture: bool,
    #[command(flatten)]
    preset: PresetFlags,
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
        require!(
            self.common.sizes.dtype != Some(super::model::DTypeFlag::Fp8),
            "the presets run in f32 or bf16, and --dtype fp8 needs --model"
        );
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

    fn prepare_stack(&self, files: RunFiles) -> Result<PreparedRun> {
        let recipe = self.common.recipe()?;
        let rows = files.open_data(&recipe)?;
        let is_needed = files.save.is_some() || files.resume.is_some();
        let data_identity = rows.as_ref().filter(|_| is_needed).map(Dataset::identity).transpose()?;
        let initial = files.initial_state(&recipe, data_identity.as_ref())?;
        if let Some(path) = files.resume.as_deref().filter(|_| rows.is_none()) {
            require!(
                CheckpointHeader::open(path)?.value("data-rows")? == "none",
                "{} was trained on data, and this run would go on with random rows: give --data and --targets",
                path.display()
            );
        }
        if rows.is_some() && !matches!(initial, InitialState::Fresh) && files.resume.is_none() {
            note_unused(&["seed"], "neither the weights nor the tokens are random");
        }
        let mut summary = match &rows {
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
        if files.resume.is_some() && files.save.is_none() {
            summary += "note         there is no --save, so the trained weights will not be kept\n";
        }
        let rows = rows.map(Arc::new);
        let data = rows.clone().map(|rows| rows as Arc<dyn TrainingData>);
        let run = TrainingRun {
            data_identity,
            ..TrainingRun::new(recipe, self.common.steps(), files, data, initial)?
        };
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
        run.settings = resolved::resolve(&self.common, &run.recipe, &mut job)?;
        check_recipe(&run.recipe, &placement, 0)
            .map_err(|error| with_advice(error, &run.recipe, &placement))?;
        note_unused_flags(&run.recipe);
        note_missing_profiler(&placement);
        let hashes = run.data_identity.iter().flat_map(|data| &data.parts).map(|(_, hash)| hash);
        job.agree_on("the data's hashes", format_args!("{:x?}", Vec::from_iter(hashes)));
        job.agree_on("the data's rows", run.data.as_ref().map_or(0, |data| data.samples()));
        job.agree_on("the checkpoint's step", run.initial.progress().step);
        if run.files.save.is_some() {
            signals::defer_first_signal();
        }
        if job.is_origin() {
            say(format_args!("running on   {}\n{}", placement.description, describe(&run.recipe)));
            say(format_args!("{summary}{}", sources(&run)?));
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

    /// Names the flags that a preset accepts and has no use for.
    fn check_preset_flags(&self, mode: Mode) -> Result<()> {
        if let Some(file) = self.common.file.as_ref().filter(|_| self.preset.mode.is_none()) {
            return Err(error!(Input, "{} names no model, and no preset's mode", file.display()));
        }
        if let Some(name) = &self.preset.config {
            let is_a_file =
                [".toml", ".json", ".yaml", ".yml"].iter().any(|extension| name.ends_with(extension));
            require!(
                !is_a_file,
                "--config {name} would only name a preset's run. To take settings from a TOML file, use `runtime train FILE`"
            );
        }
        if self.common.run.output_dir.is_none() && self.trace.is_none() {
            note_unused(&["config"], "it names the run in the files of --output-dir and --trace");
        }
        if mode != Mode::Pp {
            note_unused(&["microbatches", "pp-microbatches"], "of the presets, only `pp` has microbatches");
        }
        if mode.has_experts() {
            note_unused(&["hidden"], "a preset's experts have the width --d-model");
        }
        Ok(())
    }

    fn train_preset(&self) -> Result<()> {
        let settings = self.settings()?;
        self.check_preset_flags(settings.preset.mode)?;
        let output = self.common.run.output_dir.as_deref().map(Folder::open).transpose()?;
        let export = self.common.run.save.as_deref();
        export.iter().try_for_each(|folder| {
            Training::check_export(folder).and_then(|()| Folder::open(folder).map(drop))
        })?;
        let trace = self.trace.as_deref().map(Folder::open_for).transpose()?;
        let (placement, job) = self.placement.choose(WORLD)?;
        let mut training = Training::new(settings, placement.backend)?;
        training.traced = trace.is_some();
        training.check_memory(&placement)?;
        note_missing_profiler(&placement);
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
        export.map_or(Ok(()), |folder| training.export(folder, &outcome))
    }
}

/// The start-up lines that say where the weights come from, and that warn if the learning rate reaches 0 before the
/// last step.
fn sources(run: &TrainingRun) -> Result<String> {
    let mut text = String::new();
    if let Some(checkpoint) = run.initial.checkpoint() {
        text +=
            &format!("resuming     {} after step {}\n", checkpoint.path.display(), checkpoint.progress.step);
        if !checkpoint.changes.is_empty() {
            text += &format!("changed      {}\n", checkpoint.changes.join(", "));
        }
    } else if let Some(PretrainedFile { path, first_layer }) = &run.files.init {
        let weights = describe_weights(path)?.unwrap_or(path.display().to_string());
        text += &format!("weights      {weights}, from its layer {first_layer} on\n");
    }
    let Optimizer { warmup, constant_steps, decay_steps, min_learning_rate, .. } = run.recipe.optimizer;
    let last = warmup.saturating_add(constant_steps).saturating_add(decay_steps);
    if decay_steps > 0 && last < run.steps && min_learning_rate == 0.0 {
        text +=
            &format!("note         the learning rate is 0 after step {last}: later steps change no weight\n");
    }
    Ok(text)
}

/// If a run was refused for lack of memory, appends flags with which it would fit to the error.
fn with_advice(refusal: Error, recipe: &Recipe, placement: &Placement) -> Error {
    let budget = MemoryBudget::Placement(placement);
    if budget.fits(recipe) {
        return refusal;
    }
    Error::new(refusal.kind(), format!("{refusal}. {}", budget.advice(recipe)))
}

fn note_missing_profiler(placement: &Placement) {
    if placement.backend == Backend::Cpu {
        note_unused(&["profile-capture"], "the CUDA profiler needs a GPU");
    }
}

fn note_unused_flags(recipe: &Recipe) {
    if recipe.parallelism.tp == 1 {
        note_unused(&["sp"], "--tp is 1");
    }
    if recipe.parallelism.dp == 1 && recipe.parallelism.shard_optimizer {
        note_unused(&["shard-optimizer"], "--dp is 1");
    }
    if recipe.parallelism.pp * recipe.parallelism.microbatches * recipe.parallelism.chunks == 1
        && recipe.parallelism.schedule != Parallelism::ALONE.schedule
    {
        note_unused(&["schedule"], "there is one stage and one microbatch");
    }
    if recipe.optimizer.decay_steps == 0 {
        note_unused(&["min-lr"], "the learning rate does not fall, since --lr-decay-steps is 0");
    }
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
