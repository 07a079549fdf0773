//! A recipe's step on one rank, and the views in it that the host reads and writes.

use super::block::Parameters;
use super::experts::Router;
use super::parameter::share;
use super::pipeline::{Blocks, Pipeline, Stage};
use super::teacher::{self, Teacher};
use super::{Block, Parameter, Recipe, Schedule, Source, metric};
use crate::Result;
use crate::program::kernels::{SquaredError, Sum};
use crate::program::{
    Axis, Builder, Chain, DType, Group, Mat, Operation, Over, Phase, Program, Tag, View, check_chains,
};
use gpu_kernels::control::{StepControl, UpdateExpertLoad, total, update_param};
use std::collections::BTreeMap;
use std::ops::Range;

/// Consecutive rows of the batch, in a dense view of a persistent buffer.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// Counted from the start of the step's whole batch.
    pub first: u64,
    pub view: View,
}

/// Rows that the host supplies, in the recipe's type. The view's address is its offset in [`crate::program::Routine::feed`].
#[derive(Clone, Copy, Debug)]
pub enum Feed {
    Data(Rows),
    Targets(Rows),
}

/// A program, and the views in it that the host cares about.
#[derive(Clone)]
pub struct Training {
    pub program: Program,
    /// Each view of each is dense and persistent.
    pub parameters: Vec<Parameter>,
    pub feeds: Vec<Feed>,
    /// With experts: a row of f32 for each layer of the whole model, with its experts' expert_load. Every rank has the
    /// same. They start uniform.
    pub expert_load: Option<View>,
    /// When inspecting: the model's output. Ranks' rows may overlap, and then agree.
    pub outputs: Vec<Rows>,
    /// When inspecting: a layer, and its tokens' experts as u32, the best first. Likewise.
    pub choices: Vec<(usize, Rows)>,
}

impl Recipe {
    /// A rank's step, ready to load on any backend. It takes no further rewrite.
    pub fn lower(&self, rank: usize) -> Training {
        let mut builder = Builder::new(self.mesh(), rank, metric::COUNT as u64);
        let layout = self.parallelism;
        let mut part = Part::new(self, &mut builder);
        let schedule = Schedule::new(layout.schedule, layout.pp, layout.chunks, layout.microbatches);
        Pipeline::lower(&mut part, &mut builder, schedule);
        part.update(&mut builder);

        let program = builder.finish().without_dead_ops().fuse_epilogues();
        // With a finer grain only some members' shards might suit the fused kernels.
        let program = if self.grain() == 8 && self.model.block != Block::Moe {
            program.fuse_collectives()
        } else {
            program
        };
        let Part { blocks, feeds, expert_load, outputs, choices, .. } = part;
        let buckets = blocks.into_values().flat_map(|block| block.buckets);
        let parameters = buckets.flat_map(|bucket| bucket.parameters).collect();
        Training {
            program: program.small_collectives_in_line(),
            parameters,
            feeds,
            expert_load,
            outputs,
            choices,
        }
    }

    /// Checks the programs of these ranks, which are in order, against each other.
    pub fn check(&self, ranks: &[usize]) -> Result<()> {
        check_chains(
            ranks.iter().map(|&rank| Chain::new(&self.lower(rank).program, ranks)).collect::<Result<_>>()?,
        )
    }

    /// The layers of one of a stage's chunks.
    pub fn layers(&self, stage: usize, chunk: usize) -> Range<usize> {
        let stages = self.parallelism.pp;
        let chunks = self.parallelism.chunks;
        let layers = share(0..self.model.layers as u64, stages * chunks, chunk * stages + stage);
        layers.start as usize..layers.end as usize
    }

    /// The rows of the batch that are one of a replica's microbatches.
    pub fn rows(&self, replica: usize, microbatch: usize) -> Range<u64> {
        share(share(0..self.batch, self.parallelism.dp, replica), self.parallelism.microbatches, microbatch)
    }

    /// Shards of the hidden layer are multiples of this. The fastest kernels need 8.
    pub(super) fn grain(&self) -> u64 {
        let hidden = self.model.hidden;
        if hidden.is_multiple_of(8) && hidden / 8 >= self.parallelism.tp as u64 { 8 } else { 1 }
    }
}

/// One rank's part of a recipe.
struct Part<'a> {
    recipe: &'a Recipe,
    tp: Group,
    replica: usize,
    /// By layer.
    blocks: BTreeMap<usize, Parameters>,
    /// This rank's part of what the world sums: the [`total`]s, then how often each layer chose each expert.
    totals: View,
    expert_load: Option<View>,
    /// Whether a layer has written its load-balancing loss yet.
    balanced: bool,
    teacher: Option<Teacher>,
    /// The teacher's rows, by microbatch, once they are drawn.
    drawn: BTreeMap<usize, View>,
    /// What is left of [`crate::program::Routine::feed`].
    unfed: View,
    feeds: Vec<Feed>,
    outputs: Vec<Rows>,
    choices: Vec<(usize, Rows)>,
}

