//! Kernels in which a warp takes a whole row.

use crate::sweep::THREADS;

/// Rows that a block takes.
pub const PER_BLOCK: u32 = THREADS / 32;

/// The argument of such a kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ByRow<A> {
    /// What it works on.
    pub operands: A,
    /// Elements in a vector.
    pub vector_width: u32,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use crate::ptx::{block, blocks, lane, thread};

    /// The block's index, counted from the grid's end. Blocks start in the order of their index, and a GEMM goes from its
    /// first row to its last. So a kernel between two GEMMs that takes its rows in this order starts on what the first
    /// has left in L2, and leaves there what the second starts on.
    #[inline(always)]
    pub fn block_from_last() -> u32 {
        blocks() - 1 - block()
    }

    /// Vectors that a thread has in flight.
    const DEPTH: usize = 2;

    /// This warp's row, or `None` if it is not below `rows`.
    #[inline(always)]
    pub fn warp_row(rows: u64) -> Option<u64> {
        let row = u64::from(block_from_last()) * u64::from(super::PER_BLOCK) + u64::from(thread() / 32);
        (row < rows).then_some(row)
    }

    /// Runs `fetch` and then `finish` on the first column of each of this thread's vectors of `N` elements.
    #[inline(always)]
    pub fn for_each_vector<const N: usize, V: Copy + Default>(
        cols: u64,
        fetch: impl Fn(u64) -> V,
        mut finish: impl FnMut(u64, V),
    ) {
        let mut first = u64::from(lane()) * N as u64;
        let step = 32 * N as u64;
        while first < cols {
            let mut fetched = [V::default(); DEPTH];
            let col = |turn: usize| first + turn as u64 * step;
            for turn in 0..DEPTH {
                if col(turn) < cols {
                    fetched[turn] = fetch(col(turn));
                }
            }
            for turn in 0..DEPTH {
                if col(turn) < cols {
                    finish(col(turn), fetched[turn]);
                }
            }
            first += DEPTH as u64 * step;
        }
    }
}
