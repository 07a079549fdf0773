//! Lowers a recipe to one rank's program, and lists the views in it that the host reads and writes.

use super::module::{Context, Microbatch};
use super::optimizer::StepTotals;
use super::params::{KeptState, StateFormat, WeightTable};
use super::pipeline::PipelineStage;
use super::replicas::{gather_values, sum_gradient_over_copies};
use super::schedule::Schedule;
use super::{OptimizerKind, Parallelism, Parameter, Purpose, Recipe, ScheduleKind, metric, split_range};
use crate::Result;
use crate::program::{Axis, Builder, Chain, Program, RoutineId, View, check_chains};
use std::ops::Range;

/// A row for each of some consecutive tokens, in a dense view of a persistent buffer.
#[derive(Clone, Copy, Debug)]
pub struct TokenRows {
    /// The first token, counted from the start of the step's whole batch.
    pub first: u64,
    pub view: View,
}

/// Rows that the host supplies before each step. The view's address is its offset in [`crate::program::Routine::feed`].
#[derive(Clone, Copy, Debug)]
pub enum Feed {
    /// A stack's inputs.
    Inputs(TokenRows),
    /// A stack's target outputs.
    Targets(TokenRows),
    /// A column of u32: a language model's token ids, each within its vocabulary.
    Tokens(TokenRows),
    /// A column of u32: the id that should follow each token, or [`IGNORED_LABEL`].
    Labels(TokenRows),
    /// A column of u32: each token's place in its piece of a document. A piece starts at 0, and so does every sequence.
    Positions(TokenRows),
    /// One f32: 1 over the number of labels that count in the whole step, on all replicas, or 0 if none does.
    LossScale(View),
    /// One u32: the token whose logits [`LoweredModel::logits`] is to have.
    LogitsRow(View),
}

/// The label of a token that adds nothing to the loss.
pub const IGNORED_LABEL: u32 = crate::program::kernels::IGNORED;

/// A routine that takes a batch forward only, and changes nothing that a training step reads. Its metric
/// [`metric::LOSS`] is the sum of the losses of the batch's labels, on all ranks.
#[derive(Clone)]
pub struct EvaluationRoutine {
    pub routine: RoutineId,
    pub feeds: Vec<Feed>,
}

/// Results that a step keeps for the host when [`Recipe::inspect`] is set. Where ranks have the same tokens, they
/// agree.
#[derive(Clone, Default)]
pub struct Inspection {
    /// The model's output.
    pub outputs: Vec<TokenRows>,
    /// A layer's index among those that have experts, and the experts that each token chose in it, as u32 with the best
    /// first.
    pub choices: Vec<(usize, TokenRows)>,
}

/// One rank's program, and the views in it that the host reads and writes.
#[derive(Clone)]
pub struct LoweredModel {
    pub program: Program,
    pub parameters: Vec<Parameter>,
    /// The feeds of the main routine.
    pub feeds: Vec<Feed>,
    /// Present if the recipe's [`Purpose`] evaluates.
    pub evaluation: Option<EvaluationRoutine>,
    /// In a program that generates, a persistent row of f32 with a logit for each token of the vocabulary.
    pub logits: Option<View>,
    /// See [`StepTotals::expert_load`].
    pub expert_load: Option<View>,
    pub inspection: Inspection,
}

/// What one routine of a model's program does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoutineKind {
    Training,
    Evaluation,
    Generation,
}

impl Recipe {
    /// A rank's program, ready to load on any backend.
    pub fn lower(&self, rank: usize) -> LoweredModel {
        let architecture = self.architecture();
        let layout = self.parallelism;
        let mut builder = Builder::new(self.mesh(), rank, metric::COUNT as u64);
        builder.fp8 = self.fp8;
        let mut table = WeightTable::new(self.mesh(), rank, self.seed);
        let stage = architecture.stage(self, &mut table, &mut builder);
        let state = match self.optimizer.kind {
            _ if !self.purpose.trains() => KeptState::Values,
            OptimizerKind::Sgd => KeptState::Gradients,
            OptimizerKind::Adamw => KeptState::Moments,
        };
        let params = table.allocate(
            &mut builder,
            StateFormat { dtype: self.dtype, state, sharded: layout.shard_optimizer },
        );
        let totals = StepTotals::new(&mut builder, architecture.expert_load_shape());
        let mut ctx = Context { builder, params, totals, inspection: self.inspect.then(Inspection::default) };

        let main = match self.purpose {
            Purpose::Train | Purpose::TrainAndEvaluate => RoutineKind::Training,
            Purpose::Evaluate => RoutineKind::Evaluation,
            Purpose::Generate => RoutineKind::Generation,
        };
        let (feeds, outputs) = self.emit_routine(&mut ctx, &stage, rank, main);
        let inspection = ctx.inspection.take().unwrap_or_default();
        let evaluation = match self.purpose {
            Purpose::Train | Purpose::Generate => None,
            Purpose::Evaluate => Some(EvaluationRoutine { routine: RoutineId::MAIN, feeds: feeds.clone() }),
            Purpose::TrainAndEvaluate => {
                let routine = ctx.builder.begin_routine(metric::COUNT as u64);
                ctx.totals = totals.for_another_routine(&mut ctx.builder);
                let (feeds, _) = self.emit_routine(&mut ctx, &stage, rank, RoutineKind::Evaluation);
                Some(EvaluationRoutine { routine, feeds })
            }
        };
        let mut program =
            ctx.builder.finish().optimized(architecture.collective_policy(&layout), layout.recompute);
        // With one microbatch, the gradients can be temporaries, and reuse memory that the backward pass frees. This
        // comes after the rewrites, which would otherwise drop as dead code the sum of a bucket that this rank updates
        // no part of.
        if self.purpose.trains() && layout.microbatches == 1 && !self.inspect {
            for bucket in &ctx.params.buckets {
                program.buffers[bucket.gradient.buffer].persistent = false;
            }
        }
        LoweredModel {
            program,
            parameters: ctx.params.into_parameters(),
            feeds,
            evaluation,
            logits: (main == RoutineKind::Generation).then(|| outputs[0]),
            expert_load: totals.expert_load,
            inspection,
        }
    }

