//! Launches of the memory-bound kernels.

use super::{Launch, Launcher};
use crate::Result;
use crate::error::error;
use crate::program::{Epilogue, Function, Kernel, Mat, Over};
use gpu_kernels::norm::{GainSum, NormInputGradient};
use gpu_kernels::operands::Independent;
use gpu_kernels::pointwise::{Output, Pointwise};
use gpu_kernels::reduce::{AxisSum, RankSum, Total};
use gpu_kernels::rows::{self, ByRow};
use gpu_kernels::scratch::Scratch;
use gpu_kernels::sweep::{Sweep, THREADS};
use gpu_kernels::table::{self, Entry};
use gpu_kernels::{optimizer, permute, pointwise, random, reduce};

/// An epilogue as the kernels take it.
pub(super) fn output(epilogue: &Epilogue<Mat>) -> Output {
    Output {
        function: epilogue.function,
        out: epilogue.out,
        second: epilogue.second.unwrap_or_default(),
        inputs: epilogue.inputs.map(Option::unwrap_or_default),
        bias: epilogue.bias.unwrap_or_default(),
    }
}

/// Elements in a vector: 16 bytes of the widest type if every matrix allows it, else one.
fn lanes(mats: &[Mat]) -> u32 {
    let given = || mats.iter().filter(|mat| **mat != Mat::default());
    let lanes = 16 / given().map(|mat| mat.dtype.bytes()).max().unwrap_or(4);
    if given().all(|mat| mat.splits_into(lanes)) { lanes as u32 } else { 1 }
}

/// A sweep over the first of the matrices.
fn sweep(mats: &[Mat], depth: usize) -> Result<Sweep> {
    let Mat { rows, cols, .. } = mats[0];
    Sweep::new(rows, cols, lanes(mats), depth as u32)
        .ok_or_else(|| error!(Input, "{rows} x {cols} is too large"))
}

/// Matrices of one shape, each as a single row if all are dense. Rows then need not be whole vectors.
fn flat<const N: usize>(mats: [Mat; N]) -> [Mat; N] {
    let flatten = |mat: Mat| if mat == Mat::default() { mat } else { mat.flattened() };
    if mats.iter().all(Mat::is_dense) { mats.map(flatten) } else { mats }
}

