//! The end of a step: the gradients' norm, the one sum over all ranks, and the update of the weights.

use super::params::{Bucket, Holders};
use super::recipe::require_not_negative;
use super::split_range;
use crate::Result;
use crate::error::require;
use crate::program::kernels::{AdamW, Pointwise, Sgd, SquaredError, StepControl, Sum, UpdateExpertLoad};
use crate::program::{Accumulator, Axis, Builder, DType, Epilogue, Operation, Over, Phase, Tag, View};
use gpu_kernels::control::{metric, total, update_param};
use gpu_kernels::optimizer::AdamWOperands;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "tools", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum OptimizerKind {
    Sgd,
    Adamw,
}

/// The update, as PyTorch's optimisers of the same names make it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Optimizer {
    pub kind: OptimizerKind,
    /// The peak learning rate.
    pub learning_rate: f32,
    /// Step `s`, counted from 0, has `(s + 1) / warmup` of the peak learning rate while that is under 1.
    pub warmup: u64,
    /// After the warm-up the learning rate stays at its peak for this many steps.
    pub constant_steps: u64,
    /// It then follows half a cosine, and is `min_learning_rate` this many steps later. With 0 it stays at its peak.
    pub decay_steps: u64,
    pub min_learning_rate: f32,
    /// Gradients are scaled by `min(1, clip / (norm + 1e-6))`.
    pub clip: Option<f32>,
    pub betas: [f32; 2],
    pub epsilon: f32,
    /// AdamW's decay of each weight that is declared to decay.
    pub weight_decay: f32,
}

