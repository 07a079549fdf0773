//! A preset's step on one rank.

use super::{Mode, Preset};
use crate::model::activation::Gelu;
use crate::model::bucket::{Bucket, Storage};
use crate::model::dispatch::{Combine, Dispatch, Fixed};
use crate::model::layer::Sequence;
use crate::model::linear::Linear;
use crate::model::parallel::{Flow, Parallel};
use crate::model::parameter::Sharding;
use crate::model::pipeline::{Blocks, Pipeline, Stage};
use crate::model::schedule::Schedule;
use crate::model::{Parameter, ScheduleKind};
use crate::program::kernels::{Normal, SquaredError, Sum};
use crate::program::{Axis, Builder, DType, Draw, Mat, Over, Phase, Program, Tag, View};

/// The metric that holds the step's loss. It stays 0 on stages before the last.
pub const LOSS: usize = 0;
/// The metric that holds the sum of the input's gradient, where the model computes one.
pub const INPUT_GRADIENT_SUM: usize = 1;
const METRICS: u64 = 2;
/// Up to this many gradients, one sum of both weights' is quicker than a sum for each.
const JOINT_ELEMENTS: u64 = 1 << 19;

/// A program, and the views in it that the host cares about.
#[derive(Clone)]
pub struct Lowered {
    pub program: Program,
    pub parameters: Vec<Parameter>,
    /// What an evaluation leaves: the stage's output. What training leaves: the input's gradient, if it has one.
    pub result: Option<View>,
}

impl Preset {
    /// A rank's step of SGD on the mean squared error. `own_transport` is false for NCCL.
    pub fn training(&self, rank: usize, own_transport: bool) -> Lowered {
        let microbatches = if self.mode == Mode::Pp { self.microbatches } else { 1 };
        let (mut builder, mut part) = Part::new(self, rank, Some(microbatches), own_transport);
        let rate: f32 = if matches!(self.mode, Mode::TpAr | Mode::TpSp) { 2e-3 } else { 1e-3 };
        let rate = builder.initialised(DType::F32, 1, 1, move || rate.to_le_bytes().into());
        let schedule = Schedule::new(ScheduleKind::Gpipe, self.mesh().pp, 1, microbatches as usize);
        Pipeline::lower(&mut part, &mut builder, schedule);
        let scale = 1.0 / builder.group(Axis::Dp).size as f32;
        for (layer, bucket) in &part.buckets {
            builder.tag = Tag { phase: Phase::DpGradient, layer: *layer, microbatch: None };
            bucket.sum(&mut builder);
            builder.stands_for(bucket.parameters.len());
            builder.tag.phase = Phase::Update;
            bucket.descend(&mut builder, rate, scale);
        }
        let result = part.input_gradient;
        part.finish(builder, result)
    }

    /// A rank's forward pass on the check's input.
    pub fn evaluation(&self, rank: usize, own_transport: bool) -> Lowered {
        let (mut builder, mut part) = Part::new(self, rank, None, own_transport);
        let output = Pipeline::lower(&mut part, &mut builder, Schedule::forward_only(self.mesh().pp));
        part.finish(builder, output)
    }
}

/// One rank's part of a preset.
struct Part<'a> {
    preset: &'a Preset,
    /// `None` in an evaluation.
    microbatches: Option<u64>,
    seed: u64,
    /// Each with its layer's place, if it has one layer.
    buckets: Vec<(Option<usize>, Bucket)>,
    routing: Option<Fixed>,
    input_gradient: Option<View>,
}

