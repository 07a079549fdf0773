//! Sums of a matrix, sums over ranks, and the squared error.

use super::checks::{expect, expect_float, expect_like, expect_list};
use super::host_math::sum_of;
use super::host_rows::PIECE_ELEMENTS;
use super::launch::{flat, sweep, vector_width};
use super::{HostMemory, KernelOp, LaunchList};
use crate::Result;
use crate::program::{DType, Mat};
use gpu_kernels::reduce::{self, AxisSumArgs, RankSumArgs, TotalSumArgs};
use gpu_kernels::scratch::Scratch;
use gpu_kernels::sweep::THREADS;
use gpu_kernels::{operands, table};

/// Stands in for a piece of the target where there is no target.
static ZEROS: [f32; PIECE_ELEMENTS as usize] = [0.0; _];

/// Adds up partial sums. It starts from +0, whereas `Iterator::sum` starts from -0.
fn sum_of_pieces(sums: Vec<f64>) -> f64 {
    sums.iter().fold(0.0, |total, sum| total + sum)
}

/// What a sum reduces a matrix to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Over {
    /// One number.
    All,
    /// A number for each row.
    EachRow,
    /// A number for each column.
    EachColumn,
}

operands! {
    /// Sums `input` into `out`, which is dense f32.
    Sum
    reads { input, }
    writes { out, }
    with { over: Over, accumulate: bool, }
}

impl KernelOp for Sum {
    fn name(&self) -> &'static str {
        "sum"
    }

    fn validate(&self) -> Result<()> {
        expect_float("input", &self.input)?;
        let count = match self.over {
            Over::All => 1,
            Over::EachRow => self.input.rows,
            Over::EachColumn => self.input.cols,
        };
        expect_list("output", &self.out, DType::F32, count)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let Self { input, out, over, accumulate } = *self;
        let add_up = |_, [values]: [&[f32]; 1], []: [&mut [f32]; 0]| sum_of([values], |[value]| value.into());
        let sums = match over {
            Over::All => vec![sum_of_pieces(memory.map_elements([input], [], add_up))],
            Over::EachRow => memory.map_rows([input], [], add_up),
            Over::EachColumn => memory.column_sums([input], |_, [value]| value.into()),
        };
        memory.store_or_add(&out, accumulate, &sums);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let Self { input, out, over, accumulate } = *self;
        let entry = match over {
            Over::All => {
                let (blocks, args) =
                    total_sum(launches, [input, Mat::default(), Mat::default()], out, 1.0, accumulate)?;
                return launches.push(table::sum, blocks, args);
            }
            Over::EachRow => table::sum_rows,
            Over::EachColumn => table::sum_columns,
        };
        let (blocks, args) = axis_sum(launches, &[input], over, out, accumulate);
        launches.push(entry, blocks, args)
    }
}

operands! {
    /// The sum of the matrices of `out`'s shape that are stacked in `input`, in order, rounded once.
    SumRanks
    reads { input, }
    writes { out, }
}

impl KernelOp for SumRanks {
    fn name(&self) -> &'static str {
        "sum over ranks"
    }

    fn validate(&self) -> Result<()> {
        let Self { input, out } = self;
        expect_float("output", out)?;
        let ranks = input.rows.checked_div(out.rows).unwrap_or(1).clamp(1, u32::MAX.into());
        expect("stack of inputs", input, out.dtype, ranks * out.rows, out.cols)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let values = memory.read(&self.input);
        let length = (self.out.rows * self.out.cols).max(1) as usize;
        memory.write(&self.out, &sum_in_order(values.chunks(length)));
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let Self { input, out } = *self;
        let spacing = out.rows * input.stride * input.dtype.bytes();
        let ranks = input.rows / out.rows.max(1);
        let [out, first] =
            if input.is_dense() { flat([out, input.slice_rows(0, out.rows)]) } else { [out, input] };
        let sweep = sweep(&[out, Mat { rows: first.rows.max(ranks), ..first }], reduce::RANK_DEPTH)?;
        let args = RankSumArgs { first, spacing, ranks: ranks as u32, out, sweep };
        launches.push(table::sum_ranks, sweep.patches.into(), args)
    }
}

