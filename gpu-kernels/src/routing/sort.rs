//! A stable sort of the choices by expert. A block takes an expert, and each of its threads a run of the choices.

use super::MAX_EXPERTS;
use crate::operands;

/// Threads in a block.
pub const THREADS: u32 = 1024;
/// Shared memory: a count for each expert, each thread and each warp.
pub const SHARED_BYTES: u32 = 4 * (MAX_EXPERTS + THREADS + THREADS / 32);

operands! {
    /// The argument of `sort_choices`. All its matrices are dense.
    Sort
    reads {
        /// `[tokens, k]`: experts.
        choices,
    }
    writes {
        /// A row with each expert's number of choices.
        counts,
        /// The same counts in f32, to be summed over microbatches and ranks.
        totals,
        /// `[tokens, k]`: each choice's row.
        row_of_choice,
        /// A column, with room for every choice and each expert's padding. The rest is [`super::NONE`].
        choice_of_row,
        /// A column as long as `choice_of_row`, with each row's token or [`super::NONE`].
        token_of_row,
    }
    with {
        /// Each expert's rows start at a multiple of this power of two.
        alignment: u32,
        /// 1 to add to the totals, 0 to replace them.
        accumulate: u32,
    }
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::ptx::*;
    use crate::reduce::total::store_or_add;
    use crate::routing::NONE;

    /// The sum of `f` of the first `count` words at a shared address.
    #[inline(always)]
    unsafe fn sum_shared(address: u32, count: u32, f: impl Fn(u32) -> u32) -> u32 {
        (0..count).fold(0, |sum, index| sum + f(load_shared_u32(address + 4 * index)))
    }

    #[inline(always)]
    pub unsafe fn sort(args: KernelParam<Sort>) {
        let args = args.read();
        let expert = block();
        let k = args.choices.cols as u32;
        let choices = (args.choices.rows * args.choices.cols) as u32;
        let run =
            thread() * choices.div_ceil(THREADS)..choices.min((thread() + 1) * choices.div_ceil(THREADS));
        let at = |address: u64, index: u32| address + 4 * u64::from(index);
        let of_experts = shared();
        let of_threads = shared() + 4 * MAX_EXPERTS;
        let of_warps = of_threads + 4 * THREADS;
        let warp = thread() / 32;

        if thread() < MAX_EXPERTS {
            store_shared(of_experts + 4 * thread(), 4, [0; 4]);
        }
        sync_block();
        let mut own = 0;
        for choice in run.clone() {
            let chosen = load_u32(at(args.choices.address, choice));
            atomic_add_one_shared(of_experts + 4 * (chosen % MAX_EXPERTS));
            own += u32::from(chosen == expert);
        }
        store_shared(of_threads + 4 * thread(), 4, [own; 4]);
        sync_block();
        let before_in_warp = sum_shared(of_threads + 4 * 32 * warp, lane(), |count| count);
        if lane() == 31 {
            store_shared(of_warps + 4 * warp, 4, [before_in_warp + own; 4]);
        }
        sync_block();

        let padded = |count: u32| (count + args.alignment - 1) & !(args.alignment - 1);
        let start = sum_shared(of_experts, expert, padded);
        let count = load_shared_u32(of_experts + 4 * expert);
        let mut row = start + sum_shared(of_warps, warp, |count| count) + before_in_warp;
        for choice in run {
            if load_u32(at(args.choices.address, choice)) == expert {
                store_u32(at(args.row_of_choice.address, choice), row);
                store_u32(at(args.choice_of_row.address, row), choice);
                store_u32(at(args.token_of_row.address, row), choice / k.max(1));
                row += 1;
            }
        }
        let end = if expert + 1 == blocks() { args.choice_of_row.rows as u32 } else { start + padded(count) };
        let mut row = start + count + thread();
        while row < end {
            store_u32(at(args.choice_of_row.address, row), NONE);
            store_u32(at(args.token_of_row.address, row), NONE);
            row += THREADS;
        }
        if thread() == 0 {
            store_u32(at(args.counts.address, expert), count);
            store_or_add(at(args.totals.address, expert), args.accumulate, count as f32);
        }
    }
}
