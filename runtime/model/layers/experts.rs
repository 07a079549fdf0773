//! Routed experts: `y = sum over a token's top k of weight * expert(x)`. No token is dropped, so every buffer has
//! room for the worst case, and the kernels take their row counts from the device.

use super::dispatch::{Combine, DeviceRouting, Dispatch};
use super::linear::{Linear, SwiGlu};
use super::mlp::{MlpShape, ProjectionNames};
use super::sequential::Sequential;
use crate::model::TokenRows;
use crate::model::module::{Context, Layer, Microbatch, Module};
use crate::model::params::{ParamId, Split, Weight, WeightShape, WeightTable};
use crate::program::kernels::{ExpertWeighting, PackChoices, Route, Sort, Sum, Unpack, UnpackBackward};
use crate::program::{Accumulator, Axis, DType, Over, View, padded_rows};
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;

/// The sizes and settings of one layer of experts.
#[derive(Clone, Copy)]
pub struct ExpertsConfig {
    /// Its row in the model's expert load.
    pub layer: usize,
    /// The widths of each expert.
    pub shape: MlpShape,
    pub experts: usize,
    pub top_k: usize,
    pub weighting: ExpertWeighting,
    /// The weight of the load-balancing loss.
    pub balance: f32,
    /// The tokens of a step over all replicas, which that loss is a mean over.
    pub batch: u64,
}

/// SwiGLU experts, split over the expert-parallel group. Each expert is also sharded like a dense MLP, so each
/// tensor-parallel rank computes a partial sum of the result.
pub struct Experts {
    config: ExpertsConfig,
    /// `[experts, d_model]`.
    router: ParamId,
    /// This rank's experts one below the other, each with its gate above its up projection.
    gate_up: ParamId,
    down: ParamId,
}

impl Experts {
    /// `expert_names` gives the names of an expert's matrices from its number.
    pub fn new(
        table: &mut WeightTable,
        config: ExpertsConfig,
        router_name: String,
        expert_names: impl Fn(usize) -> ProjectionNames,
    ) -> Self {
        let ExpertsConfig { shape, experts, .. } = config;
        let ep = table.group(Axis::Ep);
        let gate_up = table.new_stack();
        let down = table.new_stack();
        for expert in 0..experts {
            let is_local = expert / (experts / ep.size) == ep.me;
            let of_expert = |weight: Weight| Weight {
                split: if is_local { weight.split } else { Split::Elsewhere },
                replicated_over: &[Axis::ExpertDp],
                summed_over: &[Axis::ExpertDp],
                ..weight
            };
            let names = expert_names(expert);
            table.declare_in(gate_up, of_expert(shape.column_parallel(table, names.gate)));
            table.declare_in(gate_up, of_expert(shape.column_parallel(table, names.up)));
            table.declare_in(down, of_expert(shape.row_parallel(table, names.down)));
        }
        let router_shape = WeightShape::Matrix { rows: experts as u64, cols: shape.d_model };
        let router = table.declare(Weight {
            // Each tensor-parallel shard of the experts gives the router its own term of the gradient.
            summed_over: &[Axis::Tp, Axis::Dp],
            ..Weight::new(router_name, router_shape, table.normal_init())
        });
        Self { config, router, gate_up, down }
    }
}

