//! When a collective is complete, for the host and for each stream.

use super::harness::{Harness, microseconds, with_padding};
use super::streams::{AsyncCollective, Needs, StreamId, Streams};
use super::{Findings, Probe, check_repeats, check_size};
use crate::Result;
use crate::error::require;
use crate::launch::{Backend, Job};
use crate::program::{DType, Mat};
use crate::tools::row::{Row, medians, row};
use std::time::{Duration, Instant};

/// Each rank has four streams here, and a context has 32 hardware queues. Streams that share a queue wait for each other.
const MAX_SHARING_RANKS: usize = 8;

/// Prepares an in-place all-reduce, and runs it once as a warm-up.
fn warm_all_reduce<'a, S: Streams>(
    harness: &Harness<'a, S>,
    bytes: u64,
) -> Result<(Mat, AsyncCollective<'a, S>)> {
    let [data] = harness.lay_out(DType::F32, [bytes / 4]);
    let task = harness.all_reduce(data, data)?;
    harness.run(&[&task])?;
    Ok((data, AsyncCollective::new(harness.streams, task)?))
}

fn findings(rank: usize, rows: Vec<Row>) -> Findings {
    Findings(vec![(format!("rank{rank}.csv"), rows)])
}

/// Measures the host's time in each of three ways to call an all-reduce.
pub struct Timing {
    pub sizes_kib: Vec<u64>,
    pub cycles: u64,
    /// Whether a wait blocks the host as well as the stream.
    pub blocking_wait: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum CallStyle {
    /// Starting and waiting are one call.
    Synchronous,
    WaitOnHandle,
    SynchronizeDevice,
}

impl Timing {
    const STYLES: [(CallStyle, &str); 3] = [
        (CallStyle::Synchronous, "sync_api"),
        (CallStyle::WaitOnHandle, "async_wait"),
        (CallStyle::SynchronizeDevice, "async_device_sync"),
    ];

    /// Adds one call's times to a row.
    fn observe<S: Streams>(
        &self,
        harness: &Harness<S>,
        call: &mut AsyncCollective<S>,
        style: CallStyle,
        row: Row,
    ) -> Result<Row> {
        // A synchronous call has no handle to poll, and its enqueue and its wait cannot be timed apart.
        let unless_synchronous = |value: f64| if style == CallStyle::Synchronous { f64::NAN } else { value };
        harness.streams.record(StreamId::COMPUTE, &harness.start)?;
        let called = Instant::now();
        let handle = call.start()?;
        let enqueued = Instant::now();
        let poll = || {
            if style == CallStyle::Synchronous { Ok(f64::NAN) } else { handle.is_complete().map(f64::from) }
        };
        let after_enqueue = poll()?;
        let waiting = Instant::now();
        if style == CallStyle::SynchronizeDevice {
            harness.streams.synchronize()?;
        } else {
            handle.hold(StreamId::COMPUTE)?;
            if self.blocking_wait {
                handle.block()?;
            }
        }
        let waited = Instant::now();
        let after_wait = poll()?;
        let returned = Instant::now();
        let dependency_us = harness.stop(StreamId::COMPUTE)?;
        Ok(row
            .with("host_call_us", microseconds(called, returned))
            .with("host_enqueue_us", unless_synchronous(microseconds(called, enqueued)))
            .with("host_wait_or_sync_us", unless_synchronous(microseconds(waiting, waited)))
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
        Ok(Needs { bytes: with_padding(self.sizes_kib.iter().try_fold(0, larger)?), extra_streams: 0 })
    }

    fn measure<S: Streams>(&self, streams: &S) -> Result<Findings> {
        let harness = Harness::new(streams)?;
        let mut rows = Vec::new();
        for size_bytes in self.sizes_kib.iter().map(|kib| kib << 10) {
            let (data, mut call) = warm_all_reduce(&harness, size_bytes)?;
            for (style, mode) in Self::STYLES {
                for cycle in 0..self.cycles {
                    harness.fill(data)?;
                    harness.synchronize_ranks()?;
                    let row = row! { rank: harness.rank, cycle, size_bytes, mode, blocking_wait: self.blocking_wait };
                    rows.push(
                        self.observe(&harness, &mut call, style, row)?
                            .with("correct", harness.holds_sum(data)?),
                    );
                }
            }
        }
        Ok(findings(harness.rank, rows))
    }

    fn summary(&self, findings: &Findings) -> String {
        let times = ["host_call_us", "host_wait_or_sync_us", "stream_dependency_us", "completed_after_wait"];
        medians(findings.rows(".csv"), &["size_bytes", "mode"], &times)
    }
}

/// Shows that a wait blocks only one stream. A sleeping kernel delays the collective, so that there is time to see it.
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
        Ok(Needs {
            bytes: with_padding(check_size("--bytes-mib", self.bytes_mib, 1 << 20)?),
            extra_streams: 2,
        })
    }

    fn measure<S: Streams>(&self, streams: &S) -> Result<Findings> {
        let harness = Harness::new(streams)?;
        let size_bytes = self.bytes_mib << 20;
        let mut rows = Vec::new();
        let waiting = StreamId::extra(0);
        let free = StreamId::extra(1);
        let sleep = streams.sleep(self.sleep_cycles)?;
        let waiting_done = streams.event()?;
        let free_done = streams.event()?;
        // A stream's first use may allocate, which must not happen beside a kernel that waits for a peer.
        streams.record(waiting, &waiting_done)?;
        streams.record(free, &free_done)?;
        let (data, mut call) = warm_all_reduce(&harness, size_bytes)?;
        for cycle in 0..self.cycles {
            harness.fill(data)?;
            harness.synchronize_ranks()?;
            streams.record(StreamId::COMPUTE, &harness.start)?;
            streams.enqueue(StreamId::COMPUTE, &sleep)?;
            streams.record(StreamId::COMPUTE, &harness.end)?;

            let handle = call.start()?;
            let asked = Instant::now();
            handle.hold(waiting)?;
            let host_wait_us = microseconds(asked, Instant::now());
            streams.record(waiting, &waiting_done)?;
            streams.record(free, &free_done)?;
            streams.block(&free_done)?;
            let free_first = !streams.has_passed(&waiting_done)?;
            let completed_after_wait = handle.is_complete()?;

            streams.block(&waiting_done)?;
            let wait_held = handle.is_complete()?;
            streams.synchronize()?;
            rows.push(row! {
                rank: harness.rank,
                cycle,
                size_bytes,
                sleep_cycles: self.sleep_cycles,
                host_wait_us,
                sleep_gpu_us: streams.microseconds(&harness.start, &harness.end)?,
                completed_after_wait,
                free_stream_finished_before_wait_stream: free_first,
                correct: harness.holds_sum(data)? && wait_held,
            });
        }
        Ok(findings(harness.rank, rows))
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
