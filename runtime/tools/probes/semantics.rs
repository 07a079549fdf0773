//! When a collective is complete, for the host and for each stream.

use super::rig::{Rig, microseconds, room};
use super::{Findings, Probe, check_repeats, check_size};
use crate::Result;
use crate::error::require;
use crate::launch::{Backend, Job};
use crate::program::{DType, Mat};
use crate::tools::probes::streams::{Call, Needs, Queue, Queues};
use crate::tools::row::{Row, medians, row};
use std::time::{Duration, Instant};

/// Each has four streams here, and a context has 32 hardware queues. Streams that share one wait for each other.
const MAX_SHARING_RANKS: usize = 8;

/// An all-reduce in place, which has run once.
fn warm_all_reduce<'a, Q: Queues>(rig: &Rig<'a, Q>, bytes: u64) -> Result<(Mat, Call<'a, Q>)> {
    let [data] = rig.place(DType::F32, [bytes / 4]);
    let task = rig.all_reduce(data, data)?;
    rig.run(&[&task])?;
    Ok((data, Call::new(rig.queues, task)?))
}

fn findings(rank: usize, rows: Vec<Row>) -> Findings {
    Findings(vec![(format!("rank{rank}.csv"), rows)])
}

/// What the host pays for each of three ways to call an all-reduce.
pub struct Timing {
    pub sizes_kib: Vec<u64>,
    pub cycles: u64,
    /// Whether a wait blocks the host as well as the stream.
    pub blocking_wait: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Style {
    /// Starting and waiting are one call.
    Synchronous,
    WaitOnHandle,
    SynchronizeDevice,
}

impl Timing {
    const STYLES: [(Style, &str); 3] = [
        (Style::Synchronous, "sync_api"),
        (Style::WaitOnHandle, "async_wait"),
        (Style::SynchronizeDevice, "async_device_sync"),
    ];

    /// Adds one call's times to a row.
    fn observe<Q: Queues>(&self, rig: &Rig<Q>, call: &mut Call<Q>, style: Style, row: Row) -> Result<Row> {
        // The synchronous form gives its caller no handle to ask, and no moment between its halves.
        let seen = |value: f64| if style == Style::Synchronous { f64::NAN } else { value };
        rig.queues.record(Queue::COMPUTE, &rig.start)?;
        let called = Instant::now();
        let handle = call.start()?;
        let enqueued = Instant::now();
        let ask =
            || if style == Style::Synchronous { Ok(f64::NAN) } else { handle.is_complete().map(f64::from) };
        let after_enqueue = ask()?;
        let waiting = Instant::now();
        if style == Style::SynchronizeDevice {
            rig.queues.synchronize()?;
        } else {
            handle.hold(Queue::COMPUTE)?;
            if self.blocking_wait {
                handle.block()?;
            }
        }
        let waited = Instant::now();
        let after_wait = ask()?;
        let returned = Instant::now();
        let dependency_us = rig.stop(Queue::COMPUTE)?;
        Ok(row
            .with("host_call_us", microseconds(called, returned))
            .with("host_enqueue_us", seen(microseconds(called, enqueued)))
            .with("host_wait_or_sync_us", seen(microseconds(waiting, waited)))
            .with("stream_dependency_us", dependency_us)
            .with("completed_after_enqueue", after_enqueue)
            .with("completed_after_wait", after_wait))
    }
}

impl Probe for Timing {
    fn needs(&self, _job: &Job) -> Result<Needs> {
        check_repeats("--cycles", self.cycles, 1)?;
        let larger =
            |most: u64, &kib| check_size("a size in --sizes-kib", kib, 1 << 10).map(|bytes| most.max(bytes));
        Ok(Needs { bytes: room(self.sizes_kib.iter().try_fold(0, larger)?), extra_queues: 0 })
    }

