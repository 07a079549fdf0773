//! The checks on a recipe's programs before any rank starts.

use super::memory::{CUDA_ALLOWANCE, RankMemory, is_beyond_any_device};
use crate::Result;
use crate::error::require;
use crate::launch::{Backend, Placement};
use crate::model::arch::ModelSizes;
use crate::model::{OptimizerKind, Parallelism, Recipe};
use crate::program::{Arena, Chain, DType, Program, StreamOrder, check_chains};
use std::collections::BTreeMap;

/// Up to this many ranks, every start checks all their programs against each other. For larger layouts, `runtime plan`
/// checks a sample of the ranks.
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
    // This refuses most sizes that are far too large, with nothing lowered.
    placement.check_memory(&vec![least_rank_bytes(recipe); mesh.world()], host_bytes)?;

    let checked = Vec::from_iter(if mesh.world() <= MAX_CHECKED { 0..mesh.world() } else { 0..0 });
    let chain = |program: &Program| Chain::new(program, &checked);
    let mut chains = BTreeMap::new();
    let mut stage_bytes = Vec::new();
    // A stage's first rank has the largest shards and the most tokens, so it stands for the stage.
    for rank in (0..mesh.pp).map(|stage| stage * mesh.tp) {
        let program = recipe.lower(rank).program;
        stage_bytes.push(rank_bytes(&program, recipe.dtype, backend, 0)?);
        chains.extend(checked.contains(&rank).then(|| (rank, chain(&program))));
    }
    let by_rank: Vec<u64> = (0..mesh.world()).map(|rank| stage_bytes[rank / mesh.tp % mesh.pp]).collect();
    placement.check_memory(&by_rank, host_bytes)?;
    let chain_of = |rank: &usize| chains.remove(rank).unwrap_or_else(|| chain(&recipe.lower(*rank).program));
    check_chains(checked.iter().map(chain_of).collect::<Result<_>>()?)
}

/// A lower bound on the bytes of a valid recipe's largest rank: the weights' state, and the layers' inputs.
pub fn least_rank_bytes(recipe: &Recipe) -> u64 {
    let Parallelism { tp, pp, dp, ep, microbatches, shard_optimizer, .. } = recipe.parallelism;
    let ModelSizes { layers, d_model, .. } = recipe.architecture().sizes();
    let value = recipe.dtype.bytes();
    let all = recipe.architecture().elements() / (tp * pp) as u64;
    let held = all / ep as u64;
    if !recipe.purpose.trains() {
        return held.saturating_mul(value).min(BEYOND_ANY_DEVICE);
    }
    let updated = if shard_optimizer { all / dp as u64 } else { held };
    let master = if recipe.dtype == DType::F32 { 0 } else { 4 };
    let moments = if recipe.optimizer.kind == OptimizerKind::Adamw { 8 } else { 0 };
    let tokens = recipe.batch / (dp * tp * microbatches) as u64;
    let bytes = |count: u64, each: u64| count.saturating_mul(each).min(BEYOND_ANY_DEVICE);
    let values = bytes(held, value);
    let gradients = bytes(held, 4);
    let optimizer_state = bytes(updated, master + moments);
    let inputs = bytes((layers / pp) as u64, tokens * d_model * value);
    // The gradients of a single microbatch may take its activations' memory.
    values + optimizer_state + if microbatches == 1 { gradients.max(inputs) } else { gradients + inputs }
}

/// What a rank needs of its device. On a GPU that includes the allowance for CUDA and NCCL, or `margin` if that is more.
pub fn rank_bytes(program: &Program, dtype: DType, backend: Backend, margin: u64) -> Result<u64> {
    if backend == Backend::Cpu || is_beyond_any_device(program) {
        return Ok(device_bytes(program, dtype, backend));
    }
    let memory = RankMemory::of(program, &StreamOrder::of_each(program))?;
    let allowance = match backend {
        // Threads share one context, and have no NCCL.
        Backend::SharedGpu => CUDA_ALLOWANCE.max(margin) / program.mesh.world() as u64,
        Backend::Cpu | Backend::Processes { .. } => memory.allowance_bytes.max(margin),
    };
    Ok(memory.peak_bytes - memory.allowance_bytes + allowance)
}

/// What a rank holds on its device, for a program whose activations are of this type.
pub fn device_bytes(program: &Program, dtype: DType, backend: Backend) -> u64 {
    if is_beyond_any_device(program) {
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