/// The sum of equal lists in f32, first to last, as the GPU takes it.
pub fn sum_in_order(lists: impl Iterator<Item = impl AsRef<[f32]>>) -> Vec<f32> {
    lists.fold(Vec::new(), |mut sums, list| {
        sums.resize(list.as_ref().len(), 0.0);
        sums.iter_mut().zip(list.as_ref()).for_each(|(sum, value)| *sum += value);
        sums
    })
}

operands! {
    /// `loss = scale * sum((input - target)^2)`, and its gradient. An absent target is zeros.
    SquaredError
    reads { input, }
    may_read { target, }
    writes { loss, }
    may_write { gradient, }
    with { scale: f32, accumulate: bool, }
}

impl KernelOp for SquaredError {
    fn name(&self) -> &'static str {
        "squared error"
    }

    fn validate(&self) -> Result<()> {
        expect_float("input", &self.input)?;
        expect_like("target", &self.target, &self.input)?;
        expect_like("gradient", &self.gradient, &self.input)?;
        expect("loss", &self.loss, DType::F32, 1, 1)
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let sums = memory.map_elements(
            [self.input, self.target.unwrap_or_default()],
            [self.gradient.unwrap_or_default()],
            #[inline(always)]
            |_, [values, targets], [gradient]| {
                let targets = if targets.is_empty() { &ZEROS[..values.len()] } else { targets };
                for ((gradient, value), target) in gradient.iter_mut().zip(values).zip(targets) {
                    *gradient = (value - target) * (2.0 * self.scale);
                }
                sum_of([values, targets], |[value, target]| {
                    f64::from(value - target) * f64::from(value - target)
                })
            },
        );
        memory.store_or_add(&self.loss, self.accumulate, &[sum_of_pieces(sums) * f64::from(self.scale)]);
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        let mats = [self.input, self.target.unwrap_or_default(), self.gradient.unwrap_or_default()];
        let (blocks, args) = total_sum(launches, mats, self.loss, self.scale, self.accumulate)?;
        launches.push(table::squared_error, blocks, args)
    }
}

/// The grid and argument of a sum to one number, for `[input, target, gradient]`. An empty input still has its 0
/// written.
fn total_sum(
    launches: &impl LaunchList,
    mats: [Mat; 3],
    out: Mat,
    scale: f32,
    accumulate: bool,
) -> Result<(u64, TotalSumArgs)> {
    let mats @ [input, target, gradient] = flat(mats);
    let sweep = sweep(&mats, reduce::DEPTH)?;
    let scratch = launches.scratch();
    let args = TotalSumArgs {
        input,
        target,
        gradient,
        out: out.address,
        scale,
        accumulate: accumulate.into(),
        sweep,
        scratch,
    };
    Ok((sweep.patches.clamp(1, reduce::MAX_PARTIALS).into(), args))
}

/// The grid and argument of a sum along rows or columns, for inputs of one shape.
pub(super) fn axis_sum(
    launches: &impl LaunchList,
    inputs: &[Mat],
    over: Over,
    out: Mat,
    accumulate: bool,
) -> (u64, AxisSumArgs) {
    let input = inputs[0];
    let vector_width = vector_width(inputs);
    let vectors = input.cols / u64::from(vector_width);
    let (splits, blocks) = if over == Over::EachRow {
        let splits = if vectors >= u64::from(THREADS) * reduce::DEPTH as u64 { THREADS } else { 32 };
        (splits, input.rows.div_ceil((THREADS / splits).into()))
    } else {
        // Enough blocks to fill a GPU several times, each with enough rows to be worth its partial sums.
        const BLOCKS: u64 = 2048;
        const _: () =
            assert!(BLOCKS * 256 * 4 <= Scratch::partial_bytes(0) && BLOCKS <= Scratch::COUNTERS as u64);
        let strips = vectors.div_ceil(reduce::STRIP_VECTORS.into());
        let splits = (BLOCKS / strips.max(1)).min(input.rows / 128).clamp(1, 256);
        (splits as u32, strips * splits)
    };
    let accumulate = accumulate.into();
    let scratch = launches.scratch();
    (blocks, AxisSumArgs { input, out: out.address, accumulate, vector_width, splits, scratch })
}
