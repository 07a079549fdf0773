//! Training a user's model: the loop, and the saves between its stretches.

use super::checkpoint::{self, Progress};
use super::metrics::Metrics;
use super::save_dir::SaveDir;
use super::{Checkpoint, Data, Part, Record, Start, gather};
use crate::backend::{Driver, Executor, Rank, Step};
use crate::error::{error, require};
use crate::files::Folder;
use crate::files::header;
use crate::launch::{Placement, signals};
use crate::model::{Recipe, StepState, Training};
use crate::program::RoutineId;
use crate::train::Trace;
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub const EXPORT: &str = "model.safetensors";
const TRACED_STEPS: usize = 3;
const MAX_STEPS: u64 = 1 << 48;
/// Their entries fit in a .safetensors header.
const MAX_TENSORS: usize = 150_000;

/// The files that a run reads and writes.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// Rows and targets.
    pub data: Option<[PathBuf; 2]>,
    /// Weights, and the first of their layers to take.
    pub init: Option<(PathBuf, usize)>,
    pub resume: Option<PathBuf>,
    pub save: Option<PathBuf>,
    pub save_every: Option<u64>,
    /// The folder for `metrics.csv`.
    pub metrics: Option<PathBuf>,
    pub trace: Option<PathBuf>,
}

impl Files {
    /// Opens and checks what a run reads. A checkpoint takes the place of initial weights.
    pub fn inputs(&self, recipe: &Recipe) -> Result<(Option<Data>, Start)> {
        let open = |[inputs, targets]: &[PathBuf; 2]| Data::open(inputs, targets, recipe.model.d_model);
        let data = self.data.as_ref().map(open).transpose()?;
        let start = match (&self.resume, &self.init) {
            (Some(path), _) => {
                Start::Resumed(Checkpoint::open(path, recipe, data.as_ref().map(Data::rows))?.into())
            }
            (None, Some((path, layer))) => Start::pretrained(path, &recipe.model, *layer)?,
            (None, None) => Start::Fresh,
        };
        Ok((data, start))
    }
}

/// What rank 0 tells as it goes.
pub enum Event<'a> {
    Step(Record),
    /// A file is in place, with the state after this step.
    Saved(&'a Path, u64),
}

/// How a run ended, and at which step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Finished(u64),
    /// A signal asked for it.
    Stopped(u64),
    /// Nothing was saved from that step on.
    NonFinite(u64),
}

/// A run whose files have been checked.
pub struct Run {
    pub recipe: Recipe,
    /// The step to stop at.
    pub steps: u64,
    pub data: Option<Data>,
    pub start: Start,
    pub files: Files,
}

impl Run {
    /// Refuses now what would otherwise fail after hours.
    pub fn new(recipe: Recipe, steps: u64, files: Files) -> Result<Self> {
        recipe.validate()?;
        require!(steps <= MAX_STEPS, "--steps {steps} is too large: the limit is {MAX_STEPS}");
        require!(files.save_every != Some(0), "--save-every is 0, and must be at least 1");
        let (data, start) = files.inputs(&recipe)?;
        let done = start.progress().step;
        require!(
            done <= steps,
            "--steps {steps} is the step to stop at, and the checkpoint is already at {done}"
        );
        if let Some(folder) = &files.save {
            let model = recipe.model;
            let tensors = model.layers * model.layer_weights(0, 0).len() * checkpoint::parts(&recipe).len();
            require!(
                tensors <= MAX_TENSORS,
                "--save would write {tensors} tensors, and the limit is {MAX_TENSORS}"
            );
            let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
            let resumed =
                if let Start::Resumed(checkpoint) = &start { identity(&checkpoint.path) } else { None };
            let there = identity(&folder.join(checkpoint::FILE));
            let name = folder.display();
            require!(
                there.is_none() || there == resumed,
                "{name} already has a checkpoint. Go on from it with --resume {name}, save elsewhere, or delete it"
            );
            require!(
                there.is_some() || !folder.join(EXPORT).exists(),
                "{name} already has a {EXPORT}, which the export would replace. Save elsewhere, or delete it"
            );
        }
        files.save.iter().chain(&files.metrics).try_for_each(|folder| Folder::open(folder).map(drop))?;
        files.trace.as_deref().map(Folder::open_for).transpose()?;
        Ok(Self { recipe, steps, data, start, files })
    }

    /// One rank's part. Only rank 0 writes files and tells the `listener`.
    pub fn on(&self, rank: &dyn Rank, placement: &Placement, listener: &dyn Fn(Event)) -> Result<Ending> {
        let leads = rank.rank() == 0;
        let progress = self.start.progress();
        let save_dir = self.files.save.as_deref().filter(|_| leads).map(SaveDir::lock).transpose()?;
        let training = self.recipe.lower(rank.rank());
        let timed: Vec<usize> =
            self.files.trace.iter().flat_map(|_| 0..training.program.main().ops.len()).collect();
        let mut executor = rank.load(&training.program, &timed)?;
        self.start.upload(&mut *executor, &training, &self.recipe.model)?;
        rank.barrier()?;

        let open = |folder| Metrics::open(folder, progress.step, &self.recipe, placement);
        let mut host = Host {
            run: self,
            rank,
            training: &training,
            listener: if leads { listener } else { &|_| {} },
            save_dir,
            metrics: self.files.metrics.as_deref().filter(|_| leads).map(open).transpose()?,
            failure: None,
            latest: Vec::new(),
            step: progress.step,
            state: StepState::Running,
        };
        let every = self.files.save_every.unwrap_or(u64::MAX);
        loop {
            executor.drive(
                RoutineId::MAIN,
                (every - host.step % every).min(self.steps - host.step),
                &mut host,
            )?;
            if matches!(host.state, StepState::NonFinite | StepState::Halted) {
                return Ok(Ending::NonFinite(host.step));
            }
            host.save(&mut *executor, Contents::Checkpoint)?;
            if host.state == StepState::Stopped || host.step == self.steps {
                break;
            }
        }
        host.save(&mut *executor, Contents::Export)?;
        host.write_trace(placement)?;
        let ending = if host.step == self.steps { Ending::Finished } else { Ending::Stopped };
        host.failure.map_or(Ok(ending(host.step)), Err)
    }

