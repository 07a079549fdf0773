//! Whether the operands of the norm's, the router's and the optimiser's kernels fit each other.

use super::shapes::{expect, expect_float, expect_list};
use super::{DType, Mat};
use crate::Result;
use crate::error::require;
use gpu_kernels::control::{Decide, Shares, metric, order, total};
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;
use gpu_kernels::norm::{Norm, NormInputGradient, NormWeightGradient};
use gpu_kernels::optimizer::AdamW;
use gpu_kernels::routing::choose::{Route, RouteBackward};
use gpu_kernels::routing::{MAX_EXPERTS, regroup::Regroup, sort::Sort, spread::Spread};

/// Rows and choices are numbered in 32 bits, with room to spare for padding.
const MAX_CHOICES: u64 = 1 << 31;

fn like(like: &Mat, mats: &[(&str, &Mat)]) -> Result<()> {
    mats.iter().try_for_each(|(name, mat)| expect(name, mat, like.dtype, like.rows, like.cols))
}

fn column(name: &str, mat: &Mat, dtype: DType, rows: u64) -> Result<()> {
    expect(name, mat, dtype, rows, 1).and(expect_list(name, mat, dtype, rows))
}

fn norm_input(input: &Mat, scales: &Mat) -> Result<()> {
    expect_float("input", input)?;
    column("list of scales", scales, DType::F32, input.rows)
}

pub fn norm(Norm { input, gain, out, scales, .. }: &Norm) -> Result<()> {
    norm_input(input, scales)?;
    expect("gain", gain, input.dtype, 1, input.cols)?;
    like(input, &[("output", out)])
}

pub fn norm_input_gradient(kernel: &NormInputGradient) -> Result<()> {
    let NormInputGradient { input, gain, scales, gradient, residual, out } = *kernel;
    norm(&Norm { input, gain, out, scales, epsilon: 0.0 })?;
    like(&input, &[("gradient", &gradient), ("residual", &residual)])
}

pub fn norm_weight_gradient(kernel: &NormWeightGradient) -> Result<()> {
    let NormWeightGradient { input, scales, gradient, out, .. } = kernel;
    norm_input(input, scales)?;
    like(input, &[("gradient", gradient)])?;
    expect("output", out, DType::F32, 1, input.cols)
}

fn routed(scores: &Mat, shares: &Mat, choices: &Mat, weights: &Mat) -> Result<()> {
    let tokens = scores.rows;
    let experts = scores.cols;
    let k = choices.cols;
    require!((1..=experts).contains(&k), "{k} of {experts} experts cannot be chosen");
    expect("matrix of scores", scores, DType::F32, tokens, experts)?;
    expect("row of shares", shares, DType::F32, 1, experts)?;
    expect("matrix of choices", choices, DType::U32, tokens, k)?;
    expect("matrix of weights", weights, DType::F32, tokens, k)
}

pub fn route(Route { scores, shares, choices, weights, balance, .. }: &Route) -> Result<()> {
    routed(scores, shares, choices, weights)?;
    column("list of losses", balance, DType::F32, scores.rows)
}

pub fn route_backward(kernel: &RouteBackward) -> Result<()> {
    let RouteBackward { scores, shares, choices, weights, gradient, out, .. } = kernel;
    routed(scores, shares, choices, weights)?;
    like(weights, &[("gradient", gradient)])?;
    expect_float("output", out)?;
    expect("output", out, out.dtype, scores.rows, scores.cols)
}

/// The most rows that this many choices take, if each expert's start at a multiple of `alignment`.
pub fn padded_rows(choices: u64, experts: u64, alignment: u32) -> u64 {
    let alignment = u64::from(alignment);
    (choices + experts.min(choices) * (alignment - 1)) / alignment * alignment
}