impl Optimizer {
    /// A constant learning rate, no clipping, and PyTorch's defaults.
    pub fn new(kind: OptimizerKind, learning_rate: f32) -> Self {
        Self {
            kind,
            learning_rate,
            warmup: 0,
            constant_steps: 0,
            decay_steps: 0,
            min_learning_rate: 0.0,
            clip: None,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.01,
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        require_not_negative("--lr", self.learning_rate)?;
        require_not_negative("--min-lr", self.min_learning_rate)?;
        require!(
            self.min_learning_rate <= self.learning_rate,
            "--min-lr {} is more than the {} of --lr",
            self.min_learning_rate,
            self.learning_rate
        );
        require_not_negative("--weight-decay", self.weight_decay)?;
        for (flag, value) in [("--clip", self.clip.unwrap_or(1.0)), ("--adam-eps", self.epsilon)] {
            require!(value > 0.0 && value.is_finite(), "{flag} is {value}, and must be a number above 0");
        }
        for beta in self.betas {
            require!((0.0..1.0).contains(&beta), "--betas has {beta}, and each must be from 0 to under 1");
        }
        Ok(())
    }

    /// Emits the updates of all buckets, the sum of the totals over all ranks, and the step's metrics.
    ///
    /// Only clipping needs the gradients' norm before the updates. Without it AdamW sums the squares as it updates,
    /// which saves reading the gradients twice. A step that is not finite then spoils the weights, but nothing is saved
    /// after such a step.
    pub(super) fn emit_step(&self, builder: &mut Builder, buckets: &[Bucket], totals: StepTotals) {
        let tag = |layer| Tag { phase: Phase::Update, layer, microbatch: None };
        // The last modules go first, because their sums over the replicas ended first.
        let in_order = buckets.chunk_by(|a, b| a.module == b.module).rev().flatten();
        let in_order = in_order.filter(|bucket| !bucket.parameters.is_empty());
        let (before_norm, after_norm): (Vec<_>, Vec<_>) =
            in_order.partition(|bucket| self.sums_squares_in_update(bucket));
        let squares = totals.row.cols(total::SQUARES, 1);

        if !before_norm.is_empty() {
            builder.tag = tag(None);
            // These updates run before the real totals are known. Totals of zero mean a finite step with no request to
            // stop.
            let zeros = builder.filled(1, total::COUNT, 0.0);
            let update_params = self.emit_step_control(builder, zeros);
            for bucket in before_norm {
                builder.tag = tag(bucket.layer);
                let length = AdamWOperands::partial_sums(bucket.gradient.mat.cols);
                let partial_sums =
                    (bucket.parameters[0].holders.me == 0).then(|| builder.temporary(DType::F32, 1, length));
                self.emit_update(builder, bucket, update_params, partial_sums);
                if let Some(input) = partial_sums {
                    let Accumulator { out, accumulate } = builder.accumulator(squares);
                    builder.kernel(Sum { input, over: Over::All, out, accumulate });
                }
            }
        }
        for bucket in &after_norm {
            builder.tag = tag(bucket.layer);
            for (weight, gradient) in bucket.runs_of_copies() {
                emit_sum_of_squares(builder, bucket.holders(builder, weight), gradient, squares);
            }
        }

        builder.tag = tag(None);
        let summed = sum_over_world(builder, totals.row);
        let update_params = self.emit_step_control(builder, summed.cols(0, total::COUNT));
        if let Some(expert_load) = totals.expert_load {
            let mat = expert_load.mat;
            let counts = summed.cols(total::COUNT, mat.rows * mat.cols).shaped(mat.rows, mat.cols);
            builder.kernel(UpdateExpertLoad { counts, update_params, expert_load });
        }
        for bucket in after_norm {
            builder.tag = tag(bucket.layer);
            self.emit_update(builder, bucket, update_params, None);
        }
    }

    /// Whether a bucket's update need not wait for the norm, and can sum the gradient's squares on its way.
    fn sums_squares_in_update(&self, bucket: &Bucket) -> bool {
        self.clip.is_none()
            && bucket.moments.is_some()
            && bucket.gradient.mat.splits_into(4)
            && bucket.parameters.iter().all(|parameter| parameter.weight.copies.is_none())
    }

    /// Emits the kernel that turns a step's totals into its metrics, and returns the row of [`update_param`]s.
    fn emit_step_control(&self, builder: &mut Builder, totals: View) -> View {
        let update_params = builder.temporary(DType::F32, 1, update_param::COUNT);
        builder.kernel(StepControl {
            totals,
            step: builder.step(),
            metrics: builder.metrics(),
            update_params,
            warmup: self.warmup,
            constant_steps: self.constant_steps,
            decay_steps: self.decay_steps,
            learning_rate: self.learning_rate,
            min_learning_rate: self.min_learning_rate,
            clip: self.clip.unwrap_or(f32::INFINITY),
            betas: self.betas,
        });
        update_params
    }

    /// Emits one bucket's update. AdamW also writes partial sums of the gradient's squares to `squares`, if given.
    fn emit_update(
        &self,
        builder: &mut Builder,
        bucket: &Bucket,
        update_params: View,
        squares: Option<View>,
    ) {
        let Bucket { master, gradient, rounded, .. } = *bucket;
        let Some([first_moment, second_moment]) = bucket.moments else {
            let learning_rate = update_params.cols(update_param::SGD_LEARNING_RATE, 1);
            return builder.kernel(Sgd { master, gradient, rounded, learning_rate, scale: 1.0 });
        };
        builder.kernel(AdamW {
            gradient,
            update_params,
            master,
            first_moment,
            second_moment,
            rounded,
            squares,
            betas: self.betas,
            epsilon: self.epsilon,
            weight_decay: if bucket.first_weight().decays { self.weight_decay } else { 0.0 },
        });
    }
}

/// Emits the sum of a row over all ranks, and returns it.
fn sum_over_world(builder: &mut Builder, input: View) -> View {
    if builder.group(Axis::World).size == 1 {
        return input;
    }
    let out = builder.like(input);
    builder.collective(Axis::World, Operation::AllReduce { input, out });
    out
}

/// Adds this rank's part of the sum of a gradient's squares to `squares`. Its holders split it among them, so each
/// element is counted once.
fn emit_sum_of_squares(builder: &mut Builder, holders: Holders, gradient: View, squares: View) {
    const ALIGNMENT: u64 = 64;
    let length = gradient.mat.cols;
    let blocks = split_range(0..length.div_ceil(ALIGNMENT), holders.count, holders.me);
    let start = length.min(ALIGNMENT * blocks.start);
    let end = length.min(ALIGNMENT * blocks.end);
    let input = gradient.cols(start, end - start);
    let Accumulator { out, accumulate } = builder.accumulator(squares);
    builder.kernel(SquaredError { input, target: None, scale: 1.0, loss: out, accumulate, gradient: None });
}

/// This rank's contributions to the totals that are all-reduced at the end of a step.
#[derive(Clone, Copy, Default)]
pub struct StepTotals {
    /// One row of f32: the [`total`]s, and then how often each layer chose each expert.
    row: View,
    /// With experts, `[layers, experts]` in f32: each expert's fraction of its layer's choices in the step before. It
    /// starts uniform, and every rank has the same.
    pub expert_load: Option<View>,
}

impl StepTotals {
    /// Allocates them, and makes one of them the routine's stop flag, so that all ranks learn of a stop together.
    pub(super) fn new(builder: &mut Builder, expert_load_shape: Option<[usize; 2]>) -> Self {
        let expert_load = expert_load_shape
            .map(|[layers, experts]| builder.filled(layers as u64, experts as u64, 1.0 / experts as f32));
        let counts = expert_load.map_or(0, |view| view.mat.rows * view.mat.cols);
        let row = builder.filled(1, total::COUNT + counts, 0.0);
        builder.stop(row.cols(total::STOPS, 1));
        Self { row, expert_load }
    }

    /// Totals for another routine, which reads the same expert load.
    pub(super) fn for_another_routine(self, builder: &mut Builder) -> Self {
        Self { row: builder.filled(1, self.row.mat.cols, 0.0), ..self }
    }

    /// Ends an evaluation: emits the sum of all ranks' losses, as the routine's metric.
    pub(super) fn emit_loss_metric(&self, builder: &mut Builder) {
        builder.tag = Tag { phase: Phase::Forward, layer: None, microbatch: None };
        let summed = sum_over_world(builder, self.row.cols(0, total::COUNT));
        let epilogue = Epilogue::store(builder.metric(metric::LOSS));
        builder.kernel(Pointwise { input: summed.cols(total::LOSS, 1), epilogue });
    }

    pub fn loss(&self) -> View {
        self.row.cols(total::LOSS, 1)
    }

    pub fn balance_loss(&self) -> View {
        self.row.cols(total::BALANCE, 1)
    }

    /// One layer's row of the expert load.
    pub fn expert_load_of(&self, layer: usize) -> View {
        self.expert_load
            .expect("an architecture with experts gives the shape of their load")
            .rows(layer as u64, 1)
    }

    /// Where one layer counts its choices of each expert.
    pub fn expert_counts_of(&self, layer: usize) -> View {
        let experts = self.expert_load_of(layer).mat.cols;
        self.row.cols(total::COUNT + layer as u64 * experts, experts)
    }
}
