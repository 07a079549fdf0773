//! Training a preset: check its forward pass, run the steps, compare the replicas.

mod ends;
mod lower;
mod preset;
mod reference;
mod report;
mod weights;

pub use lower::{INPUT_GRADIENT_SUM, LOSS, LoweredPreset};
pub use preset::{Mode, Preset, WORLD};
pub use reference::ForwardCheck;
pub use report::TrainingReport;
pub use weights::InitialWeights;

use crate::Result;
use crate::backend::{Executor, Rank, Reporter, Step};
use crate::error::require;
use crate::files::{Folder, TensorFile};
use crate::launch::{Backend, Placement};
use crate::program::{Axis, Op, check};
use crate::train::{
    EXPORT, TensorKind, device_bytes, export_whole, gather_whole, refuse_checkpoints_in, upload,
};
use crate::values::decode;
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

const MAX_STEPS: u64 = 1_000_000;

/// What to train, and for how long.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub preset: Preset,
    /// Steps before those that are measured.
    pub warmup: u64,
    pub cycles: u64,
    /// Whether to run the first measured step under the profiler.
    pub profile: bool,
    /// Whether to time the pipeline's messages, which costs a small kernel each.
    pub timeline: bool,
    /// Whether to bring back the trained weights.
    pub export: bool,
}

impl Settings {
    pub fn validate(&self) -> Result<()> {
        require!(self.cycles > 0, "--cycles is 0, and must be at least 1");
        for (flag, steps) in [("--warmup", self.warmup), ("--cycles", self.cycles)] {
            require!(steps <= MAX_STEPS, "{flag} {steps} is too large: the limit is {MAX_STEPS}");
        }
        self.preset.validate()
    }
}

/// What one rank measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankRecord {
    /// How its forward pass compares with the unsharded model's.
    pub forward_check: ForwardCheck,
    pub replicas_equal: bool,
    /// The measured steps.
    pub steps: Vec<Step>,
}

impl RankRecord {
    /// Whether the forward pass was right, and a step's loss and input gradient finite.
    pub fn is_correct(&self, step: &Step) -> bool {
        self.forward_check.holds()
            && step.metrics[LOSS].is_finite()
            && step.metrics[INPUT_GRADIENT_SUM].is_finite()
    }
}

/// What a run leaves.
pub struct PresetOutcome {
    pub ranks: Vec<RankRecord>,
    /// The whole weights, in the order of [`Preset::weights`], if they were asked for.
    pub weights: Vec<Vec<f32>>,
}

impl PresetOutcome {
    /// The first check that failed.
    pub fn failure(&self) -> Option<String> {
        self.ranks.iter().enumerate().find_map(|(rank, record)| {
            let ForwardCheck { max_abs, bound } = record.forward_check;
            if !record.forward_check.holds() {
                Some(format!("rank {rank}'s output is {max_abs:e} from the unsharded model's, and the bound is {bound:e}"))
            } else if let Some(step) = record.steps.iter().position(|step| !record.is_correct(step)) {
                Some(format!("rank {rank}'s loss or gradient is not finite at iteration {step}"))
            } else {
                (!record.replicas_equal).then(|| format!("rank {rank}'s weights differ from its replica's"))
            }
        })
    }
}

/// Every rank's program for a preset, checked and ready to run.
pub struct Training {
    pub settings: Settings,
    pub ranks: Vec<LoweredPreset>,
    /// Whether to time every op, which costs a small kernel each.
    pub traced: bool,
    weights: InitialWeights,
}

impl Training {
    pub fn new(settings: Settings, backend: Backend) -> Result<Self> {
        settings.validate()?;
        let ranks: Vec<_> = (0..WORLD).map(|rank| settings.preset.lower(rank, backend)).collect();
        check(&ranks.iter().map(|lowered| &lowered.program).collect::<Vec<_>>())?;
        Ok(Self { settings, ranks, traced: false, weights: InitialWeights::new(settings.preset.weights()) })
    }

    /// Refuses sizes that do not fit.
    pub fn check_memory(&self, placement: &Placement) -> Result<()> {
        let bytes = |lowered: &LoweredPreset| {
            device_bytes(&lowered.program, self.settings.preset.dtype, placement.backend)
        };
        let arenas: Vec<u64> = self.ranks.iter().map(bytes).collect();
        let timed_ops = self.timed(0).len() as u64;
        placement
            .check_memory(&arenas, 3 * self.weights.bytes() + self.settings.cycles * (4096 + 256 * timed_ops))
    }

    /// The ops whose ends a rank's steps report.
    pub fn timed(&self, rank: usize) -> Vec<usize> {
        let ops = self.ranks[rank].program.main().ops.iter().enumerate();
        ops.filter(|(_, op)| self.traced || self.is_on_timeline(op)).map(|(index, _)| index).collect()
    }

