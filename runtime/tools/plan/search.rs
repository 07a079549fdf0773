//! Ranking the layouts of a number of GPUs.
//!
//! Every mesh gets one plan, with the least recomputation that fits. Those that could come near the fastest are then
//! improved, one setting at a time.

use super::fit::{may_fit, with_layout, with_microbatches};
use super::{Hardware, LayoutPlan, OpenChoices};
use crate::Result;
use crate::error::require;
use crate::model::{Parallelism, Recipe, Recompute, ScheduleKind};
use rayon::prelude::*;
use serde::Serialize;

const MAX_GPUS: usize = 1 << 20;
/// A pipeline starts with this many microbatches for each stage, if the batch has enough tokens.
const MICROBATCHES_PER_STAGE: usize = 4;
/// A mesh is improved if, with no bubble from its schedule, its step would take at most this many times the fastest one.
const CONTENDER_RATIO: f64 = 1.03;
/// A schedule's bubble under this is not worth more microbatches or chunks. Doubling either only halves the bubble, and
/// doubles the time that planning takes.
const SMALL_BUBBLE: f64 = 0.03;

#[derive(Clone, Debug, Serialize)]
pub struct Ranking {
    pub gpus: usize,
    /// Whether any layout fits.
    pub fits: bool,
    /// The number of meshes that the model and the batch can be divided over.
    pub tried: usize,
    /// The best layout that was found for each mesh that fits, the fastest first.
    pub layouts: Vec<LayoutPlan>,
}

/// Tries every mesh with `tp` inside a node, and with sequence parallelism.
pub fn rank_layouts(recipe: &Recipe, gpus: usize, open: OpenChoices, hardware: &Hardware) -> Result<Ranking> {
    require!((1..=MAX_GPUS).contains(&gpus), "--gpus {gpus} is not between 1 and {MAX_GPUS}");
    let mut searches = Vec::new();
    let mut refusal = None;
    for layout in meshes(recipe, gpus, hardware.gpus_per_node) {
        let recipe = with_layout(recipe, layout);
        let mut counts =
            if open.microbatches { microbatch_counts(&recipe) } else { vec![layout.microbatches] };
        counts.retain(|&count| with_microbatches(&recipe, count).validate().is_ok());
        if counts.is_empty() {
            refusal = refusal.or(recipe.validate().err());
        } else {
            searches.push(MeshSearch { recipe, counts, open, hardware });
        }
    }
    if let Some(error) = refusal.filter(|_| searches.is_empty()) {
        return Err(error.within(format_args!("no layout of {gpus} GPUs can run")));
    }
    let each = searches.par_iter().with_max_len(1);
    let first: Vec<_> = each.filter_map(|search| Some((search, search.first_plan()?))).collect();
    let fastest = first.iter().map(|(_, plan)| plan.modelled_step_seconds).fold(f64::INFINITY, f64::min);
    let improve = |(search, plan): (&MeshSearch, LayoutPlan)| {
        let without_bubble = plan.modelled_step_seconds * (1.0 - plan.modelled_schedule_bubble);
        if without_bubble <= CONTENDER_RATIO * fastest { search.improved(plan) } else { plan }
    };
    let mut layouts: Vec<LayoutPlan> = first.into_par_iter().with_max_len(1).map(improve).collect();
    layouts.sort_by(|a, b| a.modelled_step_seconds.total_cmp(&b.modelled_step_seconds));
    Ok(Ranking { gpus, fits: !layouts.is_empty(), tried: searches.len(), layouts })
}

/// Every mesh of so many GPUs with `tp` inside a node and with sequence parallelism, and otherwise the recipe's layout.
pub(super) fn meshes(recipe: &Recipe, gpus: usize, gpus_per_node: usize) -> Vec<Parallelism> {
    let divisors =
        |of: usize, most: usize| (1..=of.min(most)).filter(move |divisor| of.is_multiple_of(*divisor));
    let sizes = recipe.architecture().sizes();
    let mut layouts = Vec::new();
    for tp in divisors(gpus, gpus_per_node) {
        for pp in divisors(gpus / tp, sizes.layers.max(1)) {
            let dp = gpus / tp / pp;
            let of_ep = |ep| Parallelism { tp, pp, dp, ep, sp: tp > 1, ..recipe.parallelism };
            layouts.extend(divisors(dp, sizes.experts.max(1)).map(of_ep));
        }
    }
    layouts
}

