//! Sums along rows, along columns, and over ranks' buffers.

use super::total::{block_sum, deliver};
use super::{AxisSum, DEPTH, RANK_DEPTH, RankSum, STRIP_VECTORS};
use crate::element::{Element, add, for_element};
use crate::ptx::*;
use crate::sweep::THREADS;

/// Adds the vectors at `first`, `first + step` and so on below `end`, with several loads in flight.
#[inline(always)]
unsafe fn add_strided<T: Element, const N: usize>(
    (mut first, step, end): (u64, u64, u64),
    fetch: impl Fn(u64) -> Raw,
) -> [f32; N] {
    let mut sums = [0.0; N];
    while first < end {
        let mut fetched = [[0; 4]; DEPTH];
        for turn in 0..DEPTH {
            if first < end {
                fetched[turn] = fetch(first);
            }
            first += step;
        }
        sums = fetched.iter().fold(sums, |sums, &values| add(sums, T::widen(values)));
    }
    sums
}

#[inline(always)]
unsafe fn along_rows<T: Element, const N: usize>(args: &AxisSum) {
    let whole_block = args.sharers == THREADS;
    let (row, place) = if whole_block {
        (u64::from(block()), thread())
    } else {
        (u64::from(block()) * u64::from(THREADS / 32) + u64::from(thread() / 32), lane())
    };
    if row >= args.input.rows {
        return;
    }
    let columns = (u64::from(place) * N as u64, u64::from(args.sharers) * N as u64, args.input.cols);
    let own = add_strided::<T, N>(columns, |col| T::fetch::<N>(&args.input, row, col)).iter().sum();
    let sum = if whole_block { block_sum(own) } else { warp_sum(own) };
    if place == 0 {
        deliver(args.out + 4 * row, args.accumulate, sum);
    }
}

#[inline(always)]
unsafe fn along_columns<T: Element, const N: usize>(args: &AxisSum) {
    down_columns::<N>(
        args,
        #[inline(always)]
        |rows, col| add_strided::<T, N>(rows, |row| T::fetch::<N>(&args.input, row, col)),
    );
}

/// Delivers a sum for each column. `own_sums` adds the vectors at one column over a first row, a step and an end.
#[inline(always)]
pub unsafe fn down_columns<const N: usize>(
    args: &AxisSum,
    own_sums: impl Fn((u64, u64, u64), u64) -> [f32; N],
) {
    const WARPS: u32 = THREADS / STRIP_VECTORS;
    let width = STRIP_VECTORS * N as u32;
    let strips = (blocks() / args.sharers.max(1)).max(1);
    let (strip, share, warp) = (block() % strips, block() / strips, thread() / STRIP_VECTORS);
    let first_col = u64::from(strip) * u64::from(width);

    let col = first_col + u64::from(lane()) * N as u64;
    let end = if col < args.input.cols { args.input.rows } else { 0 };
    let rows = (u64::from(share * WARPS + warp), u64::from(args.sharers * WARPS), end);
    let sums = own_sums(rows, col);
    for i in 0..N {
        store_shared(shared() + 4 * (warp * width + lane() * N as u32 + i as u32), 4, [sums[i].to_bits(); 4]);
    }
    sync_block();

    // From here on a thread has one column.
    let col = first_col + u64::from(thread());
    let active = thread() < width && col < args.input.cols;
    let mut sum = 0.0;
    if active {
        sum = (0..WARPS)
            .map(|warp| f32::from_bits(load_shared_u32(shared() + 4 * (warp * width + thread()))))
            .sum();
    }
    if args.sharers > 1 {
        let partial = |share: u64| args.scratch.partials + 4 * (share * args.input.cols + col);
        if active {
            store_f32(partial(share.into()), sum);
        }
        if !args.scratch.block_is_last(strip, args.sharers) || !active {
            return;
        }
        [sum] = add_strided::<crate::element::F32, 1>((0, 1, args.sharers.into()), |share| {
            load(partial(share), 4)
        });
    }
    if active {
        deliver(args.out + 4 * col, args.accumulate, sum);
    }
}

#[inline(always)]
unsafe fn over_ranks<T: Element, const N: usize>(args: &RankSum) {
    for turn in 0..RANK_DEPTH as u32 {
        let Some((row, col)) = args.sweep.place(block(), thread(), turn) else { continue };
        let first = T::at(&args.first, row, col);
        let sums = add_strided::<T, N>((0, 1, args.ranks.into()), |rank| {
            load(first + rank * args.spacing, N * T::BYTES)
        });
        T::put(&args.out, row, col, sums);
    }
}

#[inline(always)]
pub unsafe fn sum_rows(args: Parameter<AxisSum>) {
    let args = args.read();
    for_element!(args.input.dtype, args.lanes, along_rows(&args));
}

#[inline(always)]
pub unsafe fn sum_columns(args: Parameter<AxisSum>) {
    let args = args.read();
    for_element!(args.input.dtype, args.lanes, along_columns(&args));
}

#[inline(always)]
pub unsafe fn sum_ranks(args: Parameter<RankSum>) {
    let args = args.read();
    for_element!(args.out.dtype, args.sweep.lanes, over_ranks(&args));
}
