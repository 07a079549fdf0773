//! A stable counting sort of the choices by expert. Each warp takes a run of the choices. `count_choices` counts each
//! block's choices of each expert, and `sort_choices` then gives every choice its row.

use super::MAX_EXPERTS;
use crate::operands;

/// Threads in a block.
pub const THREADS: u32 = 1024;
const WARPS: u32 = THREADS / 32;
/// The most blocks. Each reads all the others' counts.
pub const MAX_BLOCKS: u32 = 64;
/// Shared memory: for each expert, a number for each warp, its count and its first row.
pub const SHARED_BYTES: u32 = 4 * MAX_EXPERTS * (WARPS + 2);

operands! {
    /// The operands of the sort. All its matrices are dense.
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
    }
    with {
        /// Each expert's rows start at a multiple of this power of two.
        alignment: u32,
        /// 1 to add to the totals, 0 to replace them.
        accumulate: u32,
    }
}

/// The argument of both kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SortArgs {
    /// What is sorted.
    pub sort: Sort,
    /// The address of scratch memory, `[blocks, MAX_EXPERTS]` in `u32`: each block's counts. One block needs none.
    pub block_counts: u64,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::ptx::*;
    use crate::reduce::total::store_or_add;
    use crate::routing::NONE;
    use core::ops::Range;

    #[inline(always)]
    fn word(address: u64, index: u32) -> u64 {
        address + 4 * u64::from(index)
    }

    /// Where shared memory has a warp's number for an expert. After the warps' rows come two for the whole sort.
    #[inline(always)]
    fn entry(row: u32, expert: u32) -> u32 {
        shared() + 4 * (row * MAX_EXPERTS + expert)
    }

    const COUNTS: u32 = WARPS;
    const STARTS: u32 = WARPS + 1;

    /// This warp's choices.
    #[inline(always)]
    fn warp_run(sort: &Sort) -> Range<u32> {
        let choices = (sort.choices.rows * sort.choices.cols) as u32;
        let each = choices.div_ceil((blocks() * WARPS).max(1)).next_multiple_of(32);
        let first = (block() * WARPS + thread() / 32) * each;
        first..choices.min(first + each)
    }

    /// Leaves in shared memory how often each warp's run has each expert. The first [`MAX_EXPERTS`] threads get the
    /// block's count of their expert. The whole block calls it.
    #[inline(always)]
    unsafe fn count_in_block(sort: &Sort) -> u32 {
        let warp = thread() / 32;
        for turn in 0..MAX_EXPERTS / 32 {
            store_shared(entry(warp, 32 * turn + lane()), 4, [0; 4]);
        }
        sync_warp();
        let run = warp_run(sort);
        let mut choice = run.start + lane();
        while choice < run.end {
            atomic_add_one_shared(entry(warp, load_u32(word(sort.choices.address, choice)) % MAX_EXPERTS));
            choice += 32;
        }
        sync_block();
        if thread() < MAX_EXPERTS {
            (0..WARPS).map(|warp| load_shared_u32(entry(warp, thread()))).sum()
        } else {
            0
        }
    }

    /// The `count_choices` kernel.
    #[inline(always)]
    pub unsafe fn count(args: KernelParam<SortArgs>) {
        let SortArgs { sort, block_counts } = args.read();
        let count = count_in_block(&sort);
        if thread() < MAX_EXPERTS {
            store_u32(word(block_counts, block() * MAX_EXPERTS + thread()), count);
        }
    }

    /// Turns each warp's count of an expert into the row of its first choice of that expert. The whole block calls it.
    #[inline(always)]
    unsafe fn find_first_rows(args: &SortArgs) {
        let expert = thread();
        let mut count = count_in_block(&args.sort);
        let mut before = 0;
        if expert < MAX_EXPERTS {
            for other in 0..MAX_BLOCKS {
                let counted = other < blocks() && other != block();
                let its =
                    if counted { load_u32(word(args.block_counts, other * MAX_EXPERTS + expert)) } else { 0 };
                count += its;
                before += if other < block() { its } else { 0 };
            }
            store_shared(entry(COUNTS, expert), 4, [count; 4]);
        }
        sync_block();
        if u64::from(expert) < args.sort.counts.cols {
            let start =
                (0..expert).map(|earlier| padded(&args.sort, load_shared_u32(entry(COUNTS, earlier)))).sum();
            store_shared(entry(STARTS, expert), 4, [start; 4]);
            let mut row = start + before;
            for warp in 0..WARPS {
                let its = load_shared_u32(entry(warp, expert));
                store_shared(entry(warp, expert), 4, [row; 4]);
                row += its;
            }
        }
        sync_block();
    }

    #[inline(always)]
    fn padded(sort: &Sort, count: u32) -> u32 {
        (count + sort.alignment - 1) & !(sort.alignment - 1)
    }

    /// The `sort_choices` kernel.
    #[inline(always)]
    pub unsafe fn sort(args: KernelParam<SortArgs>) {
        let args = args.read();
        let sort = &args.sort;
        let experts = sort.counts.cols as u32;
        let warp = thread() / 32;
        find_first_rows(&args);

        let run = warp_run(sort);
        let mut first = run.start;
        while first < run.end {
            let choice = first + lane();
            let expert = if choice < run.end { load_u32(word(sort.choices.address, choice)) } else { NONE };
            let alike = match_any(expert);
            let next_row = entry(warp, expert % MAX_EXPERTS);
            let row = load_shared_u32(next_row) + (alike & ((1 << lane()) - 1)).count_ones();
            sync_warp();
            if expert < experts {
                store_u32(word(sort.row_of_choice.address, choice), row);
                store_u32(word(sort.choice_of_row.address, row), choice);
                if alike >> lane() == 1 {
                    store_shared(next_row, 4, [row + 1; 4]);
                }
            }
            sync_warp();
            first += 32;
        }

        // A warp pads an expert, and reports its count.
        let mut expert = block() * WARPS + warp;
        while expert < experts {
            let count = load_shared_u32(entry(COUNTS, expert));
            let start = load_shared_u32(entry(STARTS, expert));
            let end = if expert + 1 == experts {
                sort.choice_of_row.rows as u32
            } else {
                start + padded(sort, count)
            };
            let mut row = start + count + lane();
            while row < end {
                store_u32(word(sort.choice_of_row.address, row), NONE);
                row += 32;
            }
            if lane() == 0 {
                store_u32(word(sort.counts.address, expert), count);
                store_or_add(word(sort.totals.address, expert), sort.accumulate, count as f32);
            }
            expert += blocks() * WARPS;
        }
    }
}
