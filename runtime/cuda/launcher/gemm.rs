//! Launches of GEMMs.

use super::choice::{Problem, TilePlan, Tuning};
use super::{Launch, Launcher};
use crate::Result;
use crate::cuda::driver::cu_get;
use crate::program::kernels::{Quantized, require_fp8_kernels};
use crate::program::{DType, Epilogue, Function, Gemm, Layout, Mat};
use cudarc::driver::sys;
use gpu_kernels::fp8::Fp8Copies;
use gpu_kernels::gemm::schedule::{Grouping, TileSchedule};
use gpu_kernels::gemm::wgmma::{
    BOX, EpilogueInputs, EpilogueWork, GemmScales, K_SPLITS_IN_KERNEL, Multicast, QuantizingArgs,
    SUM_COLUMNS, Slabs, TILE_ROWS, TensorMap, WgmmaArgs, WithScales, fp8_stages, stages,
};
use gpu_kernels::gemm::{GemmArgs, GemmPart, MAX_PARTS};
use gpu_kernels::table::{self, Entry};

type Parts<'a> = [&'a (Mat, Epilogue<Mat>)];

pub(super) fn prepare(
    launcher: &Launcher,
    gemm: &Gemm<Mat>,
    op: u32,
    budget: u32,
    tuning: Tuning,
) -> Result<Vec<Launch>> {
    if gemm.is_fp8() {
        require_fp8_kernels(launcher.runs_wgmma())?;
    }
    if let Some(launch) = super::thin::prepare(launcher, gemm, tuning) {
        return Ok(vec![launch?]);
    }
    // The epilogue that rounds to FP8 has no split-K. To give the same bits, a GEMM that could have had it has none either.
    let tuning = Tuning { k_splits: tuning.k_splits.or(gemm.roundable_result().map(|_| 1)), ..tuning };
    let wanted: Vec<_> = gemm.parts.iter().filter(|(_, epilogue)| !epilogue.out.is_empty()).collect();
    // Only a launch of its own puts a gate and the part that reads it in the same threads.
    let swiglu_pair = wanted.iter().any(|(_, epilogue)| epilogue.function == Function::SwiGlu);
    let each = if swiglu_pair && wanted.len() > 2 { 1 } else { MAX_PARTS };
    let runs = wanted.chunk_by(|(_, a), (_, b)| a.out.dtype == b.out.dtype).flat_map(|run| run.chunks(each));
    let mut launches = Vec::new();
    for parts in runs {
        launches.extend(GemmLaunch::new(launcher, gemm, parts, op, budget, tuning).launches()?);
    }
    Ok(launches)
}

pub(super) fn prepare_quantizing(
    launcher: &Launcher,
    gemm: &Gemm<Mat>,
    copies: Fp8Copies,
    op: u32,
    budget: u32,
    tuning: Tuning,
) -> Result<Launch> {
    require_fp8_kernels(launcher.runs_wgmma())?;
    let parts = Vec::from_iter(&gemm.parts);
    let tuning = Tuning { width: Some(256), height: Some(TILE_ROWS), k_splits: Some(1), ..tuning };
    let launch = GemmLaunch::new(launcher, gemm, &parts, op, budget, tuning);
    let ((_, multicast), plan) = launch.problem.for_hopper()?;
    let gemm = WithScales {
        args: launch.for_hopper(&plan, multicast)?,
        scales: launch.scales().unwrap_or_default(),
    };
    let entry =
        if launch.problem.swiglu_pair { table::wgmma_fp8_swiglu } else { table::wgmma_fp8_swiglu_backward };
    launch.on_clusters(entry, &plan, multicast, QuantizingArgs { gemm, copies })
}

/// What one launch multiplies.
pub(super) struct GemmLaunch<'a> {
    launcher: &'a Launcher,
    gemm: &'a Gemm<Mat>,
    parts: &'a Parts<'a>,
    op: u32,
    pub(super) problem: Problem,
}

