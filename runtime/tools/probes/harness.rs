//! What the probes share: data whose right result is known, and timing with events on the device.

use super::MAX_WORLD;
use super::streams::{StreamId, Streams};
use crate::Result;
use crate::program::{Collective, DType, Mat, Operation};
use crate::values::encode;
use std::ops::Range;
use std::time::Instant;

/// Each matrix starts on a multiple of this.
const ALIGNMENT: u64 = 256;
/// The data repeats after this many elements. It is a prime, so that a chunk in the wrong place is noticed.
const PERIOD: u64 = 251;
/// The host writes and checks a matrix in blocks of this many elements.
const BLOCK: u64 = PERIOD << 12;
/// The host stays at most twice this many launches ahead. A full queue would block it inside the driver, where it
/// could hold up the rank that the queue waits for.
const LAUNCHES_AHEAD: usize = 32;

/// The memory that up to eight aligned matrices need, if they have this many bytes in all.
pub fn with_padding(bytes: u64) -> u64 {
    bytes + 8 * ALIGNMENT
}

/// Describes expected values: the sum of these ranks' test data, starting at the element `first`.
#[derive(Clone)]
pub struct RankSum {
    pub ranks: Range<usize>,
    pub first: u64,
}

impl RankSum {
    /// One rank's own data.
    pub fn of(rank: usize) -> Self {
        Self { ranks: rank..rank + 1, first: 0 }
    }

    /// Small positive integers, whose sum is exact in every type and order.
    fn element(rank: usize, index: u64) -> f32 {
        let mixed = (1 + index % PERIOD + PERIOD * rank as u64).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (1 + (mixed >> 40) % (256 / MAX_WORLD as u64)) as f32
    }

    /// The encoded values, in enough whole periods to fill one block of `mat`.
    fn block(&self, mat: &Mat) -> Vec<u8> {
        let sum = |index| self.ranks.clone().map(|rank| Self::element(rank, self.first + index)).sum();
        let period = encode(mat.dtype, &(0..PERIOD).map(sum).collect::<Vec<f32>>());
        period.repeat((mat.rows * mat.cols).min(BLOCK).div_ceil(PERIOD) as usize)
    }
}

fn blocks(mat: Mat) -> impl Iterator<Item = Mat> {
    let mat = mat.flattened();
    (0..mat.cols).step_by(BLOCK as usize).map(move |first| mat.slice_cols(first, BLOCK.min(mat.cols - first)))
}

pub fn microseconds(from: Instant, to: Instant) -> f64 {
    to.duration_since(from).as_nanos() as f64 / 1e3
}

/// One rank's means to prepare, time and check collectives.
pub struct Harness<'a, S: Streams> {
    pub streams: &'a S,
    pub rank: usize,
    pub world: usize,
    pub start: S::Event,
    pub end: S::Event,
    /// Recorded in turn, to keep the host from running too far ahead of the device.
    throttle: [S::Event; 2],
}

impl<'a, S: Streams> Harness<'a, S> {
    pub fn new(streams: &'a S) -> Result<Self> {
        let group = streams.group();
        let event = || streams.event();
        Ok(Self {
            streams,
            rank: group.me,
            world: group.size,
            start: event()?,
            end: event()?,
            throttle: [event()?, event()?],
        })
    }

    /// Places single-row matrices of these lengths one after another, from the start of the rank's memory.
    pub fn lay_out<const N: usize>(&self, dtype: DType, lengths: [u64; N]) -> [Mat; N] {
        let mut address = self.streams.address();
        lengths.map(|length| {
            let mat = Mat::dense(address, dtype, 1, length);
            address += mat.extent().next_multiple_of(ALIGNMENT);
            mat
        })
    }

    /// Reshapes a single row into one row for each rank.
    pub fn split(&self, mat: Mat) -> Mat {
        Mat::dense(mat.address, mat.dtype, self.world as u64, mat.cols / self.world as u64)
    }

    pub fn task(&self, operation: Operation<Mat>) -> Result<S::Task> {
        self.streams.collective(&Collective { group: self.streams.group(), operation })
    }

