//! How many rows each rank routes to each expert, in a case of experts.

use super::{ExpertShape, FusedCase};
use crate::program::{Collective, Mat};
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;

/// With a skewed load, one expert gets this many times the mean.
pub const SKEW: u64 = 4;

pub struct ExpertLoad {
    /// By rank and then by expert. No rank's experts get more rows than rank 0's.
    counts: Vec<Vec<u32>>,
}

impl ExpertLoad {
    /// The load of a case that has experts. Each row goes to a random expert, apart from those that a skewed load gives
    /// to one expert. The seed is fixed, so every call returns the same load.
    pub fn of(case: &FusedCase) -> Option<Self> {
        let ExpertShape { experts, top_k, skewed } = case.experts?;
        let rows = case.rows * top_k;
        let favoured = if skewed { SKEW * rows / experts } else { 0 };
        let others = u64::from(skewed)..experts;
        let mut random = rand_mt::Mt64::new(7);
        let of_rank = |_| {
            let mut counts = vec![0; experts as usize];
            counts[0] = favoured as u32;
            for _ in favoured..rows {
                counts[(others.start + random.next_u64() % (others.end - others.start)) as usize] += 1;
            }
            counts
        };
        let mut load = Self { counts: (0..case.world).map(of_rank).collect() };
        let busiest = (0..case.world).max_by_key(|&rank| load.arrivals(rank)).unwrap_or(0);
        let first = busiest * load.experts_per_rank();
        load.counts.iter_mut().for_each(|counts| counts.rotate_left(first));
        Some(load)
    }

    /// The experts on each rank.
    pub fn experts_per_rank(&self) -> usize {
        self.counts[0].len() / self.counts.len()
    }

    /// The content of [`crate::program::kernels::Regroup::all_counts`].
    pub fn table(&self) -> Vec<u8> {
        bytemuck::cast_slice(&self.counts.concat()).to_vec()
    }

    /// The rows that a rank routes to one of the `holder`'s experts.
    pub fn rows(&self, sender: usize, holder: usize, expert: usize) -> u64 {
        self.counts[sender][holder * self.experts_per_rank() + expert].into()
    }

    /// The rows that a rank routes to all of the `holder`'s experts.
    pub fn between(&self, sender: usize, holder: usize) -> u64 {
        (0..self.experts_per_rank()).map(|expert| self.rows(sender, holder, expert)).sum()
    }

    /// The rows that a rank's experts get.
    pub fn arrivals(&self, holder: usize) -> u64 {
        (0..self.counts.len()).map(|sender| self.between(sender, holder)).sum()
    }

    /// The rows that a rank's experts get, with each expert's count padded to [`GROUP_ALIGNMENT`].
    pub fn padded_rows(&self, holder: usize) -> u64 {
        let of_expert =
            |expert| (0..self.counts.len()).map(|sender| self.rows(sender, holder, expert)).sum::<u64>();
        (0..self.experts_per_rank())
            .map(|expert| of_expert(expert).next_multiple_of(GROUP_ALIGNMENT.into()))
            .sum()
    }

    /// Rank 0's all-to-all, with each message cut to its rows.
    pub fn settle(&self, exchange: &Collective<Mat>) -> Collective<Mat> {
        let members = self.counts.len();
        let extents = |count: &dyn Fn(usize) -> u64| {
            Vec::from_iter((0..members).map(|member| [(0..member).map(count).sum(), count(member)]))
        };
        let all =
            [extents(&|member| self.between(0, member)), extents(&|member| self.between(member, 0))].concat();
        let (sends, receives) = exchange.messages();
        let table = sends.iter().chain(&receives).filter_map(|message| Some(message.extent?.address)).min();
        exchange.settled(|extent| all[((extent.address - table.unwrap_or(0)) / extent.extent()) as usize])
    }
}
