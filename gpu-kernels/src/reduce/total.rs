//! Reductions of a whole matrix to one number.

use super::{DEPTH, TotalSumArgs};
use crate::element::{Scalar, for_element};
use crate::ptx::*;
use crate::sweep::THREADS;

/// The sum over the block, in every thread. The whole block calls it.
#[inline(always)]
pub(super) unsafe fn block_sum(value: f32) -> f32 {
    let of_warp = warp_sum(value);
    sync_block();
    if lane() == 0 {
        store_shared(shared() + thread() / 32 * 4, 4, [of_warp.to_bits(); 4]);
    }
    sync_block();
    warp_sum(if lane() < THREADS / 32 { f32::from_bits(load_shared_u32(shared() + lane() * 4)) } else { 0.0 })
}

/// Stores one result, or adds it to what is there.
#[inline(always)]
pub unsafe fn store_or_add(address: u64, accumulate: u32, value: f32) {
    store_f32(address, if accumulate != 0 { load_f32(address) + value } else { value });
}

/// Runs `of_patch` on each of the block's patches, and delivers the sum over the whole grid.
#[inline(always)]
unsafe fn grid_sum(args: &TotalSumArgs, of_patch: impl Fn(u32) -> f32) {
    let mut sum = 0.0;
    let mut patch = block();
    while patch < args.sweep.patches {
        sum += of_patch(patch);
        patch += blocks();
    }
    sum = block_sum(sum);
    if blocks() > 1 {
        let partial = |index: u32| args.scratch.partials + 4 * u64::from(index);
        if thread() == 0 {
            store_f32(partial(block()), sum);
        }
        if !args.scratch.block_is_last(0, blocks()) {
            return;
        }
        let mut partials = [0.0; (super::MAX_PARTIALS / THREADS) as usize];
        for turn in 0..partials.len() {
            let index = turn as u32 * THREADS + thread();
            if index < blocks() {
                partials[turn] = load_f32(partial(index));
            }
        }
        sum = block_sum(partials.iter().sum());
    }
    if thread() == 0 {
        store_or_add(args.out, args.accumulate, sum * args.scale);
    }
}

#[inline(always)]
unsafe fn add_values<T: Scalar, const N: usize>(args: &TotalSumArgs) {
    grid_sum(args, |patch| {
        let mut sum = 0.0;
        args.sweep.visit::<DEPTH, _>(
            patch,
            |row, col| T::fetch::<N>(&args.input, row, col),
            |_, _, values| sum += T::widen::<N>(values).iter().sum::<f32>(),
        );
        sum
    });
}

#[inline(always)]
unsafe fn add_squares<T: Scalar, const N: usize>(args: &TotalSumArgs) {
    grid_sum(args, |patch| {
        let mut sum = 0.0;
        args.sweep.visit::<DEPTH, _>(
            patch,
            |row, col| {
                let target =
                    if args.target.is_present() { T::fetch::<N>(&args.target, row, col) } else { [0; 4] };
                (T::fetch::<N>(&args.input, row, col), target)
            },
            |row, col, (values, target)| {
                let errors: [f32; N] = core::array::from_fn(|i| T::get(&values, i) - T::get(&target, i));
                sum = errors.iter().fold(sum, |sum, &error| fma(error, error, sum));
                if args.gradient.is_present() {
                    T::put(&args.gradient, row, col, errors.map(|error| 2.0 * args.scale * error));
                }
            },
        );
        sum
    });
}

#[inline(always)]
pub unsafe fn sum(args: KernelParam<TotalSumArgs>) {
    let args = args.read();
    for_element!(args.input.dtype, args.sweep.vector_width, add_values(&args));
}

#[inline(always)]
pub unsafe fn squared_error(args: KernelParam<TotalSumArgs>) {
    let args = args.read();
    for_element!(args.input.dtype, args.sweep.vector_width, add_squares(&args));
}
