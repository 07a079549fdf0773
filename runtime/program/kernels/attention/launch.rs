//! Choosing attention's kernels and grids.

use super::{Attention, AttentionBackward, KernelOp, LaunchList};
use crate::Result;
use crate::program::{DType, Mat};
use gpu_kernels::attention::tiles::TILE_TOKENS;
use gpu_kernels::attention::wgmma::{FixedPointScratch, WithMaps, backward_queries, finish_tokens};
use gpu_kernels::attention::{AttentionArgs, AttentionBackwardArgs};
use gpu_kernels::gemm::wgmma::TensorMap;
use gpu_kernels::table;

/// The number of work items (a tile of one head each) in a section of heads: enough to balance the load on about 128
/// SMs.
const SECTION_WORK: u64 = 256;

pub fn has_wgmma_kernels(dtype: DType, width: u64) -> bool {
    dtype == DType::Bf16 && matches!(width, 64 | 128)
}

/// Where a matrix's ragged map starts, if TMA can take the matrix. See [`WithMaps`].
fn ragged_start(mat: &Mat) -> Option<u64> {
    let aligned = mat.address.is_multiple_of(16) && mat.stride.is_multiple_of(8);
    mat.address.checked_sub(2 * mat.rows * mat.stride).filter(|_| aligned)
}

fn ragged_map(launches: &impl LaunchList, mat: &Mat, box_rows: u32) -> Result<TensorMap> {
    let shifted = Mat { address: ragged_start(mat).unwrap_or_default(), ..*mat };
    launches.tensor_map(&shifted, [mat.rows + 1, 1], box_rows)
}

impl Attention {
    /// Estimates the number of tiles, assuming long documents. Blocks loop over the tiles, so a wrong estimate only
    /// costs time.
    fn likely_tiles(&self) -> u64 {
        self.q.rows.div_ceil(TILE_TOKENS.into())
    }

    fn suits_wgmma(&self, launches: &impl LaunchList, gradients: &[Mat]) -> bool {
        let mut mats = [&self.q, &self.k, &self.v, &self.out].into_iter().chain(gradients);
        launches.runs_wgmma()
            && has_wgmma_kernels(self.q.dtype, self.width)
            && mats.all(|mat| ragged_start(mat).is_some())
    }

    /// One block for each possible work item, up to one for each SM.
    fn wgmma_grid(&self, launches: &impl LaunchList, heads: u64) -> u64 {
        (self.q.rows * heads).min(launches.multiprocessors().into())
    }

    fn mma_grid(&self, heads: u64) -> u64 {
        self.likely_tiles() * heads
    }

    fn args(&self, launches: &impl LaunchList) -> AttentionArgs {
        AttentionArgs {
            q: self.q,
            k: self.k,
            v: self.v,
            out: self.out,
            log_sums: self.log_sums.address,
            tiles: self.tiles.address,
            counter: launches.scratch().counters,
            deadline: launches.deadline(),
            heads: self.heads() as u32,
            kv_heads: self.kv_heads() as u32,
            group: (self.heads() / self.kv_heads()) as u32,
            width: self.width as u32,
            section: SECTION_WORK.div_ceil(self.likely_tiles().max(1)).min(self.kv_heads()) as u32,
            scale: self.scale,
        }
    }
}

pub fn forward(kernel: &Attention, launches: &mut impl LaunchList) -> Result<()> {
    if kernel.q.is_empty() {
        return Ok(());
    }
    let args = kernel.args(launches);
    if kernel.suits_wgmma(launches, &[]) {
        let map = |mat| ragged_map(launches, mat, TILE_TOKENS);
        let maps = [map(&kernel.q)?, map(&kernel.k)?, map(&kernel.v)?, TensorMap::default()];
        let entry =
            if kernel.width == 64 { table::attention_forward_64 } else { table::attention_forward_128 };
        return launches.push(entry, kernel.wgmma_grid(launches, kernel.heads()), WithMaps { maps, args });
    }
    let entry = match (kernel.q.dtype == DType::Bf16, kernel.width) {
        (true, ..=64) => table::attention_mma_bf16_forward_64,
        (true, _) => table::attention_mma_bf16_forward_128,
        (false, ..=64) => table::attention_mma_f32_forward_64,
        (false, _) => table::attention_mma_f32_forward_128,
    };
    launches.push(entry, kernel.mma_grid(kernel.heads()), args)
}

