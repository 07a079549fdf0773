//! Finding flags that would fit, for a run that does not.

use super::fit::{fitted_layout, with_layout};
use super::report::layout_flags;
use super::search::meshes;
use super::{MemoryBudget, OpenChoices};
use crate::launch::Backend;
use crate::model::{Parallelism, Recipe};

/// The advice goes up to this many GPUs.
const MAX_GPUS: usize = 1024;
/// The advice keeps tensor parallelism within a node of this many GPUs.
const GPUS_PER_NODE: usize = 8;

impl MemoryBudget<'_> {
    /// For a valid recipe that does not fit, a sentence with flags that would. It keeps the mesh if it can, and failing
    /// that the number of ranks.
    pub fn advice(self, recipe: &Recipe) -> String {
        let world = recipe.mesh().world();
        let on_own_mesh = self.flags_on_mesh(recipe, recipe.parallelism);
        if let Some(flags) = on_own_mesh.or_else(|| self.flags_on_any_mesh(recipe, world)) {
            return format!("This layout would fit: {flags}");
        }
        let (gpu_bytes, gpus_in_use) = match self {
            Self::EachGpu(bytes) => (bytes, world),
            Self::Placement(placement) => match placement.backend {
                Backend::Cpu => {
                    return "No layout of as many ranks fits: `runtime plan --gpus N` finds those that fit N GPUs".into();
                }
                Backend::SharedGpu => (placement.gpu_bytes, 1),
                Backend::Processes { .. } => (placement.gpu_bytes, world),
            },
        };
        let mut gpus = 2 * gpus_in_use;
        while gpus <= MAX_GPUS {
            if let Some(flags) = Self::EachGpu(gpu_bytes).flags_on_any_mesh(recipe, gpus) {
                return format!("On {gpus} such GPUs, this layout would fit: {flags}");
            }
            gpus *= 2;
        }
        format!("No layout was found that fits up to {} such GPUs", MAX_GPUS.max(world))
    }

    /// The flags with which a recipe fits a layout's mesh, if any do.
    fn flags_on_mesh(self, recipe: &Recipe, layout: Parallelism) -> Option<String> {
        let shard_optimizer = layout.shard_optimizer || layout.dp > 1;
        let candidate = with_layout(recipe, Parallelism { shard_optimizer, microbatches: 1, ..layout });
        let layout = fitted_layout(&candidate, OpenChoices::ALL, |recipe| self.fits(recipe)).ok()?;
        Some(layout_flags(layout, recipe.parallelism.shard_optimizer))
    }

    /// The flags with which a recipe fits on `ranks` ranks. Of the meshes that fit, it takes the smallest `tp * pp`.
    fn flags_on_any_mesh(self, recipe: &Recipe, ranks: usize) -> Option<String> {
        let plain = Parallelism { shard_optimizer: recipe.parallelism.shard_optimizer, ..Parallelism::ALONE };
        let mut layouts = meshes(&with_layout(recipe, plain), ranks, GPUS_PER_NODE);
        layouts.sort_by_key(|layout| (layout.tp * layout.pp, layout.pp, layout.ep));
        layouts.into_iter().find_map(|layout| self.flags_on_mesh(recipe, layout))
    }
}
