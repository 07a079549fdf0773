//! The checks on a recipe's programs before any rank starts.

use crate::Result;
use crate::error::require;
use crate::launch::{Backend, Placement};
use crate::model::Recipe;
use crate::program::{Arena, DType, Program, StreamOrder};

/// Up to this many ranks, every start checks all their programs against each other. `runtime plan` does for more.
const MAX_CHECKED: usize = 64;
/// The work of a collective on the CPU grows with the square of its ranks.
const MAX_THREADS: usize = 1024;

/// Refuses a recipe that does not fit in memory, beside `host_bytes` in each process, or whose ranks would deadlock.
pub fn check_recipe(recipe: &Recipe, placement: &Placement, host_bytes: u64) -> Result<()> {
    let mesh = recipe.mesh();
    let backend = placement.backend;
    require!(
        backend != Backend::Cpu || mesh.world() <= MAX_THREADS,
        "{} ranks are too many for the CPU: the limit is {MAX_THREADS}. `runtime plan` checks larger layouts",
        mesh.world()
    );
    // Weights, gradients and the layers' inputs refuse most sizes that are far too large, with nothing lowered.
    let layer = recipe.model.layer_elements();
    let rows = recipe.batch / (mesh.dp * mesh.tp * recipe.parallelism.microbatches) as u64;
    let each = 8 * layer / (mesh.tp * mesh.ep) as u64 + rows * recipe.model.d_model * recipe.dtype.bytes();
    let least = each.saturating_mul((recipe.model.layers / mesh.pp) as u64);
    placement.check_memory(&vec![least.min(1 << 43); mesh.world()], host_bytes)?;

    // A stage's first rank has the largest of its shares.
    let bytes = |stage| device_bytes(&recipe.lower(stage * mesh.tp).program, recipe.dtype, backend);
    let stages: Vec<u64> = (0..mesh.pp).map(bytes).collect();
    let ranks: Vec<u64> = (0..mesh.world()).map(|rank| stages[rank / mesh.tp % mesh.pp]).collect();
    placement.check_memory(&ranks, host_bytes)?;
    if mesh.world() > MAX_CHECKED {
        return Ok(());
    }
    recipe.check(&Vec::from_iter(0..mesh.world()))
}

/// What a rank holds on its device, for a program whose activations are of this type.
pub fn device_bytes(program: &Program, dtype: DType, backend: Backend) -> u64 {
    let beside = if backend == Backend::Cpu {
        // The CPU's kernels work on f32 copies of up to three operands.
        3 * 4 / dtype.bytes() * program.buffers.iter().map(|buffer| buffer.bytes).max().unwrap_or(0)
    } else {
        program.main().feed.map_or(0, |staged| staged.mat.extent())
    };
    Arena::new(program, &StreamOrder::of_each(program)).bytes + beside
}