pub fn backward(kernel: &AttentionBackward, launches: &mut impl LaunchList) -> Result<()> {
    let forward = kernel.forward();
    let AttentionBackward { d_out, dq, dk, dv, scratch, .. } = *kernel;
    if forward.q.is_empty() {
        return Ok(());
    }
    let on_wgmma = forward.suits_wgmma(launches, &[d_out, dq, dk, dv]);
    let fused_angles = kernel.angles.filter(|angles| on_wgmma && angles.splits_into(4));
    let args = AttentionBackwardArgs {
        angles: fused_angles.unwrap_or_default(),
        forward: forward.args(launches),
        d_out,
        dq,
        dk,
        dv,
        deltas: scratch.address,
        fixed_point: FixedPointScratch::default(),
    };
    if on_wgmma {
        backward_on_wgmma(&forward, args, launches)?;
    } else {
        backward_on_mma(&forward, args, launches)?;
    }
    kernel.rotations().filter(|_| fused_angles.is_none()).try_for_each(|rope| rope.launch(launches))
}

fn backward_on_mma(
    forward: &Attention,
    args: AttentionBackwardArgs,
    launches: &mut impl LaunchList,
) -> Result<()> {
    let [dq, dkv] = match (forward.q.dtype == DType::Bf16, forward.width) {
        (true, ..=64) => [table::attention_mma_bf16_dq_64, table::attention_mma_bf16_dkv_64],
        (true, _) => [table::attention_mma_bf16_dq_128, table::attention_mma_bf16_dkv_128],
        (false, ..=64) => [table::attention_mma_f32_dq_64, table::attention_mma_f32_dkv_64],
        (false, _) => [table::attention_mma_f32_dq_128, table::attention_mma_f32_dkv_128],
    };
    launches.push(dq, forward.mma_grid(forward.heads()), args)?;
    launches.push(dkv, forward.mma_grid(forward.kv_heads()), args)
}

/// `args.deltas` is the start of the scratch memory.
fn backward_on_wgmma(
    forward: &Attention,
    args: AttentionBackwardArgs,
    launches: &mut impl LaunchList,
) -> Result<()> {
    let Attention { q, k, v, width, .. } = *forward;
    let array_bytes = 4 * q.rows * forward.heads();
    let sums = args.deltas;
    let deltas = sums + width * array_bytes;
    let fixed_point =
        FixedPointScratch { sums, multipliers: deltas + array_bytes, key_bounds: deltas + 2 * array_bytes };
    let args = AttentionBackwardArgs { deltas, fixed_point, ..args };
    let queries = backward_queries(width as u32);
    let maps = [
        ragged_map(launches, &q, queries)?,
        ragged_map(launches, &k, TILE_TOKENS)?,
        ragged_map(launches, &v, TILE_TOKENS)?,
        ragged_map(launches, &args.d_out, queries)?,
    ];
    let (main, [key_bounds, prepare, finish]) = if width == 64 {
        (
            table::attention_backward_64,
            [table::attention_key_bounds_64, table::attention_prepare_64, table::attention_finish_64],
        )
    } else {
        (
            table::attention_backward_128,
            [table::attention_key_bounds_128, table::attention_prepare_128, table::attention_finish_128],
        )
    };
    launches.push(key_bounds, forward.likely_tiles() * forward.kv_heads(), args)?;
    launches.push(prepare, forward.likely_tiles() * forward.heads(), args)?;
    launches.push(main, forward.wgmma_grid(launches, forward.kv_heads()), WithMaps { maps, args })?;
    let finished_heads = forward.heads() + if args.angles.is_present() { forward.kv_heads() } else { 0 };
    launches.push(finish, q.rows.div_ceil(finish_tokens(width as u32).into()) * finished_heads, args)
}