    /// Emits the builder's current routine. Returns its feeds, and the stage's output for each microbatch.
    fn emit_routine(
        &self,
        ctx: &mut Context,
        stage: &PipelineStage,
        rank: usize,
        kind: RoutineKind,
    ) -> (Vec<Feed>, Vec<View>) {
        let Parallelism { tp, pp, ep, schedule, chunks, microbatches: count, .. } = self.parallelism;
        let mut microbatches: Vec<_> = (0..count).map(|index| self.microbatch(rank, index)).collect();
        let feeds = self.architecture().attach_data(self, kind, &mut ctx.builder, &mut microbatches);
        let schedule = match kind {
            RoutineKind::Training if schedule == ScheduleKind::Interleaved && tp == 1 && ep == 1 => {
                Schedule::new(schedule, pp, chunks, count).with_overlapped_messages()
            }
            RoutineKind::Training => Schedule::new(schedule, pp, chunks, count),
            RoutineKind::Evaluation | RoutineKind::Generation => Schedule::forward_only(pp, chunks, count),
        };
        ctx.params.buckets.iter().for_each(|bucket| gather_values(&mut ctx.builder, bucket));
        let outputs = stage.emit(ctx, &microbatches, &schedule);
        match kind {
            RoutineKind::Training => {
                ctx.params
                    .buckets
                    .iter()
                    .for_each(|bucket| sum_gradient_over_copies(&mut ctx.builder, bucket));
                self.optimizer.emit_step(&mut ctx.builder, &ctx.params.buckets, ctx.totals);
            }
            RoutineKind::Evaluation => ctx.totals.emit_loss_metric(&mut ctx.builder),
            RoutineKind::Generation => {}
        }
        (feeds, outputs)
    }

    /// Checks the programs of these ranks, which are in order, against each other.
    pub fn check(&self, ranks: &[usize]) -> Result<()> {
        let chains = ranks.iter().map(|&rank| Chain::new(&self.lower(rank).program, ranks));
        check_chains(chains.collect::<Result<_>>()?)
    }

    /// The tokens of the batch that make up one of a replica's microbatches.
    fn tokens(&self, replica: usize, microbatch: usize) -> Range<u64> {
        let of_replica = split_range(0..self.sequences(), self.parallelism.dp, replica);
        let sequences = split_range(of_replica, self.parallelism.microbatches, microbatch);
        sequences.start * self.seq_len..sequences.end * self.seq_len
    }

    /// One of a rank's microbatches, with no data attached yet.
    fn microbatch(&self, rank: usize, index: usize) -> Microbatch {
        let tp = self.mesh().group(Axis::Tp, rank);
        let ep = self.mesh().group(Axis::Ep, rank);
        let replica = self.mesh().group(Axis::Dp, rank).me;
        let sp = self.parallelism.sp;
        let count = |tokens: Range<u64>| tokens.end - tokens.start;
        let tokens = self.tokens(replica, index);
        let of_member =
            |member| if sp { split_range(tokens.clone(), tp.size, member) } else { tokens.clone() };
        let expert_group = replica - ep.me..replica - ep.me + ep.size;
        Microbatch {
            index,
            local_tokens: of_member(tp.me),
            sequence_counts: sp.then(|| (0..tp.size).map(of_member).map(count).collect()),
            expert_group_counts: expert_group.map(|replica| count(self.tokens(replica, index))).collect(),
            tokens,
            ..Microbatch::default()
        }
    }
}
