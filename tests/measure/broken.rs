//! Probes over a transport that is wrong on purpose.

use crate::ranks::{PEER, job, turn};
use std::time::Duration;
use warpweave::backend::Rank;
use warpweave::launch::{Backend, Job};
use warpweave::program::{Collective, DType, Group, Mat};
use warpweave::tools::probes::streams::{Needs, StreamId, Streams};
use warpweave::tools::probes::{
    self, Affinity, Collectives, Findings, Pattern, Probe, Section, SizeSweep, StreamScope, Timing,
};
use warpweave::{ErrorKind, Result};

#[derive(Clone, Copy, PartialEq)]
enum InjectedFault {
    None,
    /// Every message lacks its last element.
    Short,
    /// A stream that is told to wait goes on.
    NoWait,
    /// Rank 1 starts nothing.
    Absent,
}

/// A probe or its streams, with a fault.
struct Faulty<'a, T>(&'a T, InjectedFault);

impl<P: Probe> Probe for Faulty<'_, P> {
    fn needs(&self, job: &Job) -> Result<Needs> {
        self.0.needs(job)
    }

    fn measure<S: Streams>(&self, streams: &S) -> Result<Findings> {
        self.0.measure(&Faulty(streams, self.1))
    }

    fn summary(&self, findings: &Findings) -> String {
        self.0.summary(findings)
    }
}

macro_rules! unchanged {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($argument: $type),*) -> $result { self.0.$name($($argument),*) })*
    };
}

impl<S: Streams> Streams for Faulty<'_, S> {
    type Event = S::Event;
    type Task = S::Task;

    fn collective(&self, collective: &Collective<Mat>) -> Result<S::Task> {
        self.0.collective(
            &collective.map(|mat, _| mat.slice_cols(0, mat.cols - u64::from(self.1 == InjectedFault::Short))),
        )
    }

    fn hold(&self, stream: StreamId, until: &S::Event) -> Result<()> {
        if self.1 == InjectedFault::NoWait && stream == StreamId::extra(0) {
            Ok(())
        } else {
            self.0.hold(stream, until)
        }
    }

    fn enqueue(&self, stream: StreamId, task: &S::Task) -> Result<()> {
        if self.1 == InjectedFault::Absent && self.group().me == 1 {
            std::thread::sleep(Duration::from_secs(2));
            return Ok(());
        }
        self.0.enqueue(stream, task)
    }

    unchanged! {
        fn rank() -> &dyn Rank;
        fn group() -> Group;
        fn address() -> u64;
        fn write(address: u64, bytes: &[u8]) -> Result<()>;
        fn read(address: u64, count: u64) -> Result<Vec<u8>>;
        fn event() -> Result<S::Event>;
        fn sleep(cycles: u64) -> Result<S::Task>;
        fn graph(tasks: &[&S::Task]) -> Result<Option<S::Task>>;
        fn record(stream: StreamId, event: &S::Event) -> Result<()>;
        fn has_passed(event: &S::Event) -> Result<bool>;
        fn block(event: &S::Event) -> Result<()>;
        fn synchronize() -> Result<()>;
        fn microseconds(start: &S::Event, end: &S::Event) -> Result<f64>;
    }
}

/// Checks that a probe passes without the fault and fails with it, and returns the findings of the failure.
#[track_caller]
fn fails(probe: &impl Probe, fault: InjectedFault) -> Findings {
    let run = |fault| probes::run(&job(Backend::Cpu, 4), &Faulty(probe, fault)).unwrap().unwrap();
    run(InjectedFault::None).require_correct().unwrap();
    let findings = run(fault);
    assert_eq!(findings.require_correct().unwrap_err().kind(), ErrorKind::Failed);
    findings
}

fn sweep() -> SizeSweep {
    use Pattern::*;
    let patterns = vec![AllReduce, AllGather, ReduceScatter, AllToAll, SendRecv];
    SizeSweep {
        patterns,
        dtype: DType::F16,
        min_bytes: 4096,
        max_bytes: 4096,
        factor: 2,
        cycles: 1,
        warmups: 1,
    }
}

#[test]
fn every_probe_notices_one_missing_element() {
    fails(&Timing { sizes_kib: vec![1], cycles: 1, blocking_wait: false }, InjectedFault::Short);
    fails(&StreamScope { bytes_mib: 1, sleep_cycles: 0, cycles: 1 }, InjectedFault::Short);
    for section in
        [Section::Async, Section::Decomposition, Section::Fragmentation, Section::Decode, Section::Numerics]
    {
        let probe = Collectives {
            sections: vec![section],
            cycles: 1,
            warmups: 0,
            decode_collectives: 2,
            affinity: Affinity::choose(None, 4).unwrap(),
            fragmentation_mib: 1,
            fragment_counts: vec![1, 4],
        };
        let findings = fails(&probe, InjectedFault::Short);
        assert!(!findings.rows("_contracts.csv").any(|row| row.holds("correct")), "{section:?}");
    }
}

#[test]
fn the_sweep_counts_each_missing_element() {
    let findings = fails(&sweep(), InjectedFault::Short);
    assert!(findings.rows(".csv").map(|row| row.text("wrong")).eq(["4", "16", "4", "16", "4"]));
}

#[test]
fn a_wait_that_does_not_hold_its_stream_fails() {
    fails(&StreamScope { bytes_mib: 1, sleep_cycles: 1_000_000_000, cycles: 1 }, InjectedFault::NoWait);
}

fn an_absent_rank_is_named(backend: Backend) {
    let _turn = turn(backend);
    let job = Job { timeout: Duration::from_secs(1), ..job(backend, 2) };
    let error = probes::run(&job, &Faulty(&sweep(), InjectedFault::Absent)).unwrap_err();
    assert!(error.kind() == ErrorKind::Timeout && error.to_string().contains("for rank 1"), "{error}");
}

#[test]
fn an_absent_rank_is_named_on_the_cpu() {
    an_absent_rank_is_named(Backend::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn an_absent_rank_is_named_on_the_gpu() {
    an_absent_rank_is_named(PEER);
}
