//! Lowers a recipe to one rank's program, and lists the views in it that the host reads and writes.

use super::module::{Context, Microbatch};
use super::optimizer::StepTotals;
use super::params::{StateFormat, WeightTable};
use super::schedule::Schedule;
use super::{OptimizerKind, Parameter, Recipe, metric, split_range};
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
    /// What a stack should put out.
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
pub const IGNORED_LABEL: u32 = u32::MAX;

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
    /// A layer's number, and the experts that each token chose in it, as u32 with the best first.
    pub choices: Vec<(usize, TokenRows)>,
}

/// One rank's program, and the views in it that the host reads and writes.
#[derive(Clone)]
pub struct LoweredModel {
    pub program: Program,
    pub parameters: Vec<Parameter>,
    /// Those of the main routine.
    pub feeds: Vec<Feed>,
    /// Present if the recipe's [`super::Purpose`] evaluates.
    pub evaluation: Option<EvaluationRoutine>,
    /// In a program that generates, a persistent row of f32 with a logit for each token of the vocabulary.
    pub logits: Option<View>,
    /// See [`StepTotals::expert_load`].
    pub expert_load: Option<View>,
    pub inspection: Inspection,
}

impl Recipe {
    /// A rank's training step, ready to load on any backend.
    pub fn lower(&self, rank: usize) -> LoweredModel {
        let architecture = self.architecture();
        let layout = self.parallelism;
        let mut builder = Builder::new(self.mesh(), rank, metric::COUNT as u64);
        let mut table = WeightTable::new(self.mesh(), rank, self.seed);
        let stage = architecture.stage(self, &mut table, &mut builder);
        let format =
            StateFormat { dtype: self.dtype, has_moments: self.optimizer.kind == OptimizerKind::Adamw };
        let params = table.allocate(&mut builder, format);
        let totals = StepTotals::new(&mut builder, architecture.expert_load_shape());

        let mut microbatches: Vec<_> =
            (0..layout.microbatches).map(|index| self.microbatch(rank, index)).collect();
        let feeds = architecture.attach_data(self, &mut builder, &mut microbatches);
        let schedule = Schedule::new(layout.schedule, layout.pp, layout.chunks, layout.microbatches);
        let mut ctx = Context { builder, params, totals, inspection: self.inspect.then(Inspection::default) };
        stage.emit(&mut ctx, &microbatches, &schedule);
        self.optimizer.emit_step(&mut ctx.builder, &ctx.params.buckets, totals);

        LoweredModel {
            program: ctx.builder.finish().optimized(architecture.collective_policy(&layout)),
            parameters: ctx.params.into_parameters(),
            feeds,
            evaluation: None,
            logits: None,
            expert_load: totals.expert_load,
            inspection: ctx.inspection.unwrap_or_default(),
        }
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
            inputs: None,
            targets: None,
        }
    }
}
