//! Launches of the matrix products.

use super::choice::{Plan, Problem};
use super::streaming::output;
use super::{Launch, Launcher};
use crate::Result;
use crate::cuda::driver::cu_get;
use crate::plan::{DType, Function, Gemm, Layout, Mat, Sink};
use cudarc::driver::sys;
use gpu_kernels::gemm::schedule::{Grouping, Schedule};
use gpu_kernels::gemm::wgmma::{BOX, HopperGemm, Slabs, TILE_ROWS, TensorMap};
use gpu_kernels::gemm::{self as device, MAX_PARTS, Part};
use gpu_kernels::table::Target;

pub(super) fn prepare(launcher: &Launcher, gemm: &Gemm<Mat>, op: u32, budget: u32) -> Result<Vec<Launch>> {
    let wanted: Vec<_> = gemm.parts.iter().filter(|(_, sink)| !sink.out.is_empty()).collect();
    // Only a launch of its own puts a gate and the part that reads it in the same threads.
    let gated = wanted.iter().any(|(_, sink)| sink.function == Function::SwiGlu);
    let each = if gated && wanted.len() > 2 { 1 } else { MAX_PARTS };
    let runs = wanted.chunk_by(|(_, a), (_, b)| a.out.dtype == b.out.dtype).flat_map(|run| run.chunks(each));
    runs.map(|parts| one_launch(launcher, gemm, parts, op, budget)).collect()
}

fn one_launch(
    launcher: &Launcher,
    gemm: &Gemm<Mat>,
    parts: &[&(Mat, Sink<Mat>)],
    op: u32,
    budget: u32,
) -> Result<Launch> {
    let (m, k) = gemm.m_k();
    let grouping = match (gemm.counts, gemm.layout) {
        (None, _) => Grouping::None,
        (_, Layout::WeightGradient) => Grouping::Depth,
        _ => Grouping::Rows,
    };
    let counts = gemm.counts.unwrap_or_default().address;
    let problem = Problem {
        layout: gemm.layout,
        dtype: gemm.a.dtype,
        base: Schedule {
            counts,
            grouping,
            groups: gemm.groups() as u32,
            m: m as u32,
            k: k as u32,
            ..Schedule::default()
        },
        widths: parts.iter().map(|(_, sink)| sink.out.cols as u32).collect(),
        gated: matches!(parts, [(_, gate), (_, up)] if up.function == Function::SwiGlu && gate.out.cols == up.out.cols),
        budget,
        tuning: launcher.tuning,
    };
    let part =
        |index: usize| parts.get(index).map(|(b, sink)| Part { b: gemm.first_b(b), output: output(sink) });
    let args = |plan: &Plan| device::Gemm {
        a: gemm.a,
        parts: std::array::from_fn(|index| part(index).unwrap_or_default()),
        part_count: parts.len() as u32,
        schedule: plan.schedule,
        scratch: launcher.scratch(),
        watch: launcher.watch(op),
    };

    let on_hopper = launcher.target() == Target::Sm90a;
    if !(on_hopper && suits_tma(&gemm.a) && parts.iter().all(|(b, sink)| suits_tma(b) && suits_outbox(sink)))
    {
        let (entry, plan) = problem.for_mma()?;
        let blocks = plan.units.min((budget * entry.0.block.resident).into()) as u32;
        return Ok(Launch {
            tiling: Some((None, plan.schedule)),
            ..launcher.launch(entry, blocks, args(&plan))?
        });
    }

    let ((entry, pairing), plan) = problem.for_hopper()?;
    let core = args(&plan);
    let weights = if grouping == Grouping::Rows { gemm.groups() } else { 1 };
    let mut b_maps = [TensorMap::default(); MAX_PARTS];
    for (map, part) in b_maps.iter_mut().zip(&core.parts[..parts.len()]) {
        *map = tensor_map(&part.b, weights, BOX)?;
    }
    // Rows of a stage that are never loaded only feed rows of the product that are never stored.
    let a_rows =
        if gemm.layout.a_transposed() || m > BOX.into() { TILE_ROWS } else { (m as u32).next_multiple_of(8) };
    let args = HopperGemm {
        a_map: tensor_map(&gemm.a, 1, a_rows.min(BOX))?,
        b_maps,
        gemm: core,
        slabs: Slabs::new(&problem.widths, problem.gated),
        pairing,
        a_bytes: a_rows * BOX * 2,
    };
    let workers = plan.units.min((budget / pairing.blocks()).into()) as u32;
    let launch = launcher.launch(entry, workers * pairing.blocks(), args)?;
    // An early start would take the multiprocessors that a budget keeps free.
    let starts_early = budget == launcher.multiprocessors;
    Ok(Launch {
        tiling: Some((Some(pairing), plan.schedule)),
        cluster: pairing.blocks(),
        starts_early,
        ..launch
    })
}

fn suits_tma(mat: &Mat) -> bool {
    mat.dtype == DType::Bf16
        && !mat.is_empty()
        && mat.address.is_multiple_of(16)
        && mat.stride.is_multiple_of(8)
}

/// The Hopper epilogue moves eight columns at a time, and into f32 it only stores or accumulates.
fn suits_outbox(sink: &Sink<Mat>) -> bool {
    let plain = *sink == Sink::store(sink.out) || *sink == Sink::accumulate(sink.out);
    let lanes = 16 / sink.out.dtype.bytes();
    output(sink).splits_into(lanes)
        && sink.out.cols.is_multiple_of(8)
        && (sink.out.dtype == DType::Bf16 || plain)
}

/// A map of `groups` such matrices, one below the other, in swizzled boxes of `rows` x 64.
pub(super) fn tensor_map(mat: &Mat, groups: u64, rows: u32) -> Result<TensorMap> {
    let sizes = [mat.cols, mat.rows, groups];
    let strides = [2 * mat.stride, 2 * mat.stride * mat.rows];
    // SAFETY: each array is as long as a map of three dimensions needs. No memory is touched.
    let map: sys::CUtensorMap = unsafe {
        cu_get!(cuTensorMapEncodeTiled(
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            3,
            mat.address as *mut _,
            sizes.as_ptr(),
            strides.as_ptr(),
            [BOX, rows, 1].as_ptr(),
            [1; 3].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))
    }?;
    Ok(TensorMap(map.opaque))
}
