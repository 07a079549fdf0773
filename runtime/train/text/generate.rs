//! Continues a prompt, a token at a time. There is no KV cache: each token runs the whole forward pass again.

use super::TokenBatch;
use crate::Result;
use crate::backend::{Driver, Rank, Step};
use crate::error::error;
use crate::model::{Feed, Recipe};
use crate::program::RoutineId;
use crate::train::InitialState;
use rand_mt::Mt64;
use std::ops::ControlFlow;

pub struct Generation {
    /// Its purpose is to generate, and its one sequence has room for the prompt and all new tokens but the last.
    pub recipe: Recipe,
    pub initial: InitialState,
    /// At least one id, each within the vocabulary.
    pub prompt: Vec<u32>,
    /// With 0, each token is the most likely one.
    pub temperature: f64,
    pub stop_tokens: Vec<u32>,
}

impl Generation {
    /// Gives `listener` the prompt and the new tokens after each of them. A stop token ends it, and is not given.
    pub fn run(&self, rank: &dyn Rank, listener: &dyn Fn(&[u32]) -> Result<()>) -> Result<()> {
        let model = self.recipe.lower(rank.rank());
        let logits = model.logits.ok_or_else(|| error!(Input, "the recipe does not generate"))?;
        let mut executor = rank.load(&model.program, &[])?;
        self.initial.upload(&mut *executor, &model)?;
        let length = self.recipe.seq_len as usize;
        let mut random = Mt64::new(self.recipe.seed);
        let mut tokens = self.prompt.clone();
        while tokens.len() <= length {
            let mut batch = TokenBatch::default();
            batch.pad(length);
            batch.tokens[..tokens.len()].copy_from_slice(&tokens);
            let mut driver = PromptDriver { batch, feeds: &model.feeds, last_row: tokens.len() as u32 - 1 };
            executor.drive(RoutineId::MAIN, 1, &mut driver)?;
            let logits: Vec<f32> = bytemuck::pod_collect_to_vec(&executor.read(logits)?);
            let uniform = (random.next_u64() >> 11) as f64 / (1u64 << 53) as f64;
            let token = sample(&logits, self.temperature, uniform)?;
            if self.stop_tokens.contains(&token) {
                break;
            }
            tokens.push(token);
            listener(&tokens)?;
        }
        Ok(())
    }
}

/// Draws from the softmax of the logits over the temperature, given a number from 0 to under 1.
fn sample(logits: &[f32], temperature: f64, uniform: f64) -> Result<u32> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Err(error!(Failed, "the model's logits are not finite"));
    }
    let best = (0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best });
    if temperature == 0.0 {
        return Ok(best as u32);
    }
    let weights = logits.iter().map(|&logit| (f64::from(logit - logits[best]) / temperature).exp());
    let mut remaining = uniform * weights.clone().sum::<f64>();
    let drawn = weights.into_iter().position(|weight| {
        remaining -= weight;
        remaining < 0.0
    });
    Ok(drawn.unwrap_or(best) as u32)
}

/// Feeds one sequence. Attention is causal, so the padding after its last token changes nothing.
struct PromptDriver<'a> {
    batch: TokenBatch,
    feeds: &'a [Feed],
    last_row: u32,
}

impl Driver for PromptDriver<'_> {
    fn feed(&mut self, _step: u64, bytes: &mut [u8]) -> Result<()> {
        self.batch.fill(self.feeds, self.last_row, bytes);
        Ok(())
    }

    fn wants_stop(&mut self) -> bool {
        false
    }

    fn report(&mut self, _step: Step) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}
