//! Choosing microbatches and recomputation so that a run fits in memory.

use crate::launch::{Backend, Placement};
use crate::model::{Parallelism, Recipe, Recompute};
use crate::train::{least_rank_bytes, rank_bytes};

/// A choice leaves at least this much to CUDA and NCCL, in each process.
const GPU_MARGIN_BYTES: u64 = 2 << 30;
/// The backend that a plan assumes.
const GPU_FOR_EACH_RANK: Backend = Backend::Processes { gpus: usize::MAX, over_nccl: true };

/// The settings that no flag has given, which are therefore ours to choose.
#[derive(Clone, Copy)]
pub struct OpenChoices {
    pub microbatches: bool,
    pub recompute: bool,
    /// Only `runtime plan --gpus` chooses the pipeline schedule.
    pub schedule: bool,
}

impl OpenChoices {
    pub const ALL: Self = Self { microbatches: true, recompute: true, schedule: true };

    /// The recomputation to try, the fastest first.
    pub(super) fn levels(self, recipe: &Recipe) -> Vec<Recompute> {
        let is_open = self.recompute && recipe.purpose.trains();
        if is_open { Recompute::ALL.into() } else { vec![recipe.parallelism.recompute] }
    }
}

/// The memory that a run must fit in.
#[derive(Clone, Copy)]
pub enum MemoryBudget<'a> {
    /// The memory of the devices that the run is about to use.
    Placement(&'a Placement),
    /// A GPU of so many bytes for each rank.
    EachGpu(u64),
}

impl MemoryBudget<'_> {
    fn backend(self) -> Backend {
        match self {
            Self::Placement(placement) => placement.backend,
            Self::EachGpu(_) => GPU_FOR_EACH_RANK,
        }
    }

    fn holds(self, world: usize, bytes: u64) -> bool {
        match self {
            Self::Placement(placement) => placement.check_memory(&vec![bytes; world], 0).is_ok(),
            Self::EachGpu(room) => bytes <= room,
        }
    }

    /// Whether a valid recipe would pass the check of its memory at the start of a run.
    pub fn fits(self, recipe: &Recipe) -> bool {
        all_stages_fit(recipe, self.backend(), 0, |bytes| self.holds(recipe.mesh().world(), bytes))
    }

    /// Whether a recipe fits and leaves a margin. It goes by total memory, because free memory varies and the number of
    /// microbatches changes a run's rounding. A run on the CPU may fill half of the host's memory.
    fn fits_with_margin(self, recipe: &Recipe) -> bool {
        let world = recipe.mesh().world();
        if self.backend() != Backend::Cpu {
            return all_stages_fit(recipe, self.backend(), GPU_MARGIN_BYTES, |bytes| {
                self.holds(world, bytes)
            });
        }
        let mut host = sysinfo::System::new();
        host.refresh_memory();
        let total =
            host.total_memory().min(host.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory));
        all_stages_fit(recipe, Backend::Cpu, 0, |bytes| bytes.saturating_mul(world as u64) <= total / 2)
    }

    /// A valid recipe's layout with the least recomputation that fits, and then the fewest microbatches. If nothing fits,
    /// it has the most of both.
    pub fn choose(self, recipe: &Recipe, open: OpenChoices) -> Parallelism {
        if !open.microbatches && !open.recompute {
            return recipe.parallelism;
        }
        let (Ok(layout) | Err(layout)) = fitted_layout(recipe, open, |recipe| self.fits_with_margin(recipe));
        layout
    }
}

/// Whether `holds` accepts the bytes of each stage's first rank. The cheaper tests go first.
fn all_stages_fit(recipe: &Recipe, backend: Backend, margin: u64, holds: impl Fn(u64) -> bool) -> bool {
    let stage_fits = |recipe: &Recipe, stage: usize| {
        let program = recipe.lower(stage * recipe.parallelism.tp).program;
        rank_bytes(&program, recipe.dtype, backend, margin).is_ok_and(&holds)
    };
    holds(least_rank_bytes(recipe))
        && shortened(recipe).is_none_or(|short| stage_fits(&short, 0))
        && (0..recipe.parallelism.pp).all(|stage| stage_fits(recipe, stage))
}