impl<'a> GemmLaunch<'a> {
    pub(super) fn new(
        launcher: &'a Launcher,
        gemm: &'a Gemm<Mat>,
        parts: &'a Parts<'a>,
        op: u32,
        budget: u32,
        tuning: Tuning,
    ) -> Self {
        let (m, k) = gemm.m_k();
        let k = if gemm.is_fp8() { k / 2 } else { k };
        let counts = gemm.counts.unwrap_or_default().address;
        let grouping = match (gemm.counts, gemm.layout) {
            (None, _) => Grouping::None,
            (_, Layout::WeightGradient) => Grouping::Depth,
            _ => Grouping::Rows,
        };
        let problem = Problem {
            layout: gemm.layout,
            dtype: gemm.a.dtype,
            base: TileSchedule {
                counts,
                grouping,
                groups: gemm.groups() as u32,
                m: m as u32,
                k: k as u32,
                ..TileSchedule::default()
            },
            widths: parts.iter().map(|(_, epilogue)| epilogue.out.cols as u32).collect(),
            swiglu_pair: matches!(parts, [(_, gate), (_, up)] if up.function == Function::SwiGlu && gate.out.cols == up.out.cols),
            budget: budget.clamp(1, launcher.multiprocessors),
            tuning,
        };
        Self { launcher, gemm, parts, op, problem }
    }

    fn launches(&self) -> Result<Vec<Launch>> {
        let aligned = suits_tma(&self.gemm.a)
            && self.parts.iter().all(|(b, epilogue)| suits_tma(b) && epilogue.suits_wgmma());
        if (aligned || self.gemm.is_fp8()) && self.launcher.runs_wgmma() {
            let ((entry, multicast), plan) = self.problem.for_hopper()?;
            let args = self.for_hopper(&plan, multicast)?;
            let mut launches = vec![match self.scales() {
                Some(scales) => {
                    let is_wide = args.tile_columns == 256;
                    let entry = if is_wide { table::wgmma_fp8_128x256 } else { table::wgmma_fp8_128x128 };
                    self.on_clusters(entry, &plan, multicast, WithScales { args, scales })?
                }
                None => self.on_clusters(entry, &plan, multicast, args)?,
            }];
            if plan.schedule.k_splits > K_SPLITS_IN_KERNEL {
                let patches =
                    plan.schedule.split_tiles * multicast.blocks() * args.tile_columns / SUM_COLUMNS;
                launches.push(self.launcher.launch(table::wgmma_sum_k_splits, patches, args)?);
            }
            return Ok(launches);
        }
        let (entry, plan) = self.problem.for_mma()?;
        let resident = self.launcher.resident_blocks(&entry.0)?;
        let blocks = plan.units.min((self.problem.budget * resident).into()) as u32;
        let launch = self.launcher.launch(entry, blocks, self.core(&plan))?;
        Ok(vec![Launch { tiling: Some((None, plan.schedule)), ..launch }])
    }

    /// The scales of an FP8 GEMM.
    pub(super) fn scales(&self) -> Option<GemmScales> {
        let Gemm { a, parts: all_parts, scales, .. } = self.gemm;
        let (&of_a, of_parts) = scales.split_first()?;
        let part = |index: usize| {
            let wanted = *self.parts.get(index)?;
            let ((values, _), &scales) = all_parts.iter().zip(of_parts).find(|(part, _)| *part == wanted)?;
            Some(Quantized { values: *values, scales })
        };
        let parts = std::array::from_fn(|index| part(index).unwrap_or_default());
        Some(GemmScales { a: Quantized { values: *a, scales: of_a }, parts, ..GemmScales::default() })
    }

    fn core(&self, plan: &TilePlan) -> GemmArgs {
        let part = |index: usize| {
            self.parts.get(index).map(|(b, epilogue)| GemmPart {
                b: self.gemm.first_b(b),
                spacing: self.gemm.spacing(b),
                output: epilogue.args(),
            })
        };
        GemmArgs {
            a: self.gemm.a,
            parts: std::array::from_fn(|index| part(index).unwrap_or_default()),
            part_count: self.parts.len() as u32,
            schedule: plan.schedule,
            scratch: self.launcher.scratch(),
            deadline: self.launcher.deadline(self.op),
        }
    }

