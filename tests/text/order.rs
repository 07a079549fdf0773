//! The order of the sequences, across epochs, replicas and resumed runs.

use crate::fixtures::{WorkDir, npy};
use crate::support::*;
use warpweave::model::{DataSource, Feed, Model, Optimizer, OptimizerKind, Parallelism, Purpose, Recipe};
use warpweave::program::DType;
use warpweave::train::TrainingData;
use warpweave::train::text::{OrderedSequences, SampleOrder};

/// Samples of two tokens, both of which are the sample's number, counted from 1, in shards of these sizes.
fn numbered(dir: &WorkDir, shards: &[usize], epochs: Option<u64>) -> OrderedSequences {
    let mut numbers = 1..;
    for (shard, &size) in shards.iter().enumerate() {
        let ids = Vec::from_iter(numbers.by_ref().take(size).flat_map(|number: u8| [number; 2]));
        dir.put(&format!("shards/{shard}.npy"), npy("|u1", &[size, 2], &ids));
    }
    let sequences = sequences(dir, &["shards"], 2).unwrap();
    OrderedSequences { order: SampleOrder { count: sequences.count(), seed: Some(7), epochs }, sequences }
}

/// The samples that the replicas are fed in some steps, and the position after them. Padding has the number 0.
fn fed(
    dir: &WorkDir,
    data: &OrderedSequences,
    dp: usize,
    batch: u64,
    start: u64,
    steps: u64,
) -> (Vec<u32>, u64) {
    let recipe = Recipe {
        model: Model::Decoder(open_model(dir).files.decoder),
        purpose: Purpose::Train,
        parallelism: Parallelism { dp, ..Parallelism::ALONE },
        optimizer: Optimizer::new(OptimizerKind::Sgd, 0.0),
        batch: 2 * batch,
        seq_len: 2,
        dtype: DType::F32,
        fp8: false,
        seed: 0,
        source: DataSource::Host,
        inspect: false,
    };
    let models = Vec::from_iter((0..dp).map(|rank| recipe.lower(rank)));
    let mut samples = Vec::new();
    let mut position = start;
    for _ in 0..steps {
        for model in &models {
            let mut words = vec![0u32; model.program.main().feed.unwrap().mat.rows as usize];
            data.fill(&model.feeds, position, batch, bytemuck::cast_slice_mut(&mut words)).unwrap();
            for feed in &model.feeds {
                if let Feed::Tokens(rows) = feed {
                    let tokens = &words[rows.view.mat.address as usize / 4..][..rows.view.mat.rows as usize];
                    samples.extend(tokens.iter().step_by(2));
                }
            }
        }
        position = data.advance(position, batch.into());
    }
    (samples, position)
}

/// Panics unless each epoch has every sample once, and in an order of its own.
#[track_caller]
fn assert_shuffled_epochs(samples: &[u32], count: usize) {
    let mut seen = vec![Vec::from_iter(1..=count as u32)];
    for epoch in samples.chunks(count) {
        let mut sorted = epoch.to_vec();
        sorted.sort();
        assert!(sorted == seen[0] && !seen.contains(&epoch.to_vec()), "{samples:?}");
        seen.push(epoch.into());
    }
}

#[test]
fn each_sample_comes_once_an_epoch_in_one_order_for_any_replicas() {
    let dir = work_dir();
    let data = numbered(&dir, &[5, 8, 11], Some(2));
    let (alone, end) = fed(&dir, &data, 1, 5, 0, 10);
    assert_shuffled_epochs(&alone[..48], 24);
    assert_eq!((&alone[48..], end), (&[0, 0][..], 48));
    for dp in [2, 3] {
        assert_eq!(fed(&dir, &data, dp, 5, 0, 10).0, alone);
    }
}

#[test]
fn a_run_that_stops_twice_has_the_unbroken_order() {
    let dir = work_dir();
    let data = numbered(&dir, &[10], None);
    let (unbroken, _) = fed(&dir, &data, 1, 4, 0, 10);
    assert_shuffled_epochs(&unbroken, 10);
    let (first, at_14) = fed(&dir, &data, 2, 7, 0, 2);
    let (second, at_27) = fed(&dir, &data, 3, 13, at_14, 1);
    let (third, at_40) = fed(&dir, &data, 1, 1, at_27, 13);
    assert_eq!([at_14, at_27, at_40], [14, 27, 40]);
    assert_eq!([first, second, third].concat(), unbroken);
}

#[test]
fn the_shuffle_is_a_fair_permutation_at_any_size() {
    let order = |count, seed| SampleOrder { count, seed: Some(seed), epochs: None };
    for count in (1..70).chain([255, 256, 257, 4097]) {
        let mut epoch =
            Vec::from_iter((count..2 * count).filter_map(|position| order(count, 3).sequence_at(position)));
        epoch.sort();
        assert_eq!(epoch, Vec::from_iter(0..count));
    }
    // Each count is 1,000 on average, with a standard deviation of 30.
    let mut firsts = [0; 10];
    (0..10_000).for_each(|seed| firsts[order(10, seed).sequence_at(0).unwrap() as usize] += 1);
    assert!(firsts.iter().all(|count| (850..1150).contains(count)), "{firsts:?}");
}

/// A checkpoint holds only a position, so a change in these figures would reorder the data of every resumed run.
#[test]
fn the_shuffle_never_changes() {
    let order = SampleOrder { count: 1 << 40, seed: Some(0), epochs: None };
    assert_eq!(
        [0, 1, 1 << 40].map(|position| order.sequence_at(position).unwrap()),
        [594582037050, 209821246730, 531629117610]
    );
}