pub(super) fn prepare(launcher: &Launcher, kernel: &Kernel<Mat>, op: u32) -> Result<Launch> {
    match *kernel {
        Kernel::Gemm(_) => Err(error!(Failed, "a GEMM is not a memory-bound kernel")),
        Kernel::Pointwise { input, ref epilogue } => map(launcher, input, epilogue),
        Kernel::Sum { input, over: Over::All, out, accumulate } => {
            let (blocks, args) =
                total(launcher, [input, Mat::default(), Mat::default()], out, 1.0, accumulate)?;
            launcher.launch(table::sum, blocks, args)
        }
        Kernel::Sum { input, over, out, accumulate } => {
            let (blocks, args) = axis_sum(launcher, &[input], over, out, accumulate)?;
            launcher.launch(
                if over == Over::EachRow { table::sum_rows } else { table::sum_columns },
                blocks,
                args,
            )
        }
        Kernel::SumRanks { input, out } => {
            let spacing = out.rows * input.stride * input.dtype.bytes();
            let ranks = input.rows / out.rows.max(1);
            let [out, first] =
                if input.is_dense() { flat([out, input.slice_rows(0, out.rows)]) } else { [out, input] };
            let sweep = sweep(&[out, Mat { rows: first.rows.max(ranks), ..first }], reduce::RANK_DEPTH)?;
            launcher.launch(
                table::sum_ranks,
                sweep.patches,
                RankSum { first, spacing, ranks: ranks as u32, out, sweep },
            )
        }
        Kernel::SquaredError { input, target, scale, loss, accumulate, gradient } => {
            let mats = [input, target.unwrap_or_default(), gradient.unwrap_or_default()];
            let (blocks, args) = total(launcher, mats, loss, scale, accumulate)?;
            launcher.launch(table::squared_error, blocks, args)
        }
        Kernel::Pack { input, index, limit, out } => {
            let limit = limit.unwrap_or_default().address;
            let sweep = sweep(&[out, input], permute::DEPTH)?;
            let index = Mat { stride: 1, ..index };
            launcher.launch(
                table::pack,
                sweep.patches,
                permute::Permute {
                    input,
                    index,
                    weights: Mat::default(),
                    addend: Mat::default(),
                    out,
                    limit,
                    sweep,
                },
            )
        }
        Kernel::Unpack { input, index, weights, addend, out } => {
            let [weights, addend] = [weights, addend].map(Option::unwrap_or_default);
            let sweep = sweep(&[out, input, addend], permute::DEPTH)?;
            launcher.launch(
                table::unpack,
                sweep.patches,
                permute::Permute { input, index, weights, addend, out, limit: 0, sweep },
            )
        }
        Kernel::Sgd { master, gradient, rounded, rate, scale } => {
            let mats @ [master, gradient, rounded] = flat([master, gradient, rounded.unwrap_or_default()]);
            let sweep = sweep(&mats, optimizer::DEPTH)?;
            let watch = launcher.watch(op);
            let args = optimizer::Sgd { master, gradient, rounded, rate: rate.address, scale, watch, sweep };
            launcher.launch(table::sgd, sweep.patches, args)
        }
        Kernel::Normal { out, step, draw } => {
            let [out] = flat([out]);
            let sweep = sweep(&[out], 1)?;
            launcher.launch(
                table::normal,
                sweep.patches,
                random::Normal { out, step: step.address, draw, sweep },
            )
        }
        Kernel::Norm(norm) => by_row(launcher, table::rms_norm, norm, &[norm.input, norm.gain, norm.out]),
        Kernel::NormInputGradient(norm @ NormInputGradient { input, gain, gradient, residual, out, .. }) => {
            by_row(launcher, table::rms_norm_dgrad, norm, &[input, gain, gradient, residual, out])
        }
        Kernel::NormWeightGradient(operands) => {
            let inputs = [operands.input, operands.gradient];
            let accumulate = operands.accumulate != 0;
            let (blocks, sum) = axis_sum(launcher, &inputs, Over::EachColumn, operands.out, accumulate)?;
            launcher.launch(table::rms_norm_wgrad, blocks, GainSum { operands, sum })
        }
        Kernel::Route(kernel) => each(launcher, table::route, kernel),
        Kernel::RouteBackward(kernel) => each(launcher, table::route_backward, kernel),
        Kernel::Sort(sort) => launcher.launch(table::sort_choices, sort.counts.cols as u32, sort),
        Kernel::Regroup(kernel) => each(launcher, table::regroup, kernel),
        Kernel::Spread(spread) => {
            by_row(launcher, table::unpack_backward, spread, &[spread.out, spread.rows, spread.gradient])
        }
        Kernel::Decide(kernel) => each(launcher, table::decide, kernel),
        Kernel::Shares(kernel) => each(launcher, table::update_shares, kernel),
        Kernel::AdamW { operands: adamw, rounded, squares } => {
            let mats @ [master, first, second, gradient, rounded] =
                flat([adamw.master, adamw.first, adamw.second, adamw.gradient, rounded.unwrap_or_default()]);
            let operands = optimizer::AdamW { master, first, second, gradient, ..adamw };
            let sweep = sweep(&mats, optimizer::DEPTH)?;
            let watch = launcher.watch(op);
            launcher.launch(
                table::adamw,
                sweep.patches,
                optimizer::AdamWLaunch {
                    operands,
                    rounded,
                    watch,
                    sweep,
                    squares: squares.unwrap_or_default().address,
                },
            )
        }
    }
}

