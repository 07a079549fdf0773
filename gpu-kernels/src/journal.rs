//! How a step reports to the host without anyone waiting: its last kernel writes an entry in host memory.

/// The values of an entry, each a `u64`.
///
/// A value travels as two words: 32 of its bits in the low half of each, and the number of steps done in the high half.
/// The host sees from the words themselves that an entry is whole, which spares each step a fence across PCIe.
pub mod entry {
    /// The rank's status word.
    pub const STATUS: u64 = 0;
    /// When the step ended.
    pub const END: u64 = 1;
    /// The time at which the step began. Its other timestamps follow, and then its metrics (an f32 in each low half).
    pub const STAMPS: u64 = 2;

    /// Whether a word was written by this step.
    pub const fn is_of(word: u64, step: u64) -> bool {
        (word >> 32) as u32 == (step + 1) as u32
    }

    /// The value that two words carry.
    pub const fn value([low, high]: [u64; 2]) -> u64 {
        high << 32 | low as u32 as u64
    }
}

/// The argument of the `stamp` kernel, which stores the time.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    /// The address of the `u64` that gets the time, in nanoseconds.
    pub to: u64,
}

/// The argument of the `sleep` kernel, which holds its stream for a while.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sleep {
    /// How long, in cycles of its multiprocessor.
    pub cycles: u64,
    /// It ends early at this deadline, or when the rank is cancelled.
    pub deadline: crate::deadline::Deadline,
}

/// The argument of the `end_step` kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct EndStep {
    /// The address of the step number, which it raises by one.
    pub step: u64,
    /// The address of the rank's status word.
    pub status: u64,
    /// The address of the timestamps. The kernel sets the first to the current time, which is when the next step
    /// begins.
    pub stamps: u64,
    /// The address of the metrics.
    pub metrics: u64,
    /// The address of a ring of entries. Step `s` writes entry `s % entries`.
    pub ring: u64,
    /// The number of stamps.
    pub stamp_count: u32,
    /// The number of metrics.
    pub metric_count: u32,
    /// The number of entries, a power of two.
    pub entries: u32,
}

impl EndStep {
    /// Words in an entry.
    pub const fn entry_words(&self) -> u64 {
        2 * (entry::STAMPS + self.stamp_count as u64 + self.metric_count as u64)
    }
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::ptx::*;

    #[inline(always)]
    pub unsafe fn stamp(args: KernelParam<Stamp>) {
        if thread() == 0 {
            store_u64(args.read().to, global_timer());
        }
    }

    #[inline(always)]
    pub unsafe fn sleep(args: KernelParam<Sleep>) {
        let args = args.read();
        let start = clock64();
        args.deadline.wait_until(crate::deadline::NO_PEER, || clock64() - start >= args.cycles);
    }

    #[inline(always)]
    pub unsafe fn end_step(args: KernelParam<EndStep>) {
        let args = args.read();
        let step = load_u64(args.step);
        let status = load_u64(args.status);
        let end = global_timer();
        let first = args.ring + 8 * (step & u64::from(args.entries - 1)) * args.entry_words();
        let done = (step + 1) as u32;
        let report = |index: u64, value: u64| {
            store_relaxed_pairs(first + 16 * index, [value as u32, done, (value >> 32) as u32, done])
        };
        let mut index = lane();
        while index < args.stamp_count + args.metric_count {
            let value = match index.checked_sub(args.stamp_count) {
                None => load_u64(args.stamps + 8 * u64::from(index)),
                Some(metric) => load_u32(args.metrics + 4 * u64::from(metric)).into(),
            };
            report(entry::STAMPS + u64::from(index), value);
            index += 32;
        }
        sync_warp();
        if lane() == 0 {
            report(entry::STATUS, status);
            report(entry::END, end);
            store_u64(args.stamps, end);
            store_u64(args.step, step + 1);
        }
    }
}