impl<'a> Part<'a> {
    fn new(recipe: &'a Recipe, builder: &mut Builder) -> Self {
        let model = recipe.model;
        let layout = recipe.parallelism;
        let pipeline = builder.group(Axis::Pp);
        let layers = (0..layout.chunks).flat_map(|chunk| recipe.layers(pipeline.me, chunk));
        let blocks = layers.map(|layer| (layer, Parameters::new(builder, recipe, layer))).collect();
        let filled = |builder: &mut Builder, rows: u64, cols: u64, value: f32| {
            builder.initialised(DType::F32, rows, cols, move || {
                value.to_le_bytes().repeat((rows * cols) as usize)
            })
        };
        let layers = model.layers as u64;
        let experts = model.experts as u64;
        let expert_load =
            (model.block == Block::Moe).then(|| filled(builder, layers, experts, 1.0 / experts as f32));
        let totals = filled(builder, 1, total::COUNT + expert_load.map_or(0, |_| layers * experts), 0.0);
        builder.stop(totals.cols(total::STOPS, 1));

        let is_first = pipeline.me == 0;
        let is_last = pipeline.me + 1 == pipeline.size;
        let mut this = Self {
            recipe,
            tp: builder.group(Axis::Tp),
            replica: builder.group(Axis::Dp).me,
            blocks,
            totals,
            expert_load,
            balanced: false,
            teacher: (recipe.source == Source::Teacher && is_last).then(|| Teacher::new(builder, recipe)),
            drawn: BTreeMap::new(),
            unfed: View::default(),
            feeds: Vec::new(),
            outputs: Vec::new(),
            choices: Vec::new(),
        };
        if recipe.source == Source::Host && (is_first || is_last) {
            let rows: u64 = (0..layout.microbatches).map(|microbatch| this.arriving(microbatch).rows).sum();
            this.unfed =
                builder.feed(recipe.dtype, rows * (u64::from(is_first) + u64::from(is_last)), model.d_model);
        }
        this
    }

    /// The rows of the batch that a tensor-parallel member holds between blocks.
    fn held(&self, member: usize, microbatch: usize) -> Range<u64> {
        let rows = self.recipe.rows(self.replica, microbatch);
        if self.recipe.parallelism.sp { share(rows, self.tp.size, member) } else { rows }
    }

    fn fed(&mut self, microbatch: usize, kind: fn(Rows) -> Feed) -> View {
        let rows = self.held(self.tp.me, microbatch);
        let left = self.unfed;
        let view = left.rows(0, length(&rows));
        self.unfed = left.rows(view.mat.rows, left.mat.rows - view.mat.rows);
        self.feeds.push(kind(Rows { first: rows.start, view }));
        view
    }

    fn router(&self, layer: usize, expert_load: View) -> Router {
        let Recipe { model, batch, .. } = *self.recipe;
        let experts = model.experts as u64;
        Router {
            weight: Default::default(),
            top_k: model.top_k as u64,
            expert_load: expert_load.rows(layer as u64, 1),
            // Every tensor-parallel member routes every token.
            coefficient: (f64::from(model.balance) * experts as f64 / (batch as f64 * self.tp.size as f64))
                as f32,
            balance: self.totals.cols(total::BALANCE, 1),
            totals: self.totals.cols(total::COUNT + layer as u64 * experts, experts),
        }
    }

    /// Emits the updates, the one sum over the world, and the decision that follows from it.
    ///
    /// Only clipping needs the norm before the updates. Without it AdamW takes the norm on its way, which saves reading
    /// the gradients twice. A step that is not finite then spoils the weights, but nothing is saved after one.
    fn update(&self, builder: &mut Builder) {
        let tag = |layer| Tag { phase: Phase::Update, layer, microbatch: None };
        // The last layers' sums over the replicas ended first.
        let blocks = self.blocks.iter().rev();
        let buckets: Vec<_> = blocks
            .flat_map(|(&layer, block)| block.buckets.iter().map(move |bucket| (layer, bucket)))
            .collect();
        let optimizer = self.recipe.optimizer;
        let squares = self.totals.cols(total::SQUARES, 1);
        let (early, late): (Vec<_>, Vec<_>) = buckets
            .into_iter()
            .partition(|(_, bucket)| optimizer.clip.is_none() && bucket.measures_in_update());

        let mut accumulate = false;
        if !early.is_empty() {
            builder.tag = tag(None);
            let all_well =
                builder.initialised(DType::F32, 1, total::COUNT, || vec![0; 4 * total::COUNT as usize]);
            let update_params = self.decide(builder, all_well);
            for (layer, bucket) in early {
                builder.tag = tag(Some(layer));
                if let Some(input) = bucket.update(builder, optimizer, update_params, true) {
                    let accumulate = std::mem::replace(&mut accumulate, true);
                    builder.kernel(Sum { input, over: Over::All, out: squares, accumulate });
                }
            }
        }
        for &(layer, bucket) in &late {
            builder.tag = tag(Some(layer));
            bucket.measure(builder, squares, std::mem::replace(&mut accumulate, true));
        }

        builder.tag = tag(None);
        let mut all = self.totals;
        if builder.group(Axis::World).size > 1 {
            all = builder.like(all);
            builder.collective(Axis::World, Operation::AllReduce { input: self.totals, out: all });
        }
        let update_params = self.decide(builder, all.cols(0, total::COUNT));
        if let Some(expert_load @ View { mat: Mat { rows, cols, .. }, .. }) = self.expert_load {
            let counts = all.cols(total::COUNT, rows * cols).shaped(rows, cols);
            builder.kernel(UpdateExpertLoad { counts, update_params, expert_load });
        }
        for (layer, bucket) in late {
            builder.tag = tag(Some(layer));
            bucket.update(builder, optimizer, update_params, false);
        }
    }