fn grid(blocks: u64) -> Result<u32> {
    i32::try_from(blocks)
        .map(|blocks| blocks as u32)
        .map_err(|_| error!(Input, "{blocks} blocks are too many"))
}

fn each<K: Independent + 'static>(launcher: &Launcher, entry: Entry<K>, kernel: K) -> Result<Launch> {
    launcher.launch(entry, grid(kernel.threads().div_ceil(THREADS.into()))?, kernel)
}

/// A warp for each row of the first of the matrices.
fn by_row<A: 'static>(
    launcher: &Launcher,
    entry: Entry<ByRow<A>>,
    operands: A,
    mats: &[Mat],
) -> Result<Launch> {
    let blocks = grid(mats[0].rows.div_ceil(rows::PER_BLOCK.into()))?;
    launcher.launch(entry, blocks, ByRow { operands, lanes: lanes(mats) })
}

fn map(launcher: &Launcher, input: Mat, epilogue: &Epilogue<Mat>) -> Result<Launch> {
    let Output { function, out, second, inputs: [a, b], bias } = output(epilogue);
    let mats = [input, out, second, a, b, bias];
    let mats @ [input, out, second, a, b, _] = if epilogue.bias.is_none() { flat(mats) } else { mats };
    let sweep = sweep(&mats, pointwise::DEPTH)?;
    let entry = match function {
        _ if epilogue.bias.is_some() || epilogue.second.is_some() => table::pointwise_any,
        Function::Store => table::cast,
        Function::Gelu if input.dtype == out.dtype => table::gelu,
        Function::GeluBackward if input.dtype == out.dtype => table::gelu_backward,
        _ => table::pointwise_any,
    };
    let output = Output { function, out, second, inputs: [a, b], bias };
    launcher.launch(entry, sweep.patches, Pointwise { input, output, sweep })
}

/// The grid and argument for an input, target and gradient. An empty input still has its 0 written.
fn total(
    launcher: &Launcher,
    mats: [Mat; 3],
    out: Mat,
    scale: f32,
    accumulate: bool,
) -> Result<(u32, Total)> {
    let mats @ [input, target, gradient] = flat(mats);
    let sweep = sweep(&mats, reduce::DEPTH)?;
    let scratch = launcher.scratch();
    let args = Total {
        input,
        target,
        gradient,
        out: out.address,
        scale,
        accumulate: accumulate.into(),
        sweep,
        scratch,
    };
    Ok((sweep.patches.clamp(1, reduce::MAX_PARTIALS), args))
}

/// The grid and argument for inputs of one shape.
fn axis_sum(
    launcher: &Launcher,
    inputs: &[Mat],
    over: Over,
    out: Mat,
    accumulate: bool,
) -> Result<(u32, AxisSum)> {
    let input = inputs[0];
    let lanes = lanes(inputs);
    let vectors = input.cols / u64::from(lanes);
    let (sharers, blocks) = if over == Over::EachRow {
        let sharers = if vectors >= u64::from(THREADS) * reduce::DEPTH as u64 { THREADS } else { 32 };
        (sharers, input.rows.div_ceil((THREADS / sharers).into()))
    } else {
        // Enough blocks to fill a GPU several times, each with enough rows to be worth its partial sums.
        const BLOCKS: u64 = 2048;
        const _: () =
            assert!(BLOCKS * 256 * 4 <= Scratch::partial_bytes(0) && BLOCKS <= Scratch::COUNTERS as u64);
        let strips = vectors.div_ceil(reduce::STRIP_VECTORS.into());
        let sharers = (BLOCKS / strips.max(1)).min(input.rows / 128).clamp(1, 256);
        (sharers as u32, strips * sharers)
    };
    let accumulate = accumulate.into();
    let scratch = launcher.scratch();
    Ok((grid(blocks)?, AxisSum { input, out: out.address, accumulate, lanes, sharers, scratch }))
}
