//! Launches of the f32 GEMMs that are too thin for tiles.

use super::{Launch, Launcher, Tuning};
use crate::Result;
use crate::program::{DType, Gemm, Layout, Mat};
use gpu_kernels::gemm::thin::{FEW_ROWS_COLS, MAX_ROWS, SHORT_SUMS_TILE, ThinArgs};
use gpu_kernels::table;

/// The longest sums of `few_rows`, which cannot split one among warps.
const FEW_ROWS_DEPTH: u64 = 2048;
/// The longest sums of `short_sums`. Beyond it the tensor cores win.
const SHORT_SUMS_DEPTH: u64 = 16;

/// The launch, if the GEMM is thin and the tuning asks for no tiles.
pub(super) fn prepare(launcher: &Launcher, gemm: &Gemm<Mat>, tuning: Tuning) -> Option<Result<Launch>> {
    let [(b, epilogue)] = &gemm.parts[..] else { return None };
    let (m, k) = gemm.m_k();
    let args = ThinArgs { a: gemm.a, b: *b, output: epilogue.args() };
    let n = epilogue.out.cols;
    let suits = |mat: &Mat| mat.dtype == DType::F32 && !mat.is_empty() && mat.splits_into(4);
    let tiled = tuning.force_mma || tuning.width.is_some() || tuning.k_splits.is_some();
    if tiled
        || gemm.counts.is_some()
        || ![args.a, args.b, epilogue.out].iter().all(suits)
        || !args.output.splits_into(4)
    {
        return None;
    }
    let [rows, cols] = SHORT_SUMS_TILE.map(u64::from);
    let (entry, blocks) = match gemm.layout {
        Layout::Forward if m <= MAX_ROWS.into() && k <= FEW_ROWS_DEPTH => {
            (table::f32_forward_few_rows, n.div_ceil(FEW_ROWS_COLS.into()))
        }
        Layout::WeightGradient if k <= SHORT_SUMS_DEPTH => {
            (table::f32_wgrad_short_sums, m.div_ceil(rows) * n.div_ceil(cols))
        }
        _ => return None,
    };
    Some(launcher.launch(entry, i32::try_from(blocks).ok()? as u32, args))
}