/// Whether a valid recipe may fit GPUs of so many bytes, by the first stage, which keeps the most activations.
pub(super) fn may_fit(recipe: &Recipe, gpu_bytes: u64) -> bool {
    let short = shortened(recipe).unwrap_or(*recipe);
    least_rank_bytes(recipe) <= gpu_bytes
        && rank_bytes(&short.lower(0).program, recipe.dtype, GPU_FOR_EACH_RANK, 0)
            .is_ok_and(|bytes| bytes <= gpu_bytes)
}

/// The recipe cut down to as many microbatches as are ever in flight, and a few more, if it has more than that. It needs
/// nearly as much memory, and is quicker to lower.
fn shortened(recipe: &Recipe) -> Option<Recipe> {
    let Parallelism { pp, dp, microbatches, .. } = recipe.parallelism;
    let fewer = 2 * pp;
    let sequences = recipe.sequences() / (dp * microbatches) as u64 * (dp * fewer) as u64;
    (fewer < microbatches)
        .then(|| Recipe { batch: sequences * recipe.seq_len, ..with_microbatches(recipe, fewer) })
}

pub(super) fn with_layout(recipe: &Recipe, parallelism: Parallelism) -> Recipe {
    Recipe { parallelism, ..*recipe }
}

pub(super) fn with_microbatches(recipe: &Recipe, microbatches: usize) -> Recipe {
    with_layout(recipe, Parallelism { microbatches, ..recipe.parallelism })
}

/// The most microbatches with which a recipe is valid, or else 1. Each has at least one sequence.
fn most_microbatches(recipe: &Recipe) -> usize {
    let is_valid = |count: usize| with_microbatches(recipe, count).validate().is_ok();
    // The valid counts are consecutive, and nearly always start at 1.
    let powers = (0..=Parallelism::MAX_MICROBATCHES.ilog2()).map(|power| 1 << power);
    let Some(valid) = powers.rev().find(|&count| is_valid(count)) else { return 1 };
    valid + Vec::from_iter(valid + 1..2 * valid).partition_point(|&count| is_valid(count))
}

/// The layout that fits with the least recomputation. If none fits, the error holds the layout with the most
/// recomputation and the most microbatches.
pub(super) fn fitted_layout(
    recipe: &Recipe,
    open: OpenChoices,
    fits: impl Fn(&Recipe) -> bool,
) -> Result<Parallelism, Parallelism> {
    let most = if open.microbatches { most_microbatches(recipe) } else { recipe.parallelism.microbatches };
    let mut layout = recipe.parallelism;
    for recompute in open.levels(recipe) {
        layout = Parallelism { recompute, microbatches: most, ..layout };
        let candidate = with_layout(recipe, layout);
        let fewest = match open.microbatches {
            true => fewest_that_fit(&candidate, &fits),
            false => fits(&candidate).then_some(most),
        };
        if let Some(microbatches) = fewest {
            return Ok(Parallelism { microbatches, ..layout });
        }
    }
    Err(layout)
}

/// Doubles the microbatches until the recipe fits, then bisects. Lowering takes longer the more there are.
pub fn fewest_that_fit(recipe: &Recipe, fits: impl Fn(&Recipe) -> bool) -> Option<usize> {
    let most = most_microbatches(recipe);
    let fits = |count| {
        let candidate = with_microbatches(recipe, count);
        candidate.validate().is_ok() && fits(&candidate)
    };
    let mut too_few = 0;
    let mut enough = 1;
    while !fits(enough) {
        if enough == most {
            return None;
        }
        too_few = enough;
        enough = most.min(2 * enough);
    }
    while enough - too_few > 1 {
        let middle = too_few.midpoint(enough);
        if fits(middle) { enough = middle } else { too_few = middle }
    }
    Some(enough)
}