/// Counts of microbatches that about double, up to one sequence in each. Each is the fewest that gives its size of microbatch.
fn microbatch_counts(recipe: &Recipe) -> Vec<usize> {
    let sequences =
        (recipe.batch.checked_div(recipe.seq_len).unwrap_or(0) / recipe.parallelism.dp as u64).max(1);
    let powers = 0..=Parallelism::MAX_MICROBATCHES.ilog2();
    let mut counts =
        Vec::from_iter(powers.map(|power| sequences.div_ceil(sequences.div_ceil(1 << power)) as usize));
    counts.dedup();
    counts
}

/// The search for one mesh's other settings.
struct MeshSearch<'a> {
    recipe: Recipe,
    /// The valid counts of microbatches, rising. There is at least one.
    counts: Vec<usize>,
    open: OpenChoices,
    hardware: &'a Hardware,
}

impl MeshSearch<'_> {
    fn may_fit(&self, layout: Parallelism) -> bool {
        let recipe = with_layout(&self.recipe, layout);
        recipe.validate().is_ok() && may_fit(&recipe, self.hardware.memory_bytes)
    }

    /// A layout's plan, if it fits.
    fn plan(&self, layout: Parallelism) -> Option<LayoutPlan> {
        let plan =
            self.may_fit(layout).then(|| LayoutPlan::new(&with_layout(&self.recipe, layout), self.hardware));
        plan?.ok().filter(|plan| plan.fits)
    }

    /// The plan with the least recomputation that fits, and with as many microbatches as its pipeline or its memory needs.
    fn first_plan(&self) -> Option<LayoutPlan> {
        let stages = self.recipe.parallelism.pp;
        let wanted = if stages == 1 { 1 } else { MICROBATCHES_PER_STAGE * stages };
        let last = self.counts.len() - 1;
        let counts = &self.counts[self.counts.partition_point(|&count| count < wanted).min(last)..];
        self.open.levels(&self.recipe).into_iter().find_map(|recompute| {
            let layout = |microbatches| Parallelism { microbatches, recompute, ..self.recipe.parallelism };
            // Memory is lowest either with the most microbatches, or with one, whose gradients reuse the memory of its
            // activations. If neither fits, no count does.
            let any_may_fit = counts.len() == 1
                || self.may_fit(layout(self.counts[last]))
                || (counts[0] == 1 && self.may_fit(layout(1)));
            counts.iter().take_while(|_| any_may_fit).find_map(|&count| self.plan(layout(count)))
        })
    }

    /// Takes more microbatches, fewer, or more chunks on each stage, for as long as that shortens the step.
    fn improved(&self, mut best: LayoutPlan) -> LayoutPlan {
        let mut tried = vec![best.layout];
        loop {
            let mut neighbours = self.neighbours(&best);
            neighbours.retain(|layout| !tried.contains(layout));
            let better = neighbours.into_iter().find_map(|layout| {
                tried.push(layout);
                // Interleaving keeps more activations, and selective recomputation may cost less than it gains.
                let may_recompute = self.open.recompute && layout.recompute == Recompute::None;
                let selective =
                    may_recompute.then_some(Parallelism { recompute: Recompute::Selective, ..layout });
                let plan = self.plan(layout).or_else(|| self.plan(selective?))?;
                (plan.modelled_step_seconds < best.modelled_step_seconds).then_some(plan)
            });
            let Some(better) = better else { return best };
            best = better;
        }
    }

    /// The layouts that differ from a plan's in one setting. GPipe is never among them: it has the bubble of 1F1B, and
    /// keeps more activations.
    fn neighbours(&self, plan: &LayoutPlan) -> Vec<Parallelism> {
        let layout = plan.layout;
        let has_bubble = plan.modelled_schedule_bubble >= SMALL_BUBBLE;
        let more = self.counts.iter().find(|&&count| has_bubble && count > layout.microbatches);
        let fewer = self.counts.iter().rfind(|&&count| count < layout.microbatches);
        let with_count = |&microbatches: &usize| Parallelism { microbatches, ..layout };
        let interleaved =
            Parallelism { schedule: ScheduleKind::Interleaved, chunks: 2 * layout.chunks, ..layout };
        let interleaved = (self.open.schedule && has_bubble).then_some(interleaved);
        [more.map(with_count), interleaved, fewer.map(with_count)].into_iter().flatten().collect()
    }
}