    /// The row of the data that the step after `done` steps starts at.
    pub fn position(&self, done: u64) -> u64 {
        let Progress { step, position } = self.start.progress();
        let rows = u128::from(position) + u128::from(done - step) * u128::from(self.recipe.batch);
        self.data.as_ref().map_or(0, |data| (rows % u128::from(data.rows())) as u64)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Contents {
    Checkpoint,
    Export,
}

/// One rank's side of a run, on the host.
struct Host<'a> {
    run: &'a Run,
    rank: &'a dyn Rank,
    training: &'a Training,
    listener: &'a dyn Fn(Event),
    save_dir: Option<SaveDir>,
    metrics: Option<Metrics>,
    /// Why `metrics.csv` cannot be written. The run then stops as for a signal, so that its work is saved.
    failure: Option<Error>,
    /// The last [`TRACED_STEPS`].
    latest: Vec<Step>,
    /// The steps reported. The device's count runs on after a stop.
    step: u64,
    state: StepState,
}

impl Driver for Host<'_> {
    fn feed(&mut self, step: u64, bytes: &mut [u8]) -> Result<()> {
        let data =
            self.run.data.as_ref().ok_or_else(|| error!(Input, "the recipe needs data, and has none"))?;
        data.feed(&self.training.feeds, self.run.position(step), bytes);
        Ok(())
    }

    fn wants_stop(&mut self) -> bool {
        signals::stop_requested() || self.failure.is_some()
    }

    fn report(&mut self, step: Step) -> ControlFlow<()> {
        self.step += 1;
        self.state = StepState::of(&step.metrics);
        let record = Record::new(self.step, &step);
        if let Some(Err(failure)) = self.metrics.as_mut().map(|metrics| metrics.write(&record)) {
            self.metrics = None;
            self.failure = Some(failure);
        }
        (self.listener)(Event::Step(record));
        self.latest.push(step);
        self.latest.drain(..self.latest.len().saturating_sub(TRACED_STEPS));
        if self.state == StepState::Running { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}

impl Host<'_> {
    fn write_trace(&self, placement: &Placement) -> Result<()> {
        let Some(path) = &self.run.files.trace else { return Ok(()) };
        let steps = self.rank.all_gather_value(&self.latest)?;
        if self.rank.rank() != 0 {
            return Ok(());
        }
        let programs: Vec<_> = (0..steps.len()).map(|rank| self.run.recipe.lower(rank).program).collect();
        let ranks: Vec<_> = programs.iter().zip(steps.iter().map(Vec::as_slice)).collect();
        Trace::new("model", placement, &ranks).write(&Folder::open_for(path)?)
    }

    /// Every rank brings its shards, and rank 0 writes them as they come.
    fn save(&self, executor: &mut dyn Executor, contents: Contents) -> Result<()> {
        let Run { recipe, data, files, .. } = self.run;
        let step = self.step;
        if files.save.is_none() {
            return Ok(());
        }
        let mut notes = BTreeMap::new();
        let mut name = EXPORT;
        let mut parts = &[Part::Master][..];
        let mut shares = None;
        if contents == Contents::Checkpoint {
            let progress = Progress { step, position: self.run.position(step) };
            notes = checkpoint::notes(recipe, data.as_ref().map(Data::rows), progress);
            name = checkpoint::FILE;
            parts = checkpoint::parts(recipe);
            shares = self.training.expert_load;
        }
        notes.insert("format".into(), "pt".into());
        let weights = recipe.model.weights(recipe.seed);
        let tensors = || weights.iter().flat_map(|weight| parts.iter().map(move |&part| (weight, part)));

        let mut draft = self.save_dir.as_ref().map(|save_dir| save_dir.draft(name)).transpose()?;
        if let Some(draft) = &mut draft {
            let mut entries: Vec<_> =
                tensors().map(|(weight, part)| (checkpoint::name(weight, part), weight.shape())).collect();
            entries.extend(
                shares.map(|_| (checkpoint::SHARES.into(), vec![recipe.model.layers, recipe.model.experts])),
            );
            draft.write(&header(&entries, &notes)?)?;
        }
        let own: BTreeMap<_, _> =
            self.training.parameters.iter().map(|own| (&own.weight.name, own)).collect();
        for (weight, part) in tensors() {
            gather(
                self.rank,
                executor,
                recipe.mesh(),
                (weight, part),
                own.get(&weight.name).copied(),
                |values| {
                    if !values.iter().fold(true, |all, value| all & value.is_finite()) {
                        let tensor = checkpoint::name(weight, part);
                        return Err(error!(
                            Failed,
                            "step {step} left {tensor} not finite, so {name} is as it was"
                        ));
                    }
                    draft.iter_mut().try_for_each(|draft| draft.write(bytemuck::cast_slice(values)))
                },
            )?;
        }
        if let Some(mut draft) = draft {
            shares.iter().try_for_each(|&shares| draft.write(&executor.read(shares)?))?;
            (self.listener)(Event::Saved(&draft.commit()?, step));
        }
        self.rank.barrier()
    }
}
