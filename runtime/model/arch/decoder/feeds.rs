//! The integers that the host feeds a decoder before each step.

use super::Decoder;
use crate::model::module::{Microbatch, Positions};
use crate::model::{Feed, RoutineKind, TokenRows};
use crate::program::kernels::AttentionTiles;
use crate::program::{Axis, Builder, DType, Mat, View};

/// Each column starts at a multiple of this many words.
const ALIGNMENT: u64 = 4;

/// See [`crate::model::arch::Architecture::attach_data`]. Every tensor-parallel rank gets all of a microbatch's tokens.
pub(super) fn attach_data(
    decoder: &Decoder,
    kind: RoutineKind,
    builder: &mut Builder,
    microbatches: &mut [Microbatch],
) -> Vec<Feed> {
    let pipeline = builder.group(Axis::Pp);
    let is_first = pipeline.me == 0;
    let is_last = pipeline.me + 1 == pipeline.size;
    let has_labels = is_last && kind != RoutineKind::Generation;
    let columns = 1 + u64::from(is_first) + u64::from(has_labels);
    let words: u64 =
        microbatches.iter().map(|microbatch| microbatch.count().next_multiple_of(ALIGNMENT)).sum();
    let buffer = builder.feed(DType::U32, columns * words + 1, 1);

    let last_word = buffer.rows(columns * words, 1);
    let as_f32 = View { mat: Mat { dtype: DType::F32, ..last_word.mat }, ..last_word };
    let loss_scale = (is_last && kind == RoutineKind::Training).then_some(as_f32);
    let logits_row = (kind == RoutineKind::Generation).then_some(last_word);
    let mut feeds = Vec::from_iter(loss_scale.map(Feed::LossScale).or(logits_row.map(Feed::LogitsRow)));
    let mut words_used = 0;
    for microbatch in microbatches {
        let first = microbatch.tokens.start;
        let count = microbatch.count();
        let mut add_feed = |feed: fn(TokenRows) -> Feed| {
            let view = buffer.rows(words_used, count);
            words_used += count.next_multiple_of(ALIGNMENT);
            feeds.push(feed(TokenRows { first, view }));
            view
        };
        let [rows, cols] = AttentionTiles::shape(count);
        microbatch.positions = Positions {
            fed: add_feed(Feed::Positions),
            angles: builder.temporary(DType::F32, count, decoder.head_width),
            tiles: builder.temporary(DType::U32, rows, cols),
        };
        microbatch.inputs = is_first.then(|| add_feed(Feed::Tokens));
        microbatch.targets = has_labels.then(|| add_feed(Feed::Labels));
        microbatch.loss_scale = loss_scale;
        microbatch.logits_row = logits_row;
    }
    feeds
}
