//! Cross-entropy, on a whole vocabulary and on shards of one.

use crate::float64::assert_close;
use crate::rig::{FLOATS, Placing, Rig};
use warpweave::program::kernels::{
    CrossEntropy, CrossEntropyGradient, CrossEntropyLoss, IGNORED, LogitStatistics, STATISTICS,
};
use warpweave::program::{DType, View};

on_both!(
    whole_and_sharded_vocabularies_match_float64,
    long_rows_match_float64,
    equal_logits_give_ln_5_however_the_vocabulary_is_cut,
    ignored_tokens_give_zeros_whatever_their_logits_and_scale,
    minus_infinity_everywhere_but_at_the_label_gives_a_loss_of_0,
    a_nan_logit_or_a_label_outside_the_vocabulary_shows_in_the_loss,
);

/// A chunk of logits, with one scale or one for each token.
struct Chunk<'a> {
    dtype: DType,
    logits: &'a [f32],
    labels: &'a [u32],
    scale: &'a [f32],
}

/// The losses and the logits' gradient.
type Results = [Vec<f64>; 2];

impl Chunk<'_> {
    fn vocabulary(&self) -> u64 {
        (self.logits.len() / self.labels.len()) as u64
    }

    /// Runs the one kernel if there are no `cuts`, and otherwise the sharded ones on the columns between the cuts.
    fn run(&self, rig: &mut Rig, cuts: &[u64]) -> Results {
        rig.clear();
        let tokens = self.labels.len() as u64;
        let logits = rig.given(self.dtype, [tokens, self.vocabulary()], self.logits);
        // The conversion back to u32 saturates, so it keeps `IGNORED`.
        let labels =
            rig.given(DType::U32, [tokens, 1], &self.labels.iter().map(|&l| l as f32).collect::<Vec<_>>());
        let scale = rig.given(DType::F32, [self.scale.len() as u64, 1], self.scale);
        let losses = rig.blank(DType::F32, [tokens, 1]);
        let shards: Vec<(View, u32)> =
            cuts.windows(2).map(|cut| (logits.cols(cut[0], cut[1] - cut[0]), cut[0] as u32)).collect();
        if shards.is_empty() {
            rig.run(CrossEntropy { labels, scale, logits, losses }.into());
        } else {
            let statistics = rig.blank(DType::F32, [shards.len() as u64 * tokens, STATISTICS]);
            for (rank, &(logits, first_token)) in (0..).zip(&shards) {
                rig.run(
                    LogitStatistics {
                        logits,
                        labels,
                        out: statistics.rows(rank * tokens, tokens),
                        first_token,
                    }
                    .into(),
                );
            }
            rig.run(CrossEntropyLoss { statistics, labels, losses }.into());
            for (logits, first_token) in shards {
                rig.run(CrossEntropyGradient { statistics, labels, scale, logits, first_token }.into());
            }
        }
        [rig.read(losses), rig.read(logits)]
    }

    fn exact(&self) -> Results {
        let [mut losses, mut gradient] = Results::default();
        for (token, (row, &label)) in
            self.logits.chunks(self.vocabulary() as usize).zip(self.labels).enumerate()
        {
            if label == IGNORED {
                losses.push(0.0);
                gradient.extend(row.iter().map(|_| 0.0));
                continue;
            }
            let row: Vec<f64> =
                row.iter().map(|&logit| warpweave::values::round(self.dtype, logit).into()).collect();
            let max = row.iter().fold(f64::MIN, |max, &logit| max.max(logit));
            let log_sum = max + row.iter().map(|logit| (logit - max).exp()).sum::<f64>().ln();
            let scale = f64::from(self.scale[token % self.scale.len()]);
            losses.push(log_sum - row[label as usize]);
            gradient.extend(
                (0..)
                    .zip(row)
                    .map(|(col, logit)| scale * ((logit - log_sum).exp() - f64::from(col == label))),
            );
        }
        [losses, gradient]
    }

    /// The last check gives each probability a relative bound, since most are far smaller than the label's gradient.
    #[track_caller]
    fn check(&self, rig: &mut Rig, cuts: &[u64]) {
        let [losses, mut gradient] = self.run(rig, cuts);
        let [exact_losses, mut exact_gradient] = self.exact();
        let what =
            format!("{} of {} cut at {cuts:?}, {}", self.dtype.name(), self.vocabulary(), rig.context());
        assert_close(&what, &losses, &exact_losses, 1e-6, 1e-6);
        let relative = if self.dtype == DType::Bf16 { 1.01 / 256.0 } else { 1e-5 };
        assert_close(&what, &gradient, &exact_gradient, relative, 2e-6);
        for (token, &label) in self.labels.iter().enumerate().filter(|&(_, &label)| label != IGNORED) {
            let at = token * self.vocabulary() as usize + label as usize;
            [gradient[at], exact_gradient[at]] = [0.0; 2];
        }
        assert_close(&what, &gradient, &exact_gradient, relative, 1e-30);
    }
}

