//! Recipes from short descriptions, and programs run on given tokens.

use crate::ranks::{job, turn};
use serde_json::{Value, json};
use std::ops::ControlFlow;
use warpweave::Result;
use warpweave::backend::{Driver, Executor, Rank, Step};
use warpweave::launch::Backend;
use warpweave::model::{
    DataSource, Decoder, Feed, IGNORED_LABEL, LoweredModel, Model, Optimizer, OptimizerKind, Parallelism,
    Purpose, Recipe, Recompute, ScheduleKind,
};
use warpweave::program::{DType, RoutineId};
use warpweave::tools::verify::{ObservedStep, TestStep};
use warpweave::train::InitialState;
use warpweave::train::text::TokenBatch;

/// A layout from words such as `tp=2 sp pp=2 chunks=2 microbatches=3`. Several chunks are interleaved.
pub fn layout(words: &str) -> Parallelism {
    let mut layout = Parallelism::ALONE;
    for word in words.split_whitespace() {
        match word.split_once('=').map_or((word, 0), |(name, size)| (name, size.parse().unwrap())) {
            ("tp", size) => layout.tp = size,
            ("pp", size) => layout.pp = size,
            ("dp", size) => layout.dp = size,
            ("ep", size) => layout.ep = size,
            ("microbatches", count) => layout.microbatches = count,
            ("chunks", chunks) => {
                layout = Parallelism { chunks, schedule: ScheduleKind::Interleaved, ..layout }
            }
            ("gpipe", _) => layout.schedule = ScheduleKind::Gpipe,
            ("sharded", _) => layout.shard_optimizer = true,
            ("sp", _) => layout.sp = true,
            _ => panic!("{word} is not part of a layout"),
        }
    }
    layout
}

/// A JSON object with some keys replaced.
pub fn merged(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

/// A small Llama's config, with some keys replaced.
pub fn config(changes: Value) -> Value {
    let small = json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 12, "intermediate_size": 10, "vocab_size": 19,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4,
    });
    merged(small, changes)
}

pub fn decoder(changes: Value) -> Decoder {
    Decoder::from_config(&config(changes)).unwrap()
}

/// Training with SGD in f32. It is not validated.
pub fn recipe(decoder: Decoder, words: &str, sequences: u64, seq_len: u64) -> Recipe {
    Recipe {
        model: Model::Decoder(decoder),
        purpose: Purpose::Train,
        parallelism: layout(words),
        optimizer: Optimizer::new(OptimizerKind::Sgd, crate::fixtures::LEARNING_RATE),
        batch: sequences * seq_len,
        seq_len,
        dtype: DType::F32,
        fp8: false,
        seed: 0,
        source: DataSource::Host,
        inspect: false,
    }
}

pub fn recomputing(recipe: Recipe, recompute: Recompute) -> Recipe {
    Recipe { parallelism: Parallelism { recompute, ..recipe.parallelism }, ..recipe }
}

#[track_caller]
pub fn assert_same_bits(a: &ObservedStep, b: &ObservedStep) {
    assert!(a.gradients == b.gradients && a.output == b.output && a.choices == b.choices);
    assert_eq!([&a.metrics, &a.expert_load], [&b.metrics, &b.expert_load]);
}

pub fn check(recipe: &Recipe) {
    let checked = recipe.validate().and_then(|()| recipe.check(&Vec::from_iter(0..recipe.mesh().world())));
    checked.unwrap_or_else(|error| panic!("{error}\n{recipe:?}"));
}

/// One step's inputs, with an entry for each token. `logits_row` is the token whose logits generation asks for.
#[derive(Clone, Default)]
pub struct Text {
    pub tokens: Vec<u32>,
    pub labels: Vec<u32>,
    pub positions: Vec<u32>,
    pub logits_row: u32,
}

