//! Training a preset: check its forward pass, run the steps, compare the replicas.

mod lower;
mod models;
mod reference;
mod report;
mod save;
mod weights;

pub use lower::{INPUT_GRADIENT_SUM, LOSS, Lowered};
pub use models::{Mode, Preset, WORLD};
pub use reference::Agreement;
pub use report::TrainingReport;
pub use save::save;
pub use weights::Weights;

use crate::Result;
use crate::backend::{Executor, Rank, Step};
use crate::error::require;
use crate::launch::{Backend, Placement};
use crate::program::{Axis, Op, check};
use crate::train::device_bytes;
use crate::values::decode;
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hasher};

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
    /// Whether to stamp the pipeline's messages, which costs a small kernel each.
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
    pub agreement: Agreement,
    pub replicas_equal: bool,
    /// The measured steps.
    pub steps: Vec<Step>,
}

impl RankRecord {
    /// Whether the forward pass was right, and a step's loss and input gradient finite.
    pub fn is_correct(&self, step: &Step) -> bool {
        self.agreement.holds()
            && step.metrics[LOSS].is_finite()
            && step.metrics[INPUT_GRADIENT_SUM].is_finite()
    }
}

/// What a run leaves.
pub struct Outcome {
    pub ranks: Vec<RankRecord>,
    /// The whole weights, in the order of [`Preset::weights`], if they were asked for.
    pub weights: Vec<Vec<f32>>,
}

impl Outcome {
    /// The first check that failed.
    pub fn failure(&self) -> Option<String> {
        self.ranks.iter().enumerate().find_map(|(rank, record)| {
            let Agreement { max_abs, bound } = record.agreement;
            if !record.agreement.holds() {
                Some(format!("rank {rank}'s output is {max_abs:e} from the unsharded model's, and the bound is {bound:e}"))
            } else if let Some(step) = record.steps.iter().position(|step| !record.is_correct(step)) {
                Some(format!("rank {rank}'s loss or gradient is not finite at iteration {step}"))
            } else {
                (!record.replicas_equal).then(|| format!("rank {rank}'s weights differ from its replica's"))
            }
        })
    }
}

/// Every rank's programs, checked and ready to run.
pub struct Training {
    pub settings: Settings,
    pub steps: Vec<Lowered>,
    pub evaluations: Vec<Lowered>,
    /// Whether to stamp every op, which costs a small kernel each.
    pub traced: bool,
    weights: Weights,
}

impl Training {
    pub fn new(settings: Settings, backend: Backend) -> Result<Self> {
        settings.validate()?;
        let lower = |how: fn(&Preset, usize, bool) -> Lowered| -> Result<Vec<Lowered>> {
            let fuse = |lowered: Lowered| {
                let program = lowered.program.fuse_epilogues();
                Lowered {
                    program: if matches!(backend, Backend::Cpu) || backend.over_nccl() {
                        program
                    } else {
                        program.for_peer_memory()
                    },
                    ..lowered
                }
            };
            let ranks: Vec<_> =
                (0..WORLD).map(|rank| fuse(how(&settings.preset, rank, !backend.over_nccl()))).collect();
            check(&ranks.iter().map(|lowered| &lowered.program).collect::<Vec<_>>()).map(|()| ranks)
        };
        let weights = Weights::new(settings.preset.weights().into());
        Ok(Self {
            settings,
            steps: lower(Preset::training)?,
            evaluations: lower(Preset::evaluation)?,
            traced: false,
            weights,
        })
    }

    /// Refuses sizes that do not fit.
    pub fn check_memory(&self, placement: &Placement) -> Result<()> {
        let bytes =
            |lowered: &Lowered| device_bytes(&lowered.program, self.settings.preset.dtype, placement.backend);
        let arenas: Vec<u64> = self.steps.iter().map(bytes).collect();
        let stamps = self.timed(0).len() as u64;
        placement
            .check_memory(&arenas, 3 * self.weights.bytes() + self.settings.cycles * (4096 + 256 * stamps))
    }

    /// The ops whose ends a rank's steps report.
    pub fn timed(&self, rank: usize) -> Vec<usize> {
        let ops = self.steps[rank].program.main().ops.iter().enumerate();
        ops.filter(|(_, op)| self.traced || self.is_on_timeline(op)).map(|(index, _)| index).collect()
    }

    /// Whether an op has a row in the pipeline's timeline.
    pub fn is_on_timeline(&self, op: &Op) -> bool {
        self.settings.timeline && op.collective().is_some_and(|collective| collective.group.axis == Axis::Pp)
    }

    /// One rank's part. Rank 0 gets the whole outcome.
    pub fn run(&self, rank: &dyn Rank) -> Result<Outcome> {
        let Settings { warmup, cycles, profile, export, .. } = self.settings;
        let agreement = self.evaluate(rank)?;
        let lowered = &self.steps[rank.rank()];
        let mut executor = self.load(rank)?;

        let mut steps = Vec::new();
        let mut seen = 0;
        let mut keep = |step| {
            seen += 1;
            steps.extend((seen > warmup).then_some(step));
        };
        if profile {
            executor.run(warmup, &mut keep)?;
            executor.profile(&mut keep)?;
            executor.run(cycles - 1, &mut keep)?;
        } else {
            executor.run(warmup + cycles, &mut keep)?;
        }

        let mut hasher = DefaultHasher::new();
        for parameter in &lowered.parameters {
            hasher.write(&executor.read(parameter.master)?);
        }
        let weights = if export { self.weights.gather(rank, &mut *executor, lowered)? } else { Vec::new() };
        drop(executor);
        let hashes = rank.all_gather_value(&hasher.finish())?;
        let replicas = lowered.program.mesh.group(Axis::Dp, rank.rank());
        let replicas_equal =
            (0..replicas.size).all(|member| hashes[replicas.rank(member)] == hasher.finish());

        let ranks = rank.all_gather_value(&RankRecord { agreement, replicas_equal, steps })?;
        Ok(Outcome { ranks, weights })
    }

    /// A rank's step, with its initial weights.
    pub fn load<'a>(&'a self, rank: &'a dyn Rank) -> Result<Box<dyn Executor + 'a>> {
        self.ready(rank, &self.steps[rank.rank()], &self.timed(rank.rank()))
    }

    fn ready<'a>(
        &self,
        rank: &'a dyn Rank,
        lowered: &'a Lowered,
        timed: &[usize],
    ) -> Result<Box<dyn Executor + 'a>> {
        let mut executor = rank.load(&lowered.program, timed)?;
        self.weights.upload(&mut *executor, &lowered.parameters)?;
        rank.barrier().map(|()| executor)
    }

    /// Compares the sharded forward pass with the unsharded model in float64.
    pub fn evaluate(&self, rank: &dyn Rank) -> Result<Agreement> {
        let preset = &self.settings.preset;
        let lowered = &self.evaluations[rank.rank()];
        let mut executor = self.ready(rank, lowered, &[])?;
        executor.run(1, &mut drop)?;
        let rows = reference::sampled_rows(preset.rows());
        let mut actual = Vec::new();
        for (output, &row) in
            lowered.result.iter().flat_map(|output| rows.iter().map(move |row| (output, row)))
        {
            actual.extend(decode(preset.dtype, &executor.read(output.rows(row, 1))?));
        }
        Ok(Agreement::new(
            preset.dtype,
            &actual,
            &reference::output(preset, &self.weights, rank.rank(), &rows),
        ))
    }
}