    /// Emits the metrics that follow from some totals, and returns the [`update_param`]s.
    fn decide(&self, builder: &mut Builder, totals: View) -> View {
        let optimizer = self.recipe.optimizer;
        let update_params = builder.temporary(DType::F32, 1, update_param::COUNT);
        builder.kernel(StepControl {
            totals,
            step: builder.step(),
            metrics: builder.metrics(),
            update_params,
            warmup: optimizer.warmup,
            decay_steps: optimizer.decay_steps,
            learning_rate: optimizer.rate,
            clip: optimizer.clip.unwrap_or(f32::INFINITY),
            betas: optimizer.betas,
        });
        update_params
    }
}

fn length(rows: &Range<u64>) -> u64 {
    rows.end - rows.start
}

impl Stage for Part<'_> {
    fn blocks(&mut self, builder: &mut Builder, chunk: usize, microbatch: usize) -> Blocks {
        let recipe = self.recipe;
        let ep = builder.group(Axis::Ep);
        let mut blocks = Blocks::new();
        let counts = || (0..self.tp.size).map(|member| length(&self.held(member, microbatch))).collect();
        let counts: Option<Vec<u64>> = recipe.parallelism.sp.then(counts);
        let neighbours = self.replica - ep.me..self.replica - ep.me + ep.size;
        let tokens: Vec<u64> = neighbours.map(|replica| length(&recipe.rows(replica, microbatch))).collect();
        for layer in recipe.layers(builder.group(Axis::Pp).me, chunk) {
            let experts = self.expert_load.map(|expert_load| {
                let accumulate = [std::mem::replace(&mut self.balanced, true), microbatch > 0];
                self.blocks[&layer].experts(builder, self.router(layer, expert_load), &tokens, accumulate)
            });
            if let Some(experts) = experts.as_ref().filter(|_| recipe.inspect) {
                let first = recipe.rows(self.replica, microbatch).start;
                self.choices.push((layer, Rows { first, view: builder.keep(experts.choices()) }));
            }
            blocks.push((Some(layer), Box::new(self.blocks[&layer].block(recipe, counts.clone(), experts))));
        }
        blocks
    }

    fn arriving(&self, microbatch: usize) -> Mat {
        Mat::dense(
            0,
            self.recipe.dtype,
            length(&self.held(self.tp.me, microbatch)),
            self.recipe.model.d_model,
        )
    }

    fn input(&mut self, builder: &mut Builder, microbatch: usize) -> View {
        if self.recipe.source == Source::Host {
            return self.fed(microbatch, Feed::Data);
        }
        let rows = self.held(self.tp.me, microbatch);
        *self.drawn.entry(microbatch).or_insert_with(|| teacher::rows(builder, self.recipe, rows))
    }

    fn targets(&mut self, builder: &mut Builder, microbatch: usize) -> Option<View> {
        if self.recipe.source == Source::Host {
            return Some(self.fed(microbatch, Feed::Targets));
        }
        let x = self.input(builder, microbatch);
        self.teacher.as_ref().map(|teacher| teacher.targets(builder, x))
    }

    fn loss(&mut self, builder: &mut Builder, microbatch: usize, input: View, target: Option<View>) -> View {
        if self.recipe.inspect {
            self.outputs
                .push(Rows { first: self.held(self.tp.me, microbatch).start, view: builder.keep(input) });
        }
        // Of the members that hold the same rows, only the first reports their loss.
        let (loss, accumulate) = match self.recipe.parallelism.sp || self.tp.me == 0 {
            true => (self.totals.cols(total::LOSS, 1), microbatch > 0),
            false => (builder.temporary(DType::F32, 1, 1), false),
        };
        let scale = (1.0 / (self.recipe.batch * input.mat.cols) as f64) as f32;
        let gradient = builder.like(input);
        builder.kernel(SquaredError { input, target, scale, loss, accumulate, gradient: Some(gradient) });
        gradient
    }

    fn gradients_ready(&mut self, builder: &mut Builder, block: usize) {
        self.blocks[&block].buckets.iter().for_each(|bucket| bucket.sum(builder));
    }
}
