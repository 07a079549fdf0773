//! Each family against what transformers computed: its logits, its losses, and its weights after three steps of SGD.

use crate::fixtures::{FAMILIES, Fixture, SEQ_LEN, SEQUENCES};
use crate::ranks::{NCCL, PEER, on_ranks};
use crate::support::{Text, check, distance, layout, recipe, with_program};
use warpweave::Result;
use warpweave::backend::Rank;
use warpweave::launch::Backend;
use warpweave::model::{Decoder, DecoderExperts, Purpose, Recipe, metric};
use warpweave::program::{DType, RoutineId};
use warpweave::values::decode;

const BOUND: f64 = 1e-5;

fn batches(fixture: &Fixture) -> Vec<Text> {
    let steps = fixture.figures.tokens.chunks((SEQUENCES * SEQ_LEN) as usize);
    steps.map(|tokens| Text::of(tokens.chunks(SEQ_LEN as usize))).collect()
}

/// The fixture's run under a layout. A model with no experts leaves out the layout's `ep`.
fn recorded_run(fixture: &Fixture, words: &str) -> Recipe {
    let decoder = fixture.open().decoder;
    let experts = decoder.experts.map(|experts| DecoderExperts { balance: 0.0, ..experts });
    let mut recipe = recipe(Decoder { experts, ..decoder }, words, SEQUENCES, SEQ_LEN);
    recipe.parallelism.ep = if experts.is_some() { recipe.parallelism.ep } else { 1 };
    Recipe { purpose: Purpose::TrainAndEvaluate, ..recipe }
}

/// Evaluates each batch and then trains on it. Every rank compares its own shards.
fn follows_transformers(rank: &dyn Rank, fixture: &Fixture, words: &str) -> Result<()> {
    let name = format!("{} under {words:?} on rank {}", fixture.family, rank.rank());
    let initial = fixture.open().initial_state()?;
    with_program(rank, &recorded_run(fixture, words), &initial, |executor, lowered| {
        let evaluation = lowered.evaluation.as_ref().unwrap();
        for (text, &expected) in batches(fixture).iter().zip(&fixture.figures.losses) {
            let sum = text.step(executor, evaluation.routine, &evaluation.feeds)?[metric::LOSS];
            let loss = text.step(executor, RoutineId::MAIN, &lowered.feeds)?[metric::LOSS];
            let losses = [sum / text.targets() as f32, loss];
            assert!(
                distance(losses, &[expected; 2]) <= BOUND,
                "{name}: the losses are {losses:?}, not {expected}"
            );
        }
        let trained = fixture.trained();
        for parameter in &lowered.parameters {
            let theirs = trained.get(&parameter.weight.name)?.read(parameter.region);
            let theirs: Vec<f64> = theirs.into_iter().map(f64::from).collect();
            let error = distance(decode(DType::F32, &executor.read(parameter.master)?), &theirs);
            assert!(error <= BOUND, "{name}: {} is off by {error:e}", parameter.weight.name);
        }
        Ok(())
    })
}

/// Runs one job, so the layouts must have equally many ranks. Each family takes the next `each` layouts, round-robin.
fn all_follow_transformers(backend: Backend, layouts: &[&str], each: usize) {
    let fixtures = FAMILIES.map(Fixture::new);
    let runs = fixtures.iter().flat_map(|fixture| std::iter::repeat_n(fixture, each));
    let runs: Vec<_> = runs.zip(layouts.iter().cycle()).collect();
    runs.iter().for_each(|(fixture, words)| check(&recorded_run(fixture, words)));
    let first = layout(layouts[0]);
    on_ranks(backend, first.tp * first.pp * first.dp, |rank| {
        runs.iter().try_for_each(|(fixture, words)| follows_transformers(rank, fixture, words))
    });
}

/// Checks the programs for evaluation and for generation, which have no backward pass.
fn forward_programs_follow_transformers(rank: &dyn Rank, fixture: &Fixture) -> Result<()> {
    let initial = fixture.open().initial_state()?;
    let text = &batches(fixture)[0];
    let evaluate = Recipe { purpose: Purpose::Evaluate, ..recorded_run(fixture, "microbatches=2") };
    let generate = Recipe { purpose: Purpose::Generate, batch: SEQ_LEN, ..recorded_run(fixture, "") };
    [evaluate, generate].iter().for_each(check);
    let sum = with_program(rank, &evaluate, &initial, |executor, lowered| {
        Ok(text.step(executor, RoutineId::MAIN, &lowered.feeds)?[metric::LOSS])
    })?;
    assert!(
        distance([sum / text.targets() as f32], &fixture.figures.losses[..1]) <= BOUND,
        "{}",
        fixture.family
    );
    let logits = with_program(rank, &generate, &initial, |executor, lowered| {
        let mut logits = Vec::new();
        for logits_row in 0..SEQ_LEN as u32 {
            Text { logits_row, ..text.clone() }.step(executor, RoutineId::MAIN, &lowered.feeds)?;
            logits.extend(decode(DType::F32, &executor.read(lowered.logits.unwrap())?));
        }
        Ok(logits)
    })?;
    let error = distance(logits, &fixture.figures.logits);
    assert!(error <= BOUND, "{}: the logits are off by {error:e}", fixture.family);
    Ok(())
}

fn on_one_rank(backend: Backend) {
    all_follow_transformers(backend, &["", "microbatches=3"], 2);
    let fixtures = FAMILIES.map(Fixture::new);
    on_ranks(backend, 1, |rank| {
        fixtures.iter().try_for_each(|one| forward_programs_follow_transformers(rank, one))
    });
}

/// They are ordered so that each family with experts gets a layout with `ep`, even if it takes only two of them.
const TWO_RANKS: [&str; 5] =
    ["dp=2 ep=2", "tp=2 sp", "pp=2 microbatches=3", "dp=2 ep=2 microbatches=2", "tp=2"];
const FOUR_RANKS: [&str; 3] = ["tp=4", "tp=2 sp pp=2 gpipe microbatches=2", "pp=2 dp=2 ep=2"];

mod cpu {
    use super::*;

    #[test]
    fn one_rank() {
        on_one_rank(Backend::Cpu);
    }

    #[test]
    fn many_ranks() {
        let others = ["dp=2", "tp=3 sp", "pp=3", "chunks=3", "tp=2 sp pp=2 dp=2 ep=2 microbatches=2"];
        for words in TWO_RANKS.into_iter().chain(FOUR_RANKS).chain(others) {
            all_follow_transformers(Backend::Cpu, &[words], 1);
        }
    }
}

mod peer {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn one_rank() {
        on_one_rank(PEER);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn many_ranks() {
        all_follow_transformers(PEER, &TWO_RANKS, TWO_RANKS.len());
        all_follow_transformers(PEER, &FOUR_RANKS, 1);
    }
}

mod nccl {
    #[test]
    #[ignore = "needs a GPU"]
    fn two_ranks() {
        super::all_follow_transformers(super::NCCL, &super::TWO_RANKS, 2);
    }
}