    fn measure<Q: Queues>(&self, queues: &Q) -> Result<Findings> {
        let rig = Rig::new(queues)?;
        let mut rows = Vec::new();
        for size_bytes in self.sizes_kib.iter().map(|kib| kib << 10) {
            let (data, mut call) = warm_all_reduce(&rig, size_bytes)?;
            for (style, mode) in Self::STYLES {
                for cycle in 0..self.cycles {
                    rig.fill(data)?;
                    rig.align()?;
                    let row =
                        row! { rank: rig.rank, cycle, size_bytes, mode, blocking_wait: self.blocking_wait };
                    rows.push(
                        self.observe(&rig, &mut call, style, row)?.with("correct", rig.holds_sum(data)?),
                    );
                }
            }
        }
        Ok(findings(rig.rank, rows))
    }

    fn summary(&self, findings: &Findings) -> String {
        let times = ["host_call_us", "host_wait_or_sync_us", "stream_dependency_us", "completed_after_wait"];
        medians(findings.rows(".csv"), &["size_bytes", "mode"], &times)
    }
}

/// A wait holds one stream only. A sleep delays the collective, so that there is time to see it.
pub struct StreamScope {
    pub bytes_mib: u64,
    pub sleep_cycles: u64,
    pub cycles: u64,
}

impl Probe for StreamScope {
    fn needs(&self, job: &Job) -> Result<Needs> {
        check_repeats("--cycles", self.cycles, 1)?;
        let cycles = self.sleep_cycles;
        let timeout = job.timeout;
        require!(
            Duration::from_nanos(cycles) < timeout,
            "--sleep-cycles {cycles} may outlast the --timeout of {timeout:?}"
        );
        require!(
            job.backend != Backend::SharedGpu || job.world <= MAX_SHARING_RANKS,
            "{} ranks' streams do not fit in one GPU's hardware queues: the limit is {MAX_SHARING_RANKS} ranks",
            job.world
        );
        Ok(Needs { bytes: room(check_size("--bytes-mib", self.bytes_mib, 1 << 20)?), extra_queues: 2 })
    }

    fn measure<Q: Queues>(&self, queues: &Q) -> Result<Findings> {
        let rig = Rig::new(queues)?;
        let size_bytes = self.bytes_mib << 20;
        let mut rows = Vec::new();
        let waiting = Queue::extra(0);
        let free = Queue::extra(1);
        let sleep = queues.sleep(self.sleep_cycles)?;
        let waiting_done = queues.event()?;
        let free_done = queues.event()?;
        // A stream's first use may allocate, which must not happen beside a kernel that waits for a peer.
        queues.record(waiting, &waiting_done)?;
        queues.record(free, &free_done)?;
        let (data, mut call) = warm_all_reduce(&rig, size_bytes)?;
        for cycle in 0..self.cycles {
            rig.fill(data)?;
            rig.align()?;
            queues.record(Queue::COMPUTE, &rig.start)?;
            queues.enqueue(Queue::COMPUTE, &sleep)?;
            queues.record(Queue::COMPUTE, &rig.end)?;

            let handle = call.start()?;
            let asked = Instant::now();
            handle.hold(waiting)?;
            let host_wait_us = microseconds(asked, Instant::now());
            queues.record(waiting, &waiting_done)?;
            queues.record(free, &free_done)?;
            queues.block(&free_done)?;
            let free_first = !queues.has_passed(&waiting_done)?;
            let completed_after_wait = handle.is_complete()?;

            queues.block(&waiting_done)?;
            let wait_held = handle.is_complete()?;
            queues.synchronize()?;
            rows.push(row! {
                rank: rig.rank,
                cycle,
                size_bytes,
                sleep_cycles: self.sleep_cycles,
                host_wait_us,
                sleep_gpu_us: queues.microseconds(&rig.start, &rig.end)?,
                completed_after_wait,
                free_stream_finished_before_wait_stream: free_first,
                correct: rig.holds_sum(data)? && wait_held,
            });
        }
        Ok(findings(rig.rank, rows))
    }

    fn summary(&self, findings: &Findings) -> String {
        let count = |name| findings.rows(".csv").filter(|row| row.holds(name)).count();
        let all = findings.rows(".csv").count();
        let free_first = count("free_stream_finished_before_wait_stream");
        format!(
            "{}the free stream finished first in {free_first} of {all} calls\n\
             the host's wait returned before the collective ended in {} of {all}\n",
            medians(findings.rows(".csv"), &["size_bytes"], &["host_wait_us", "sleep_gpu_us"]),
            all - count("completed_after_wait")
        )
    }
}
