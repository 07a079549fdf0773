//! Each collective over a range of sizes, with the sizes and bandwidths that nccl-tests defines.

use super::harness::{Harness, RankSum, with_padding};
use super::streams::{Needs, Streams};
use super::{Findings, Probe, check_repeats, check_size};
use crate::Result;
use crate::error::require;
use crate::launch::Job;
use crate::program::{DType, Mat, Operation, Transfer};
use crate::tools::row::{medians, row};

/// The parts of an output, and what each should hold.
type Expected = Vec<(Mat, RankSum)>;

/// Who sends what to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Pattern {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    /// Each rank sends to the next
    SendRecv,
}

impl Pattern {
    /// Bus bandwidth over algorithm bandwidth: the bytes that cross each rank's link for each byte of the size.
    fn bus_factor(self, world: usize) -> f64 {
        let remote = (world - 1) as f64 / world as f64;
        match self {
            Self::AllReduce => 2.0 * remote,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll => remote,
            Self::SendRecv => 1.0,
        }
    }

    /// Fills its input and prepares its task. `length` is the number of elements in the larger buffer.
    fn prepare<S: Streams>(
        self,
        harness: &Harness<S>,
        dtype: DType,
        length: u64,
    ) -> Result<(S::Task, Expected)> {
        let rank = harness.rank;
        let world = harness.world;
        let shard_length = length / harness.world as u64;
        let lengths = match self {
            Self::AllGather => [shard_length, length],
            Self::ReduceScatter => [length, shard_length],
            _ => [length; 2],
        };
        let [input, out] = harness.lay_out(dtype, lengths);
        let shard_start = rank as u64 * shard_length;
        let part = |mat: Mat, member: usize| mat.slice_cols(member as u64 * shard_length, shard_length);
        let from_each = |first| {
            (0..world).map(|from| (part(out, from), RankSum { first, ..RankSum::of(from) })).collect()
        };
        harness.fill(input)?;
        harness.fill_with_nan(out)?;
        Ok(match self {
            Self::AllReduce => (harness.all_reduce(input, out)?, vec![(out, harness.sum())]),
            Self::AllGather => (harness.all_gather(input, out)?, from_each(0)),
            Self::ReduceScatter => (
                harness.reduce_scatter(input, out)?,
                vec![(out, RankSum { first: shard_start, ..harness.sum() })],
            ),
            Self::AllToAll => {
                let parts =
                    |mat| (0..world).map(|member| Transfer::whole(member, part(mat, member))).collect();
                (
                    harness.task(Operation::Exchange { sends: parts(input), receives: parts(out) })?,
                    from_each(shard_start),
                )
            }
            Self::SendRecv => {
                let next = (rank + 1) % world;
                let previous = (rank + world - 1) % world;
                let sends = vec![Transfer::whole(next, input)];
                let receives = vec![Transfer::whole(previous, out)];
                (harness.task(Operation::Exchange { sends, receives })?, vec![(out, RankSum::of(previous))])
            }
        })
    }
}

pub struct SizeSweep {
    pub patterns: Vec<Pattern>,
    pub dtype: DType,
    pub min_bytes: u64,
    pub max_bytes: u64,
    /// Each size is this many times the one before.
    pub factor: u64,
    pub cycles: u64,
    pub warmups: u64,
}

impl SizeSweep {
    /// Each size in elements, rounded down to a whole number for each rank.
    fn lengths(&self, world: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(self.min_bytes), |bytes| bytes.checked_mul(self.factor))
            .take_while(|&bytes| bytes <= self.max_bytes)
            .map(move |bytes| bytes / self.dtype.bytes() / world * world)
    }
}

impl Probe for SizeSweep {
    fn needs(&self, job: &Job) -> Result<Needs> {
        let Self { min_bytes, max_bytes, factor, .. } = *self;
        let least = job.world as u64 * self.dtype.bytes();
        check_repeats("--cycles", self.cycles, 1)?;
        check_repeats("--warmups", self.warmups, 0)?;
        require!(factor >= 2, "--factor is {factor}, and must be at least 2");
        require!(
            min_bytes >= least,
            "--min-bytes {min_bytes} is less than an element for each rank ({least} bytes)"
        );
        require!(min_bytes <= max_bytes, "--min-bytes {min_bytes} is more than --max-bytes {max_bytes}");
        Ok(Needs { bytes: with_padding(2 * check_size("--max-bytes", max_bytes, 1)?), extra_streams: 0 })
    }

    fn measure<S: Streams>(&self, streams: &S) -> Result<Findings> {
        let harness = Harness::new(streams)?;
        let mut own = Vec::new();
        let sizes = |pattern| self.lengths(harness.world as u64).map(move |length| (pattern, length));
        let cases = || self.patterns.iter().copied().flat_map(sizes);
        for (pattern, length) in cases() {
            let (task, expected) = pattern.prepare(&harness, self.dtype, length)?;
            // The warm-ups run straight into the timed calls, so they also absorb the ranks' uneven start.
            let total_us =
                harness.time(self.warmups as usize, &vec![&task; (self.warmups + self.cycles) as usize])?;
            let wrong: u64 =
                expected.iter().map(|(mat, data)| harness.count_wrong(*mat, data)).sum::<Result<_>>()?;
            own.push((total_us / self.cycles as f64, wrong));
        }

        let ranks = streams.rank().all_gather_value(&own)?;
        let row = |(case, (pattern, length)): (usize, (Pattern, u64))| {
            let time_us = ranks.iter().map(|rank| rank[case].0).fold(0.0, f64::max);
            let size_bytes = length * self.dtype.bytes();
            let wrong = ranks.iter().map(|rank| rank[case].1).sum::<u64>();
            let bandwidth = size_bytes as f64 / time_us / 1e3;
            row! {
                collective: format!("{pattern:?}"),
                world_size: harness.world,
                dtype: self.dtype.name(),
                size_bytes,
                cycles: self.cycles,
                time_us,
                algbw_GBs: bandwidth,
                busbw_GBs: bandwidth * pattern.bus_factor(harness.world),
                wrong,
                correct: wrong == 0,
            }
        };
        let file = || ("sweep.csv".into(), cases().enumerate().map(row).collect());
        Ok(Findings(Vec::from_iter((harness.rank == 0).then(file))))
    }

    fn summary(&self, findings: &Findings) -> String {
        medians(
            findings.rows(".csv"),
            &["collective", "size_bytes", "wrong"],
            &["time_us", "algbw_GBs", "busbw_GBs"],
        )
    }
}