/// Checks five tokens, with labels at both ends of the row, one ignored, and the weights 0, 1 and 3 among theirs.
fn check_random(rig: &mut Rig, dtype: DType, vocabulary: u32) {
    let logits: Vec<f32> = (0..5 * vocabulary).map(|_| rig.below(1 << 16) as f32 / 4096.0 + 40.0).collect();
    let labels = &[0, vocabulary - 1, IGNORED, rig.below(vocabulary), rig.below(vocabulary)];
    let end = u64::from(vocabulary);
    let weighted = Chunk { dtype, logits: &logits, labels, scale: &[1.0, 3.0, 1.0, 0.0, -0.5] };
    let mean = Chunk { scale: &[0.25], ..weighted };
    weighted.check(rig, &[]);
    if vocabulary < 10_000 {
        mean.check(rig, &[]);
        weighted.check(rig, &[0, end]);
    }
    mean.check(rig, &[0, end / 3, end / 3, end - 1, end]);
}

fn whole_and_sharded_vocabularies_match_float64(rig: &mut Rig) {
    for placing in [Placing::Dense, Placing::Padded, Placing::Unaligned] {
        rig.placing = placing;
        for vocabulary in [1, 5, 8, 23, 1001, 4096] {
            FLOATS.into_iter().for_each(|dtype| check_random(rig, dtype, vocabulary));
        }
    }
}

/// On the GPU these fill the cache in shared memory, overflow it, and take the wide blocks.
fn long_rows_match_float64(rig: &mut Rig) {
    for (dtype, vocabulary) in [
        (DType::Bf16, 49_152),
        (DType::Bf16, 50_257),
        (DType::F32, 32_001),
        (DType::Bf16, 151_936),
        (DType::F32, 50_257),
    ] {
        check_random(rig, dtype, vocabulary);
    }
}

/// The rig checks that the padding after each row keeps its bits.
fn equal_logits_give_ln_5_however_the_vocabulary_is_cut(rig: &mut Rig) {
    rig.placing = Placing::Padded;
    let chunk = Chunk { dtype: DType::F32, logits: &[0.0; 5], labels: &[4], scale: &[1.0] };
    for cuts in [&[][..], &[0, 3, 5], &[0, 2, 4, 5, 5]] {
        let [losses, gradient] = chunk.run(rig, cuts);
        assert_close("loss", &losses, &[5f64.ln()], 2e-7, 0.0);
        assert_close("gradient", &gradient, &[0.2, 0.2, 0.2, 0.2, -0.8], 2e-7, 0.0);
    }
}

/// A step with no targets has a scale of 1 / 0.
fn ignored_tokens_give_zeros_whatever_their_logits_and_scale(rig: &mut Rig) {
    let chunk =
        Chunk { dtype: DType::Bf16, logits: &[f32::NAN; 42], labels: &[IGNORED; 2], scale: &[f32::INFINITY] };
    for cuts in [&[][..], &[0, 9, 21]] {
        assert_eq!(chunk.run(rig, cuts), [vec![0.0; 2], vec![0.0; 42]]);
    }
}

fn minus_infinity_everywhere_but_at_the_label_gives_a_loss_of_0(rig: &mut Rig) {
    let mut logits = vec![f32::NEG_INFINITY; 40_000];
    logits[39_000] = -300_000.0;
    for dtype in FLOATS {
        let chunk = Chunk { dtype, logits: &logits, labels: &[39_000], scale: &[1.0] };
        for cuts in [&[][..], &[0, 20_000, 40_000]] {
            assert!(chunk.run(rig, cuts) == [vec![0.0], vec![0.0; 40_000]], "{dtype:?} {cuts:?}");
        }
    }
}

fn a_nan_logit_or_a_label_outside_the_vocabulary_shows_in_the_loss(rig: &mut Rig) {
    let logits = &[1.0, f32::NAN, 2.0, 1.0, 2.0, 3.0];
    let chunk = Chunk { dtype: DType::F32, logits, labels: &[0, 3], scale: &[1.0] };
    for cuts in [&[][..], &[0, 1, 3]] {
        let [losses, _] = chunk.run(rig, cuts);
        assert!(losses[0].is_nan() && losses[1] == f64::INFINITY, "{losses:?}");
    }
}