    pub fn all_reduce(&self, input: Mat, out: Mat) -> Result<S::Task> {
        self.task(Operation::AllReduce { input, out })
    }

    pub fn all_gather(&self, input: Mat, out: Mat) -> Result<S::Task> {
        self.task(Operation::AllGather { input, out: self.split(out), counts: vec![1; self.world] })
    }

    pub fn reduce_scatter(&self, input: Mat, out: Mat) -> Result<S::Task> {
        self.task(Operation::ReduceScatter { input: self.split(input), out, counts: vec![1; self.world] })
    }

    /// The sum of all ranks' data.
    pub fn sum(&self) -> RankSum {
        RankSum { ranks: 0..self.world, first: 0 }
    }

    /// Fills a matrix with this rank's data.
    pub fn fill(&self, mat: Mat) -> Result<()> {
        self.tile(mat, &RankSum::of(self.rank).block(&mat))
    }

    /// Fills a matrix with NaN, so that an earlier result cannot pass for the next.
    pub fn fill_with_nan(&self, mat: Mat) -> Result<()> {
        self.tile(mat, &vec![0xff; mat.extent().min(BLOCK * mat.dtype.bytes()) as usize])
    }

    fn tile(&self, mat: Mat, bytes: &[u8]) -> Result<()> {
        blocks(mat).try_for_each(|block| self.streams.write(block.address, &bytes[..block.extent() as usize]))
    }

    /// How many of a matrix's elements differ from `expected` in any bit.
    pub fn count_wrong(&self, mat: Mat, expected: &RankSum) -> Result<u64> {
        let expected = expected.block(&mat);
        let size = mat.dtype.bytes() as usize;
        let count = |block: Mat| {
            let actual = self.streams.read(block.address, block.extent())?;
            let pairs = actual.chunks(size).zip(expected.chunks(size));
            Ok(if expected.starts_with(&actual) { 0 } else { pairs.filter(|(a, b)| a != b).count() as u64 })
        };
        blocks(mat).map(count).sum()
    }

    /// Whether a matrix holds the sum of all ranks' data.
    pub fn holds_sum(&self, mat: Mat) -> Result<bool> {
        Ok(self.count_wrong(mat, &self.sum())? == 0)
    }

    pub fn are_equal(&self, a: Mat, b: Mat) -> Result<bool> {
        let read = |block: Mat| self.streams.read(block.address, block.extent());
        blocks(a).zip(blocks(b)).try_fold(true, |equal, (a, b)| Ok(equal && read(a)? == read(b)?))
    }

    /// Returns once every rank's streams are idle.
    pub fn synchronize_ranks(&self) -> Result<()> {
        self.streams.synchronize()?;
        self.streams.rank().barrier()
    }

    /// Synchronizes the ranks and runs collectives back to back. Returns the device's time in microseconds for all but
    /// the first `untimed` of them.
    pub fn time(&self, untimed: usize, tasks: &[&S::Task]) -> Result<f64> {
        let streams = self.streams;
        let stream = StreamId::COMMUNICATION;
        self.synchronize_ranks()?;
        for (index, task) in tasks.iter().enumerate() {
            if index == untimed {
                streams.record(stream, &self.start)?;
            }
            streams.enqueue(stream, task)?;
            if (index + 1) % LAUNCHES_AHEAD == 0 {
                streams.record(stream, &self.throttle[index / LAUNCHES_AHEAD % 2])?;
                streams.block(&self.throttle[1 - index / LAUNCHES_AHEAD % 2])?;
            }
        }
        self.stop(stream)
    }

    /// Waits for a stream, and returns the microseconds since the event `start`.
    pub fn stop(&self, stream: StreamId) -> Result<f64> {
        self.streams.record(stream, &self.end)?;
        self.streams.block(&self.end)?;
        self.streams.microseconds(&self.start, &self.end)
    }

    /// Runs collectives without timing them. This also warms them up, since NCCL connects at first use.
    pub fn run(&self, tasks: &[&S::Task]) -> Result<()> {
        if tasks.is_empty() { Ok(()) } else { self.time(0, tasks).map(drop) }
    }
}