    /// Whether an op has a row in the pipeline's timeline.
    pub fn is_on_timeline(&self, op: &Op) -> bool {
        self.settings.timeline && op.collective().is_some_and(|collective| collective.group.axis == Axis::Pp)
    }

    /// Checks and trains on one rank. Rank 0 gets the whole outcome.
    pub fn run(&self, rank: &dyn Rank) -> Result<PresetOutcome> {
        let Settings { warmup, cycles, profile, export, .. } = self.settings;
        let lowered = &self.ranks[rank.rank()];
        let mut executor = self.load(rank)?;
        let forward_check = self.check_forward(rank, &mut *executor)?;

        let mut steps = Vec::new();
        let mut seen = 0;
        let mut keep = |step| {
            seen += 1;
            steps.extend((seen > warmup).then_some(step));
        };
        if profile {
            executor.run(warmup, &mut keep)?;
            executor.profile(&mut Reporter(&mut keep))?;
            executor.run(cycles - 1, &mut keep)?;
        } else {
            executor.run(warmup + cycles, &mut keep)?;
        }

        let mut hasher = DefaultHasher::new();
        for parameter in &lowered.parameters {
            hasher.write(&executor.read(parameter.master)?);
        }
        let mut weights = Vec::new();
        if export {
            let whole = self.settings.preset.weights();
            weights = gather_whole(rank, &mut *executor, &lowered.parameters, &whole, TensorKind::Master)?;
        }
        drop(executor);
        let hashes = rank.all_gather_value(&hasher.finish())?;
        let replicas = lowered.program.mesh.group(Axis::Dp, rank.rank());
        let replicas_equal =
            (0..replicas.size).all(|member| hashes[replicas.rank(member)] == hasher.finish());

        let ranks = rank.all_gather_value(&RankRecord { forward_check, replicas_equal, steps })?;
        Ok(PresetOutcome { ranks, weights })
    }

    /// Loads a rank's program and its initial weights.
    pub fn load<'a>(&'a self, rank: &'a dyn Rank) -> Result<Box<dyn Executor + 'a>> {
        let lowered = &self.ranks[rank.rank()];
        let mut executor = rank.load(&lowered.program, &self.timed(rank.rank()))?;
        upload(&mut *executor, &lowered.parameters, &self.weights)?;
        rank.barrier()?;
        Ok(executor)
    }

    /// Compares the sharded forward pass with the unsharded model in float64. Call it once, before any training step.
    pub fn check_forward(&self, rank: &dyn Rank, executor: &mut dyn Executor) -> Result<ForwardCheck> {
        let preset = &self.settings.preset;
        let lowered = &self.ranks[rank.rank()];
        executor.drive(lowered.evaluation, 1, &mut Reporter(&mut drop))?;
        let tokens = reference::sampled_tokens(preset.tokens());
        let mut actual = Vec::new();
        for &token in &tokens {
            actual.extend(decode(preset.dtype, &executor.read(lowered.output.rows(token, 1))?));
        }
        let expected = reference::output(preset, &self.weights, rank.rank(), &tokens);
        // The float64 model takes some ranks longer than others, and the first training step must not include that
        // wait.
        rank.barrier()?;
        Ok(ForwardCheck::new(preset.dtype, &actual, &expected))
    }

    /// Refuses to export to a folder that has a model's weights. An earlier preset's weights are accepted, and the
    /// export moves them aside.
    pub fn check_export(folder: &Path) -> Result<()> {
        const PRESETS_WEIGHTS: [[&str; 2]; 2] = [["w1", "w2"], ["experts.0", "experts.1"]];
        let export = folder.join(EXPORT);
        let is_a_presets = |file: TensorFile| PRESETS_WEIGHTS.iter().any(|names| file.names() == names);
        require!(
            !export.exists() || TensorFile::open(&export).is_ok_and(is_a_presets),
            "{} already has a model's {EXPORT}. With no --model, a preset would run and replace it",
            folder.display()
        );
        refuse_checkpoints_in(folder)
    }

    /// Exports the weights that a run brought back.
    pub fn export(&self, folder: &Path, outcome: &PresetOutcome) -> Result<()> {
        let locked = Folder::lock(folder)?;
        Self::check_export(folder)?;
        let Settings { preset, warmup, cycles, .. } = self.settings;
        let metadata = [("preset", preset.mode.name().into()), ("step", (warmup + cycles).to_string())];
        let metadata = metadata.map(|(key, value)| (key.into(), value)).into();
        export_whole(&locked, &preset.weights(), &outcome.weights, metadata)
    }
}
