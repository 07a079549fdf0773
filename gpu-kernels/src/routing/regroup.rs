//! The index maps of expert parallelism: which rows go to which rank, and where the rows that arrive belong.
//!
//! Rows *arrive* sorted by sender, and within a sender by expert. The GEMMs need them sorted by expert, with each
//! expert's rows padded. Within an expert they start with this member's own rows and go round the ring. So a fused
//! kernel, which takes them in that order, can begin at once, and the members do not all read from the same peer.

use super::NONE;
use crate::gemm::schedule::GROUP_ALIGNMENT;
use crate::operands;
use crate::operands::{ElementAccess, PerThread};

/// Threads for each pair of a sending member and a local expert.
const THREADS_PER_RUN: u64 = 256;

/// Where a row of the GEMMs is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The member that routed it.
    pub member: u32,
    /// Its expert, among those of the member that has it.
    pub expert: u32,
    /// Its place among all the rows that `member` routes.
    pub row: u32,
}

impl Origin {
    /// A row of [`Regroup::origins`].
    #[inline(always)]
    pub const fn words(self) -> [u32; 2] {
        [self.member << 16 | self.expert, self.row]
    }

    /// The inverse of [`Self::words`].
    #[inline(always)]
    pub const fn from_words([sender, row]: [u32; 2]) -> Self {
        Self { member: sender >> 16, expert: sender & 0xffff, row }
    }
}

operands! {
    /// The argument of `regroup`. All its matrices hold `u32`.
    Regroup
    reads {
        /// `[members, experts]`: how many rows each member has for each expert.
        all_counts,
    }
    writes {
        /// `[2 * members, 2]`: the first row and the number of rows sent to each member, and then the same for the rows
        /// received from each.
        extents,
        /// A row with the number of rows of each of this member's experts.
        counts,
        /// A row of two: how many rows arrive, and how many they are once padded.
        lengths,
        /// A column with the GEMM row of each row that arrives. It is written up to `lengths[0]`.
        row_of_arrival,
        /// The inverse: a column with the arrival index of each GEMM row, or [`NONE`] for padding. It is written up to
        /// `lengths[1]`.
        arrival_of_row,
        /// Two columns with each GEMM row's [`Origin`], or [`NONE`] for padding. They are written up to `lengths[1]`.
        origins,
    }
    with {
        /// This member. It has the `me`th run of experts.
        me: u32,
    }
}

impl PerThread for Regroup {
    #[inline(always)]
    fn threads(&self) -> u64 {
        self.all_counts.rows * self.counts.cols * THREADS_PER_RUN
    }

    #[inline(always)]
    fn work<C: ElementAccess>(&self, memory: &mut C, thread: u64) {
        let members = self.all_counts.rows;
        let held = self.counts.cols.max(1);
        let me = u64::from(self.me);
        let member = thread / THREADS_PER_RUN / held;
        let expert = thread / THREADS_PER_RUN % held;
        let worker = thread % THREADS_PER_RUN;
        // The number of rows that a range of members has for `count` experts from `first` on.
        let sum = |members: core::ops::Range<u64>, first: u64, count: u64| {
            let of = |member| {
                (first..first + count).fold(0, |sum, e| sum + memory.word(&self.all_counts, member, e))
            };
            members.fold(0, |sum, member| sum + of(member))
        };
        let mine = me * held;
        let sender = || member..member + 1;
        let total = |expert| sum(0..members, mine + expert, 1);
        let padded = |expert| total(expert).next_multiple_of(GROUP_ALIGNMENT);
        let start = (0..expert).fold(0, |sum, e| sum + padded(e));
        let count = sum(sender(), mine + expert, 1);
        let earlier = if member < me {
            sum(me..members, mine + expert, 1) + sum(0..member, mine + expert, 1)
        } else {
            sum(me..member, mine + expert, 1)
        };
        let first_row = start + earlier;
        let first_sent = sum(sender(), 0, mine + expert);
        let end = start + padded(expert);
        let received = [sum(0..member, mine, held), sum(sender(), mine, held)];
        let sent = [sum(me..me + 1, 0, member * held), sum(me..me + 1, member * held, held)];
        let first_arrival = received[0] + sum(sender(), mine, expert);
        let total = total(expert);

        let mut index = worker as u32;
        let is_last = member + 1 == members;
        let writes_padding = member + 1 == me || (is_last && me == 0);
        let rows = if writes_padding { end - first_row } else { count };
        // Counts that add up to more than there is room for are cut off.
        while index < rows.min((self.origins.rows as u32).saturating_sub(first_row)) {
            let row = first_row + index;
            let arrival = if index < count { first_arrival + index } else { NONE };
            let origin = Origin { member: member as u32, expert: expert as u32, row: first_sent + index };
            let words = if index < count { origin.words() } else { [NONE; 2] };
            memory.set_word(&self.origins, row.into(), 0, words[0]);
            memory.set_word(&self.origins, row.into(), 1, words[1]);
            memory.set_word(&self.arrival_of_row, row.into(), 0, arrival);
            if u64::from(arrival) < self.row_of_arrival.rows {
                memory.set_word(&self.row_of_arrival, arrival.into(), 0, row);
            }
            index += THREADS_PER_RUN as u32;
        }
        if worker == 0 && is_last {
            memory.set_word(&self.counts, 0, expert, total);
        }
        if worker == 0 && expert + 1 == held {
            let mut set_pair = |mat, row, [first, second]: [u32; 2]| {
                memory.set_word(mat, row, 0, first);
                memory.set_word(mat, row, 1, second);
            };
            set_pair(&self.extents, member, sent);
            set_pair(&self.extents, members + member, received);
            if is_last {
                set_pair(&self.lengths, 0, [received[0] + received[1], end]);
            }
        }
    }
}