    pub(super) fn for_hopper(&self, plan: &TilePlan, multicast: Multicast) -> Result<WgmmaArgs> {
        let gemm = self.core(plan);
        let TileSchedule { m, grouping, groups, .. } = plan.schedule;
        let mut b_maps = [TensorMap::default(); MAX_PARTS];
        for (map, part) in b_maps.iter_mut().zip(&gemm.parts[..self.parts.len()]) {
            let stack =
                if grouping == Grouping::Rows { [groups.into(), part.spacing] } else { [1, part.b.rows] };
            *map = tensor_map(&as_bf16(part.b), stack, BOX)?;
        }
        // Rows of a stage that are never loaded only feed rows of the result that are never stored.
        let a_rows = if self.gemm.layout.a_transposed() || m > BOX { BOX } else { m.next_multiple_of(8) };
        let a_map = tensor_map(&as_bf16(gemm.a), [1, gemm.a.rows], a_rows)?;
        let [tile_rows, tile_columns] = plan.block_tile;
        let inputs = self.epilogue_inputs();
        let slabs = if self.problem.swiglu_pair {
            Slabs::interleaved(self.problem.widths[0])
        } else {
            Slabs::in_order(&self.problem.widths)
        };
        let is_one_wave = plan.units <= (self.problem.budget / multicast.blocks()).into();
        Ok(WgmmaArgs {
            a_map,
            b_maps,
            gemm,
            claims: if is_one_wave { 0 } else { self.launcher.claims() },
            slabs,
            multicast,
            a_box_bytes: a_rows * BOX * 2,
            stages: if self.gemm.is_fp8() { fp8_stages(tile_columns) } else { stages(tile_columns, inputs) },
            piece_interval_mask: self.piece_interval_mask(),
            tile_rows,
            tile_columns,
            inputs,
            work: self.epilogue_work(),
        })
    }

    fn epilogue_work(&self) -> EpilogueWork {
        let work = |epilogue: &Epilogue<Mat>| match (epilogue.function, epilogue.bias, epilogue.second) {
            (Function::Store, None, None) => EpilogueWork::Stores,
            (Function::Store | Function::Add, _, None) => EpilogueWork::Adds,
            _ => EpilogueWork::Other,
        };
        self.parts.iter().map(|(_, epilogue)| work(epilogue)).max().unwrap_or(EpilogueWork::Stores)
    }

    fn epilogue_inputs(&self) -> EpilogueInputs {
        let loads =
            |epilogue: &Epilogue<Mat>| epilogue.function.inputs() > 0 && epilogue.out.dtype == DType::Bf16;
        match self.parts {
            [(_, gate), (_, up)]
                if self.problem.swiglu_pair
                    && *gate == (Epilogue { bias: gate.bias, ..Epilogue::store(gate.out) })
                    && up.inputs[0] == Some(gate.out) =>
            {
                EpilogueInputs::Gate
            }
            parts if parts.iter().any(|(_, epilogue)| loads(epilogue)) => EpilogueInputs::Loaded,
            _ => EpilogueInputs::None,
        }
    }

    /// An epilogue that does more than store bf16 spreads its 8 pieces over the next tile's steps.
    fn piece_interval_mask(&self) -> u32 {
        let is_f32 = self.parts.iter().any(|(_, epilogue)| epilogue.out.dtype == DType::F32);
        let works = is_f32 || self.epilogue_work() != EpilogueWork::Stores;
        self.problem.tuning.piece_interval_mask.unwrap_or(match self.problem.base.k / BOX {
            32.. if works => 3,
            16.. if works => 1,
            _ => 0,
        })
    }

    pub(super) fn on_clusters<A: 'static>(
        &self,
        entry: Entry<A>,
        plan: &TilePlan,
        multicast: Multicast,
        argument: A,
    ) -> Result<Launch> {
        let budget = self.problem.budget;
        let cluster = multicast.blocks();
        let launch = self.launcher.launch(
            entry,
            plan.units.min((budget / cluster).into()) as u32 * cluster,
            argument,
        )?;
        Ok(Launch { tiling: Some((Some(multicast), plan.schedule)), cluster, ..launch })
    }
}

/// The same bytes as bf16, which is how TMA and the schedule see every operand of the Hopper loop.
pub(super) fn as_bf16(mat: Mat) -> Mat {
    let [cols, stride] = [mat.cols, mat.stride].map(|elements| elements * mat.dtype.bytes() / 2);
    Mat { cols, stride, dtype: DType::Bf16, ..mat }
}

fn suits_tma(mat: &Mat) -> bool {
    mat.dtype == DType::Bf16
        && !mat.is_empty()
        && mat.address.is_multiple_of(16)
        && mat.stride.is_multiple_of(8)
}

/// A map of `groups` such matrices, each `spacing` rows below the last, in swizzled boxes of `rows` x 64.
pub(super) fn tensor_map(mat: &Mat, [groups, spacing]: [u64; 2], rows: u32) -> Result<TensorMap> {
    if mat.is_empty() {
        return Ok(TensorMap::default());
    }
    let sizes = [mat.cols, mat.rows, groups];
    let strides = [2 * mat.stride, 2 * mat.stride * spacing];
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
