//! The checks on a recipe's programs before any rank starts.

use crate::Result;
use crate::error::require;
use crate::launch::{Backend, Placement};
use crate::model::Recipe;
use crate::model::arch::ModelSizes;
use crate::program::{Arena, Chain, DType, Program, StreamOrder, check_chains};
use std::collections::BTreeMap;

/// Up to this many ranks, every start checks all their programs against each other. `runtime plan` does for more.
const MAX_CHECKED: usize = 64;
/// The work of a collective on the CPU grows with the square of its ranks.
const MAX_THREADS: usize = 1024;
/// More bytes than a device has, and few enough to add up over all ranks.
const BEYOND_ANY_DEVICE: u64 = 1 << 43;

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
    let ModelSizes { layers, d_model, .. } = recipe.architecture().sizes();
    let tokens = recipe.batch / (mesh.dp * mesh.tp * recipe.parallelism.microbatches) as u64;
    let weights = recipe.architecture().elements() / (mesh.tp * mesh.ep * mesh.pp) as u64;
    let inputs = (tokens * d_model * recipe.dtype.bytes()).saturating_mul((layers / mesh.pp) as u64);
    let least = if recipe.purpose.trains() {
        weights.saturating_mul(8).saturating_add(inputs)
    } else {
        weights.saturating_mul(recipe.dtype.bytes())
    };
    placement.check_memory(&vec![least.min(BEYOND_ANY_DEVICE); mesh.world()], host_bytes)?;

    let checked = Vec::from_iter(if mesh.world() <= MAX_CHECKED { 0..mesh.world() } else { 0..0 });
    let chain = |program: &Program| Chain::new(program, &checked);
    let mut chains = BTreeMap::new();
    let mut stage_bytes = Vec::new();
    // A stage's first rank has the largest shards and the most tokens, so it stands for the stage.
    for rank in (0..mesh.pp).map(|stage| stage * mesh.tp) {
        let program = recipe.lower(rank).program;
        stage_bytes.push(device_bytes(&program, recipe.dtype, backend));
        chains.extend(checked.contains(&rank).then(|| (rank, chain(&program))));
    }
    let rank_bytes: Vec<u64> = (0..mesh.world()).map(|rank| stage_bytes[rank / mesh.tp % mesh.pp]).collect();
    placement.check_memory(&rank_bytes, host_bytes)?;
    let chain_of = |rank: &usize| chains.remove(rank).unwrap_or_else(|| chain(&recipe.lower(*rank).program));
    check_chains(checked.iter().map(chain_of).collect::<Result<_>>()?)
}

/// The [`device_bytes`] of the rank that needs most. It leaves out what CUDA and NCCL take for themselves.
pub fn largest_rank_bytes(recipe: &Recipe, backend: Backend) -> u64 {
    let mesh = recipe.mesh();
    let of_stage = |stage| device_bytes(&recipe.lower(stage * mesh.tp).program, recipe.dtype, backend);
    (0..mesh.pp).map(of_stage).max().unwrap_or(0)
}

/// What a rank holds on its device, for a program whose activations are of this type.
pub fn device_bytes(program: &Program, dtype: DType, backend: Backend) -> u64 {
    // The arena's offsets would overflow.
    if program.buffers.iter().fold(0, |sum: u64, buffer| sum.saturating_add(buffer.bytes)) > 1 << 60 {
        return BEYOND_ANY_DEVICE;
    }
    let extra_bytes = if backend == Backend::Cpu {
        // The CPU's kernels work on f32 copies of up to three operands.
        3 * 4 / dtype.bytes() * program.buffers.iter().map(|buffer| buffer.bytes).max().unwrap_or(0)
    } else {
        program.routines.iter().filter_map(|routine| routine.feed).map(|staged| staged.mat.extent()).sum()
    };
    Arena::new(program, &StreamOrder::of_each(program)).bytes + extra_bytes
}
