//! How much communication the fused operations hide: xformers' sequence-parallel benchmark, on our kernels.

mod benchmark;
mod case;
mod load;
mod model;
mod on_cpu;
mod operands;
mod pacing;
mod scenario;
mod simulated_peers;

pub use benchmark::{Benchmark, CheckResult};
pub use case::{ExpertShape, FusedCase, FusedStep, LinearShape, SetUp};
pub use model::{DecoderBlock, ShardedDecoder};
pub use pacing::{MODELLED_BYTES_PER_SECOND, MODELLED_LATENCY_NANOSECONDS};
pub use scenario::Scenario;

use crate::Result;
use crate::backend::Rank;
use crate::launch::{Backend, Job};
use serde::{Deserialize, Serialize};

/// A way to compute the result, or a part of it. The first six are those of xformers' benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    /// The GEMM alone on cuBLAS, followed for a reduce-scatter by a local sum. For experts it is our grouped GEMM.
    ComputeLowerBound,
    /// The collective alone.
    CommsLowerBound,
    /// The collective and cuBLAS, one after the other.
    NcclReference,
    /// Our fused kernel.
    Fused,
    /// The fused kernel without its waits for peers. Its result is wrong.
    FusedNowait,
    /// The fused kernel without its waits or its copies. Its result is wrong.
    FusedNowaitNomemcpy,
    /// Our fused operation in pieces, as it runs over NCCL.
    FusedNccl,
    /// The same pieces on cuBLAS, which is xformers' schedule.
    PerShard,
    /// The collective and our GEMM, one after the other.
    Unfused,
    /// The GEMM alone on cuBLAS, without the local sum that follows it for a reduce-scatter.
    CublasAlone,
}

impl Method {
    pub const ALL: [(Self, &str); 10] = [
        (Self::ComputeLowerBound, "compute_lower_bound"),
        (Self::CommsLowerBound, "comms_lower_bound"),
        (Self::NcclReference, "nccl_reference"),
        (Self::Fused, "fused"),
        (Self::FusedNowait, "fused_nowait"),
        (Self::FusedNowaitNomemcpy, "fused_nowait_nomemcpy"),
        (Self::FusedNccl, "fused_nccl"),
        (Self::PerShard, "per_shard_cublas"),
        (Self::Unfused, "unfused"),
        (Self::CublasAlone, "cublas_alone"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

/// How often to time each method.
#[derive(Clone, Copy, Debug)]
pub struct Rounds {
    pub rounds: u32,
    pub warmups: u32,
    pub iterations: u32,
}

/// One round of one method, on one rank.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub method: Method,
    /// When its measured iterations began, from the first round's start.
    pub start_us: f64,
    /// The time of one iteration.
    pub each_us: f64,
}

/// What a run found.
pub struct Measured {
    /// How rank 0's result compares with the references, for each weight.
    pub checks: Vec<CheckResult>,
    /// Methods that could not run, and why.
    pub skipped: Vec<(Method, String)>,
    /// Each rank's samples, in the order that they ran.
    pub samples: Vec<Vec<Sample>>,
}

impl Measured {
    /// A method's time in each round: that of its slowest rank.
    pub fn times_us(&self, method: Method) -> Vec<f64> {
        let slowest =
            |round: usize| self.samples.iter().map(|samples| samples[round].each_us).fold(0.0, f64::max);
        (0..self.samples[0].len())
            .filter(|&round| self.samples[0][round].method == method)
            .map(slowest)
            .collect()
    }
}

/// Rank 0 calls it between samples, with the number that it has taken and the number that it will take in all.
pub type ProgressListener<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Checks the fused result, then times every method in shuffled rounds.
pub fn measure(
    job: &Job,
    case: FusedCase,
    rounds: Rounds,
    progress: ProgressListener,
) -> Result<Option<Measured>> {
    if job.backend == Backend::Cpu {
        return job.run(|rank| on_cpu::measure(rank, case, rounds, progress));
    }
    job.run_on_gpus(|rank| {
        let benchmark = Benchmark::new(rank, case, u32::MAX)?;
        let with_allclose = true;
        let checks = benchmark.check(with_allclose)?;
        let skipped: Vec<_> = Method::ALL
            .iter()
            .filter_map(|&(method, _)| Some((method, benchmark.why_skipped(method)?)))
            .collect();
        let samples = in_rounds(rank, rounds, &skipped, progress, |method| {
            benchmark.time(method, rounds.warmups, rounds.iterations)
        })?;
        Ok(Measured { checks, skipped, samples })
    })
}

/// Times the methods in shuffled order. Every rank uses the same seed, so all run the same method at the same time.
fn in_rounds(
    rank: &dyn Rank,
    rounds: Rounds,
    skipped: &[(Method, String)],
    progress: ProgressListener,
    mut time: impl FnMut(Method) -> Result<f64>,
) -> Result<Vec<Vec<Sample>>> {
    let methods = Method::ALL
        .map(|(method, _)| method)
        .into_iter()
        .filter(|method| skipped.iter().all(|(other, _)| other != method));
    let mut order = methods.collect::<Vec<_>>().repeat(rounds.rounds as usize);
    let mut random = rand_mt::Mt::new(42);
    order.sort_by_cached_key(|_| random.next_u32());
    let origin = std::time::Instant::now();
    let total = order.len() as u64;
    let sample = |(done, method)| {
        if rank.rank() == 0 {
            progress(done, total);
        }
        let each_us = time(method)?;
        Ok(Sample {
            method,
            start_us: origin.elapsed().as_secs_f64() * 1e6 - each_us * f64::from(rounds.iterations),
            each_us,
        })
    };
    rank.all_gather_value(&(0..).zip(order).map(sample).collect::<Result<Vec<_>>>()?)
}
