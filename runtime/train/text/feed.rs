//! Gives a rank its part of a step's sequences.

use super::{SampleOrder, Sequences, TokenBatch};
use crate::Result;
use crate::model::{Feed, TokenRows};
use crate::program::View;
use crate::train::TrainingData;

/// Sequences in the order in which a run takes them.
pub struct OrderedSequences {
    pub sequences: Sequences,
    pub order: SampleOrder,
}

impl OrderedSequences {
    /// Each sequence once, in the data's order.
    pub fn once(sequences: Sequences) -> Self {
        Self { order: SampleOrder { count: sequences.count(), seed: None, epochs: Some(1) }, sequences }
    }

    /// The `count` sequences from a position on, with padding after the last epoch.
    pub fn batch(&self, position: u64, count: u64) -> Result<TokenBatch> {
        self.sequences.batch((position..position + count).map(|position| self.order.sequence_at(position)))
    }
}

impl TrainingData for OrderedSequences {
    fn samples(&self) -> u64 {
        self.order.count
    }

    /// Padding does not count, so a run that is resumed with more epochs starts at the next one's first sequence.
    fn advance(&self, position: u64, samples: u128) -> u64 {
        (u128::from(position) + samples).min(self.order.end().max(position).into()) as u64
    }

    /// Every rank builds the whole batch, since the loss is divided by the number of targets on all of them.
    fn fill(&self, feeds: &[Feed], position: u64, count: u64, bytes: &mut [u8]) -> Result<u64> {
        let batch = self.batch(position, count)?;
        batch.fill(feeds, 0, bytes);
        Ok(batch.targets())
    }
}

impl TokenBatch {
    /// Writes what a routine's feeds ask for. `logits_row` is the token whose logits a program that generates gives.
    pub fn fill(&self, feeds: &[Feed], logits_row: u32, bytes: &mut [u8]) {
        let mut write = |view: View, words: &[u32]| {
            bytes[view.mat.address as usize..][..size_of_val(words)]
                .copy_from_slice(bytemuck::cast_slice(words));
        };
        let range = |TokenRows { first, view }| first as usize..(first + view.mat.rows) as usize;
        for &feed in feeds {
            match feed {
                Feed::Tokens(rows) => write(rows.view, &self.tokens[range(rows)]),
                Feed::Labels(rows) => write(rows.view, &self.labels[range(rows)]),
                Feed::Positions(rows) => write(rows.view, &self.positions[range(rows)]),
                Feed::LossScale(view) => {
                    let targets = self.targets();
                    let scale = if targets == 0 { 0.0 } else { (1.0 / targets as f64) as f32 };
                    write(view, &[scale.to_bits()]);
                }
                Feed::LogitsRow(view) => write(view, &[logits_row]),
                Feed::Inputs(_) | Feed::Targets(_) => unreachable!("a language model is fed only integers"),
            }
        }
    }
}