impl<'a> Part<'a> {
    fn new(
        preset: &'a Preset,
        rank: usize,
        microbatches: Option<u64>,
        own_transport: bool,
    ) -> (Builder, Self) {
        let mut builder = Builder::new(preset.mesh(), rank, METRICS);
        let member = rank % 2;
        let shards = match preset.mode {
            Mode::TpAr | Mode::TpSp => vec![(0, 0, Sharding::Rows), (2, 1, Sharding::Columns)],
            Mode::Pp => vec![(0, member, Sharding::Whole)],
            Mode::EpBalanced | Mode::EpSkewed => vec![(1, member, Sharding::Whole)],
        };
        let storage = Storage { dtype: preset.dtype, grain: 1, has_moments: false };
        let bucket = |shards: &[(usize, usize, Sharding)]| {
            let weights =
                shards.iter().map(|&(_, index, sharding)| (preset.weights()[index].clone(), sharding));
            let bucket = Bucket::new(&mut builder, storage, weights.collect(), &[Axis::Dp], &[Axis::Dp]);
            ((shards.len() == 1).then_some(shards[0].0), bucket)
        };
        // A rank's two shards are of one size, and together as large as one weight.
        let together = own_transport && preset.d_model * preset.hidden <= JOINT_ELEMENTS;
        let buckets = shards.chunks(if together { 2 } else { 1 }).map(bucket).collect();
        let routing = preset
            .mode
            .has_experts()
            .then(|| Fixed::new(&mut builder, Axis::Tp, &preset.expert_counts(), own_transport));
        let seed = preset.input_seeds(rank)[usize::from(microbatches.is_none())];
        (builder, Self { preset, microbatches, seed, buckets, routing, input_gradient: None })
    }

    fn finish(self, mut builder: Builder, result: Option<View>) -> Lowered {
        let result = result.map(|view| builder.keep(view));
        let parameters = self.buckets.into_iter().flat_map(|(_, bucket)| bucket.parameters).collect();
        Lowered { program: builder.finish().without_dead_ops(), parameters, result }
    }
}

impl Stage for Part<'_> {
    fn blocks(&mut self, builder: &mut Builder, _chunk: usize, _microbatch: usize) -> Blocks {
        let parameters: Vec<_> = self.buckets.iter().flat_map(|(_, bucket)| &bucket.parameters).collect();
        let linear = |index: usize| Linear::new(parameters[index].operand());
        let layers = Sequence::numbered();
        let halves = vec![self.preset.batch / 2; 2];
        let mlp = || Sequence::numbered().then(linear(0)).then(Gelu::default());
        let across = |forward, backward| Parallel { axis: Axis::Tp, forward, backward };
        let layers = match (self.preset.mode, self.routing.clone()) {
            (_, Some(routing)) => layers
                .then(Dispatch(routing.clone()))
                .then(linear(0))
                .then(Gelu::default())
                .then(Combine(routing)),
            (Mode::TpAr, _) => mlp().then(linear(1)).then(across(Flow::AllReduce, Flow::AllReduce)),
            (Mode::TpSp, _) => {
                let scatter = across(Flow::ReduceScatter(halves.clone()), Flow::AllGather(halves));
                let gather = scatter.reversed();
                mlp().then(linear(1)).then(scatter).then(gather)
            }
            _ if builder.group(Axis::Pp).me == 0 => mlp(),
            _ => layers.then(linear(0)),
        };
        vec![(None, Box::new(layers))]
    }

    fn arriving(&self, _microbatch: usize) -> Mat {
        Mat::dense(0, self.preset.dtype, self.preset.rows(), self.preset.hidden)
    }

    fn input(&mut self, builder: &mut Builder, microbatch: usize) -> View {
        let out = builder.temporary(self.preset.dtype, self.preset.rows(), self.preset.d_model);
        let per_step = self.microbatches.unwrap_or(1);
        let draw = Draw { per_step, index: microbatch as u64, ..Draw::each_step(self.seed) };
        builder.kernel(Normal { out, step: builder.step(), draw });
        out
    }

    /// The pipeline learns to give back its input.
    fn targets(&mut self, builder: &mut Builder, microbatch: usize) -> Option<View> {
        (self.preset.mode == Mode::Pp).then(|| self.input(builder, microbatch))
    }

    fn loss(&mut self, builder: &mut Builder, microbatch: usize, input: View, target: Option<View>) -> View {
        let gradient = builder.like(input);
        if let Some(microbatches) = self.microbatches {
            let scale = (1.0 / (input.mat.rows * input.mat.cols * microbatches) as f64) as f32;
            let loss = builder.metric(LOSS);
            let accumulate = microbatch > 0;
            builder.kernel(SquaredError { input, target, scale, loss, accumulate, gradient: Some(gradient) });
        }
        gradient
    }

    /// The experts pass a gradient back, as if layers came before them.
    fn input_gradient(&mut self, builder: &mut Builder, input: View, accumulate: bool) {
        if self.preset.mode.has_experts() {
            builder.kernel(Sum {
                input,
                over: Over::All,
                out: builder.metric(INPUT_GRADIENT_SUM),
                accumulate,
            });
            self.input_gradient = Some(input);
        }
    }
}