impl Module for Experts {
    fn layer(&self, ctx: &mut Context, microbatch: &Microbatch) -> Box<dyn Layer> {
        let ExpertsConfig { layer, balance, batch, .. } = self.config;
        let experts = self.config.experts as u64;
        let top_k = self.config.top_k as u64;
        let builder = &mut ctx.builder;
        let ep = builder.group(Axis::Ep);
        let tokens = microbatch.expert_group_counts[ep.me];
        // Every tensor-parallel member routes every token, so each takes an equal part of the load-balancing loss.
        let routed_tokens = batch as f64 * builder.group(Axis::Tp).size as f64;
        let route = Route {
            scores: builder.temporary(DType::F32, tokens, experts),
            expert_load: ctx.totals.expert_load_of(layer),
            choices: builder.temporary(DType::U32, tokens, top_k),
            weights: builder.temporary(DType::F32, tokens, top_k),
            balance: builder.temporary(DType::F32, tokens, 1),
            coefficient: (f64::from(balance) * experts as f64 / routed_tokens) as f32,
            weighting: self.config.weighting,
        };
        if let Some(inspection) = &mut ctx.inspection {
            let choices = TokenRows { first: microbatch.tokens.start, view: builder.keep(route.choices) };
            inspection.choices.push((layer, choices));
        }

        // Rows that go to other ranks are aligned for the grouped GEMM only once they have arrived.
        let alignment = if ep.size == 1 { GROUP_ALIGNMENT } else { 1 };
        let rows = padded_rows(tokens * top_k, experts, alignment);
        let sort = Sort {
            choices: route.choices,
            counts: builder.temporary(DType::U32, 1, experts),
            totals: ctx.totals.expert_counts_of(layer),
            row_of_choice: builder.like(route.choices),
            choice_of_row: builder.temporary(DType::U32, rows, 1),
            alignment,
            // The forward pass sets this, when it knows whether it is the step's first.
            accumulate: 0,
        };

        let group_tokens: u64 = microbatch.expert_group_counts.iter().sum();
        let most_arrivals = group_tokens * top_k.min(experts / ep.size as u64);
        let routing = (ep.size > 1).then(|| DeviceRouting::new(builder, sort.counts, rows, most_arrivals));
        let counts = routing.map_or(sort.counts, |routing| routing.local_counts());
        let gate_up = SwiGlu::new(Linear::new(self.gate_up).with_counts(counts));
        let down = Linear::new(self.down).with_counts(counts);
        let inner = match routing {
            Some(routing) => {
                Sequential::default().then(Dispatch(routing)).then(gate_up).then(down).then(Combine(routing))
            }
            None => Sequential::default().then(gate_up).then(down),
        };
        Box::new(ExpertsLayer {
            scores: Linear::new(self.router).without_fp8(),
            route,
            sort,
            routing,
            inner: inner.layer(ctx, microbatch),
            expert_outputs: View::default(),
        })
    }
}

struct ExpertsLayer {
    scores: Linear,
    route: Route<View>,
    sort: Sort<View>,
    /// Present with expert parallelism.
    routing: Option<DeviceRouting>,
    /// The experts. Their input and output have a row for each choice of each token, sorted by expert.
    inner: Box<dyn Layer>,
    expert_outputs: View,
}

impl Layer for ExpertsLayer {
    fn forward(&mut self, ctx: &mut Context, x: View) -> View {
        let Self { route, sort, .. } = *self;
        self.scores.forward_into(ctx, x, route.scores);
        ctx.builder.kernel(route);
        let Accumulator { out, accumulate } = ctx.builder.accumulator(ctx.totals.balance_loss());
        ctx.builder.kernel(Sum { input: route.balance, over: Over::All, out, accumulate });
        let accumulate = ctx.builder.accumulator(sort.totals).accumulate.into();
        ctx.builder.kernel(Sort { accumulate, ..sort });
        if let Some(routing) = self.routing {
            routing.exchange_counts(&mut ctx.builder);
        }

        let sorted = ctx.builder.temporary(x.mat.dtype, sort.choice_of_row.mat.rows, x.mat.cols); // [choices, d_model]
        let Sort { row_of_choice, choice_of_row, .. } = sort;
        ctx.builder.kernel(PackChoices { input: x, row_of_choice, choice_of_row, out: sorted });
        self.expert_outputs = self.inner.forward(ctx, sorted);
        let y = ctx.builder.like(x);
        ctx.builder.kernel(Unpack {
            input: self.expert_outputs,
            index: sort.row_of_choice,
            weights: Some(route.weights),
            addend: None,
            out: y,
        });
        y
    }

    fn input_gradient(&mut self, ctx: &mut Context, dy: View) -> View {
        let Route { scores, weights, .. } = self.route;
        let d_outputs = ctx.builder.like(self.expert_outputs);
        let d_weights = ctx.builder.like(weights);
        ctx.builder.kernel(UnpackBackward {
            rows: self.expert_outputs,
            row_of_choice: self.sort.row_of_choice,
            choice_of_row: self.sort.choice_of_row,
            weights,
            gradient: dy,
            out: d_outputs,
            weight_gradient: d_weights,
        });
        let d_sorted = self.inner.input_gradient(ctx, d_outputs);

        let d_scores = ctx.builder.temporary(dy.mat.dtype, scores.mat.rows, scores.mat.cols);
        ctx.builder.kernel(self.route.backward(d_weights, d_scores));
        let through_router = self.scores.input_gradient(ctx, d_scores);
        let dx = ctx.builder.like(dy);
        ctx.builder.kernel(Unpack {
            input: d_sorted,
            index: self.sort.row_of_choice,
            weights: None,
            addend: Some(through_router),
            out: dx,
        });
        dx
    }

    fn weight_gradient(&self, ctx: &mut Context) {
        self.inner.weight_gradient(ctx);
        self.scores.weight_gradient(ctx);
    }
}