impl Text {
    /// Documents one after another, in which each token's label is the next.
    pub fn of<'a>(documents: impl IntoIterator<Item = &'a [u32]>) -> Self {
        let mut text = Self::default();
        for document in documents {
            text.tokens.extend(document);
            text.labels.extend(document[1..].iter().chain(&[IGNORED_LABEL]));
            text.positions.extend(0..document.len() as u32);
        }
        text
    }

    pub fn targets(&self) -> usize {
        self.labels.iter().filter(|&&label| label != IGNORED_LABEL).count()
    }

    /// Runs one step of a routine on it, and returns the metrics.
    pub fn step(&self, executor: &mut dyn Executor, routine: RoutineId, feeds: &[Feed]) -> Result<Vec<f32>> {
        let mut driver = TextDriver { text: self, feeds, metrics: Vec::new() };
        executor.drive(routine, 1, &mut driver)?;
        Ok(driver.metrics)
    }
}

struct TextDriver<'a> {
    text: &'a Text,
    feeds: &'a [Feed],
    metrics: Vec<f32>,
}

impl Driver for TextDriver<'_> {
    fn feed(&mut self, _step: u64, bytes: &mut [u8]) -> Result<()> {
        let Text { tokens, labels, positions, logits_row } = self.text.clone();
        TokenBatch { tokens, labels, positions }.fill(self.feeds, logits_row, bytes);
        Ok(())
    }

    fn wants_stop(&mut self) -> bool {
        false
    }

    fn report(&mut self, step: Step) -> ControlFlow<()> {
        self.metrics = step.metrics;
        ControlFlow::Continue(())
    }
}

/// Loads a rank's program with its first weights, and gives it to `body`.
pub fn with_program<T>(
    rank: &dyn Rank,
    recipe: &Recipe,
    initial: &InitialState,
    body: impl FnOnce(&mut dyn Executor, &LoweredModel) -> Result<T>,
) -> Result<T> {
    let lowered = recipe.lower(rank.rank());
    let mut executor = rank.load(&lowered.program, &[])?;
    initial.upload(&mut *executor, &lowered)?;
    rank.barrier()?;
    body(&mut *executor, &lowered)
}

/// Runs each case's step in one job, so the cases must have equally many ranks. The list is empty in every process but
/// rank 0's.
pub fn observe(backend: Backend, cases: &[TestStep]) -> Vec<ObservedStep> {
    let _turn = turn(backend);
    cases.iter().for_each(|case| check(&case.recipe));
    let world = cases[0].recipe.mesh().world();
    let observed = job(backend, world).run(|rank| cases.iter().map(|case| case.observe(rank)).collect());
    observed.unwrap_or_else(|error| panic!("{error}\n{:?}", cases[0].recipe)).unwrap_or_default()
}

/// What `verify` would report.
pub fn mismatches(case: &TestStep, observed: &ObservedStep) -> Vec<String> {
    let report = case.compare(observed);
    let mut wrong = report.mismatches();
    wrong.truncate(8);
    wrong.extend((report.unproved() > 0).then(|| {
        let worst = report
            .gradients
            .iter()
            .filter(|gradient| !gradient.absolute)
            .max_by(|a, b| a.error.total_cmp(&b.error));
        format!(
            "{} gradients are unproved, such as {}",
            report.unproved(),
            worst.unwrap_or(&report.gradients[0])
        )
    }));
    wrong
}

/// Panics unless each case's step agrees with float64.
#[track_caller]
pub fn agree(backend: Backend, cases: &[TestStep]) -> Vec<ObservedStep> {
    let observed = observe(backend, cases);
    let mut report = String::new();
    for (index, (case, observed)) in cases.iter().zip(&observed).enumerate() {
        let wrong = mismatches(case, observed);
        if !wrong.is_empty() {
            report += &format!("case {index}, {:?}: {}\n", case.recipe.parallelism, wrong.join("; "));
        }
    }
    assert!(report.is_empty(), "{report}");
    observed
}

/// The largest difference between two lists. It is NaN if any is.
pub fn distance(ours: impl IntoIterator<Item = f32>, theirs: &[f64]) -> f64 {
    let ours: Vec<f32> = ours.into_iter().collect();
    assert_eq!(ours.len(), theirs.len());
    ours.iter().zip(theirs).map(|(&a, b)| (f64::from(a) - b).abs()).fold(0.0, warpweave::values::worse)
}
