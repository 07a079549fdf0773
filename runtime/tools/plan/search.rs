//! Ranking the layouts of a number of GPUs.

use super::{Hardware, LayoutPlan, RankMemory};
use crate::Result;
use crate::error::require;
use crate::model::{Parallelism, Recipe};
use crate::program::StreamOrder;
use rayon::prelude::*;
use serde::Serialize;

const MAX_GPUS: usize = 1 << 20;
/// A pipeline starts with this many microbatches for each stage, if the batch has enough tokens.
const MICROBATCHES_PER_STAGE: usize = 4;

#[derive(Clone, Debug, Serialize)]
pub struct Ranking {
    pub gpus: usize,
    /// Whether any layout fits.
    pub fits: bool,
    /// The number of meshes that the model and the batch can be divided over.
    pub tried: usize,
    /// The layouts that fit, the fastest first.
    pub layouts: Vec<LayoutPlan>,
}

/// How a ranking chooses each layout's microbatches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MicrobatchChoice {
    /// It keeps the recipe's.
    Fixed,
    /// It doubles them until the layout fits.
    UntilItFits,
}

/// Tries every mesh with `tp` inside a node, under the recipe's schedule, and with sequence parallelism.
pub fn rank_layouts(
    recipe: &Recipe,
    gpus: usize,
    choice: MicrobatchChoice,
    hardware: &Hardware,
) -> Result<Ranking> {
    require!((1..=MAX_GPUS).contains(&gpus), "--gpus {gpus} is not between 1 and {MAX_GPUS}");
    let divisors =
        |of: usize, most: usize| (1..=of.min(most)).filter(move |divisor| of.is_multiple_of(*divisor));
    let sizes = recipe.architecture().sizes();
    let mut candidates = Vec::new();
    let mut refusal = None;
    for tp in divisors(gpus, hardware.gpus_per_node) {
        for pp in divisors(gpus / tp, sizes.layers.max(1)) {
            let dp = gpus / tp / pp;
            for ep in divisors(dp, sizes.experts.max(1)) {
                let parallelism = Parallelism { tp, pp, dp, ep, sp: tp > 1, ..recipe.parallelism };
                let candidate = Recipe { parallelism, ..*recipe };
                let least = if choice == MicrobatchChoice::Fixed {
                    Some(candidate)
                } else {
                    with_first_microbatches(candidate)
                };
                match least.unwrap_or(candidate).validate() {
                    Ok(()) => candidates.extend(least),
                    Err(error) => refusal = refusal.or(Some(error)),
                }
            }
        }
    }
    if let Some(error) = refusal.filter(|_| candidates.is_empty()) {
        return Err(error.within(format_args!("no layout of {gpus} GPUs can run")));
    }
    let mut layouts: Vec<LayoutPlan> =
        candidates.par_iter().filter_map(|&recipe| fitted(recipe, choice, hardware)).collect();
    layouts.sort_by(|a, b| a.modelled_step_seconds.total_cmp(&b.modelled_step_seconds));
    Ok(Ranking { gpus, fits: !layouts.is_empty(), tried: candidates.len(), layouts })
}

fn with_microbatches(recipe: Recipe, microbatches: usize) -> Recipe {
    Recipe { parallelism: Parallelism { microbatches, ..recipe.parallelism }, ..recipe }
}

/// The recipe with the valid power of two of microbatches that is nearest to what its pipeline wants.
fn with_first_microbatches(recipe: Recipe) -> Option<Recipe> {
    let stages = recipe.parallelism.pp;
    let wanted = if stages == 1 { 0 } else { (MICROBATCHES_PER_STAGE * stages).next_power_of_two().ilog2() };
    let valid = (0..16).filter(|power| with_microbatches(recipe, 1 << power).validate().is_ok());
    valid.min_by_key(|power: &u32| power.abs_diff(wanted)).map(|power| with_microbatches(recipe, 1 << power))
}

/// The plan of a mesh, if it fits with the recipe's microbatches or, where that is allowed, with more.
fn fitted(mut recipe: Recipe, choice: MicrobatchChoice, hardware: &Hardware) -> Option<LayoutPlan> {
    // The master weights and their gradients alone rule out most meshes, with nothing lowered.
    let Parallelism { tp, pp, ep, .. } = recipe.parallelism;
    if (recipe.architecture().elements() / (tp * ep * pp) as u64).saturating_mul(8) > hardware.memory_bytes {
        return None;
    }
    // The first stage keeps the most activations, so the others are lowered only once it fits.
    let mut before = u64::MAX;
    while recipe.validate().is_ok() {
        let program = recipe.lower(0).program;
        // A valid recipe is refused only for the size of its buffers, which more microbatches may cure.
        if let Ok(memory) = RankMemory::of(&program, &StreamOrder::of_each(&program)) {
            if memory.peak_bytes <= hardware.memory_bytes
                && let Some(plan) = LayoutPlan::new(&recipe, hardware).ok().filter(|plan| plan.fits)
            {
                return Some(plan);
            }
            if memory.state_bytes + memory.allowance_bytes > hardware.memory_bytes
                || memory.peak_bytes >= before
            {
                break;
            }
            before = memory.peak_bytes;
        }
        if choice == MicrobatchChoice::Fixed {
            break;
        }
        recipe = with_microbatches(recipe, 2 * recipe.parallelism.microbatches);
    }
    None
}
