//! Each step's times, metrics and status. The step's last kernel writes them to a ring in pinned memory, so the host
//! reads them while later steps stay queued.

use super::CudaRank;
use super::launcher::Launch;
use super::memory::{DeviceMemory, PinnedMemory};
use crate::Result;
use crate::backend::Step;
use crate::program::Mat;
use gpu_kernels::deadline::TimedOut;
use gpu_kernels::journal::{EndStep, Stamp, entry};
use gpu_kernels::table;
use std::sync::atomic::{AtomicU64, Ordering};

/// How many steps may be queued and not yet read.
pub const MAX_QUEUED_STEPS: u64 = 4;

pub struct StepReports {
    args: EndStep,
    ring: PinnedMemory,
    _stamps: DeviceMemory,
}

impl StepReports {
    /// `step` and `metrics` are the routine's step counter and row of metrics, and `timed` is its number of timed ops.
    pub fn new(rank: &CudaRank, step: Mat, metrics: Mat, timed: usize) -> Result<Self> {
        let stamps = DeviceMemory::filled(&rank.partition.gpu, rank.stream(), 8 * (timed as u64 + 1), 0)?;
        let mut args = EndStep {
            step: step.address,
            status: rank.launcher.deadline(0).status,
            stamps: stamps.address,
            metrics: metrics.address,
            ring: 0,
            stamp_count: timed as u32 + 1,
            metric_count: metrics.cols as u32,
            entries: MAX_QUEUED_STEPS as u32,
        };
        let ring = PinnedMemory::new(&rank.partition.gpu, (MAX_QUEUED_STEPS * args.entry_words()) as usize)?;
        args.ring = ring.address;
        Ok(Self { args, ring, _stamps: stamps })
    }

    /// The launch that records timestamp `index`. Timestamp 0 is the start of a run, and those of the timed ops follow.
    pub fn stamp(&self, rank: &CudaRank, index: usize) -> Result<Launch> {
        rank.launcher
            .launch(table::stamp, 1, Stamp { to: self.args.stamps + 8 * index as u64 })
            .map(Launch::without_pdl)
    }

    /// The launch that ends a step.
    pub fn end_step(&self, rank: &CudaRank) -> Result<Launch> {
        rank.launcher.launch(table::end_step, 1, self.args)
    }

    fn entry(&self, step: u64) -> &[AtomicU64] {
        let words = self.args.entry_words() as usize;
        &self.ring.words()[(step % MAX_QUEUED_STEPS) as usize * words..][..words]
    }

    /// Forgets the steps that have ended, since the host may set the step number back.
    pub fn clear(&self) {
        self.ring.words().iter().for_each(|word| word.store(0, Ordering::Relaxed));
    }

    pub fn has_ended(&self, step: u64) -> bool {
        self.entry(step).iter().all(|word| entry::is_of(word.load(Ordering::Acquire), step))
    }

    /// The report of a step that has ended, or the wait that timed out in it.
    pub fn read(&self, step: u64, host_us: f64) -> Result<Step, TimedOut> {
        let value =
            |pair: &[AtomicU64; 2]| entry::value(pair.each_ref().map(|word| word.load(Ordering::Relaxed)));
        let values: Vec<u64> = self.entry(step).as_chunks().0.iter().map(value).collect();
        if let Some(expired) = TimedOut::decode(values[entry::STATUS as usize]) {
            return Err(expired);
        }
        let (stamps, metrics) = values[entry::STAMPS as usize..].split_at(self.args.stamp_count as usize);
        let since_start = |time: &u64| time.saturating_sub(stamps[0]) as f64 / 1e3;
        Ok(Step {
            began_ns: stamps[0],
            device_us: since_start(&values[entry::END as usize]),
            host_us,
            op_ends_us: stamps[1..].iter().map(since_start).collect(),
            metrics: metrics.iter().map(|&bits| f32::from_bits(bits as u32)).collect(),
        })
    }
}