pub fn sort(kernel: &Sort) -> Result<()> {
    let Sort { choices, counts, totals, row_of_choice, choice_of_row, token_of_row, alignment, .. } = kernel;
    let count = choices.rows * choices.cols;
    let experts = counts.cols;
    require!(
        (1..=MAX_EXPERTS.into()).contains(&experts),
        "there are {experts} experts, not 1 to {MAX_EXPERTS}"
    );
    require!(count <= MAX_CHOICES, "{count} choices are more than {MAX_CHOICES}");
    require!(GROUP_ALIGNMENT.is_multiple_of(*alignment), "rows cannot be aligned to {alignment}");
    expect_list("matrix of choices", choices, DType::U32, count)?;
    expect_list("matrix of rows", row_of_choice, DType::U32, count)?;
    expect("row of counts", counts, DType::U32, 1, experts)?;
    expect("row of totals", totals, DType::F32, 1, experts)?;
    let rows = padded_rows(count, experts, *alignment);
    column("list of choices", choice_of_row, DType::U32, rows)?;
    column("list of tokens", token_of_row, DType::U32, rows)
}

/// The counts are on the device, so the caller must see to it that no more rows arrive than there is room for.
pub fn regroup(kernel: &Regroup) -> Result<()> {
    let Regroup { all_counts, extents, counts, lengths, row_of_arrival, arrival_of_row, me } = kernel;
    let members = all_counts.rows;
    let held = counts.cols;
    let arrivals = row_of_arrival.rows;
    require!(u64::from(*me) < members, "there is no member {me}");
    require!(arrivals <= MAX_CHOICES, "{arrivals} rows are more than {MAX_CHOICES}");
    expect("matrix of counts", all_counts, DType::U32, members, members * held)?;
    expect("matrix of extents", extents, DType::U32, 2 * members, 2)?;
    expect("row of counts", counts, DType::U32, 1, held)?;
    expect("row of lengths", lengths, DType::U32, 1, 2)?;
    column("list of rows", row_of_arrival, DType::U32, arrivals)?;
    column("list of arrivals", arrival_of_row, DType::U32, padded_rows(arrivals, held, GROUP_ALIGNMENT))
}

pub fn spread(kernel: &Spread) -> Result<()> {
    let Spread { rows, choice_of_row, weights, gradient, out, weight_gradient } = kernel;
    expect_float("matrix of rows", rows)?;
    like(rows, &[("output", out)])?;
    column("list of choices", choice_of_row, DType::U32, rows.rows)?;
    expect("gradient", gradient, rows.dtype, weights.rows, rows.cols)?;
    require!(weights.cols > 0, "a token has no choices");
    expect_list("matrix of weights", weights, DType::F32, weights.rows * weights.cols)?;
    expect_list("weights' gradient", weight_gradient, DType::F32, weights.rows * weights.cols)
}

fn orders(orders: &Mat) -> Result<()> {
    expect("row of orders", orders, DType::F32, 1, order::COUNT)
}

pub fn decide(kernel: &Decide) -> Result<()> {
    expect("row of totals", &kernel.totals, DType::F32, 1, total::COUNT)?;
    expect("step number", &kernel.step, DType::U32, 1, 2)?;
    expect("row of metrics", &kernel.metrics, DType::F32, 1, metric::COUNT as u64)?;
    orders(&kernel.orders)
}

pub fn shares(kernel: &Shares) -> Result<()> {
    let like_shares = Mat { dtype: DType::F32, ..kernel.shares };
    like(&like_shares, &[("matrix of shares", &kernel.shares), ("matrix of counts", &kernel.counts)])?;
    orders(&kernel.orders)
}

pub fn adamw(kernel: &AdamW, rounded: Option<&Mat>, squares: Option<&Mat>) -> Result<()> {
    let AdamW { gradient, master, first, second, .. } = kernel;
    let mats =
        [("weight", master), ("gradient", gradient), ("first moment", first), ("second moment", second)];
    like(&Mat { dtype: DType::F32, ..*master }, &mats)?;
    rounded
        .map_or(Ok(()), |rounded| expect("rounded copy", rounded, DType::Bf16, master.rows, master.cols))?;
    if let Some(squares) = squares {
        let whole =
            [master, gradient, first, second].into_iter().chain(rounded).all(|mat| mat.splits_into(4));
        require!(master.rows == 1 && whole, "squares are summed only along one row of whole vectors");
        expect("row of squares", squares, DType::F32, 1, AdamW::partial_sums(master.cols))?;
    }
    orders(&kernel.orders)
}
