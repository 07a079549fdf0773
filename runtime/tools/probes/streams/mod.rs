//! Collectives that run while the host goes on, over a GPU's streams or over threads that stand in for them.

mod cpu;
mod cuda;

pub use cpu::CpuStreams;
pub use cuda::CudaStreams;

use crate::Result;
use crate::backend::Rank;
use crate::program::{Collective, Group, Mat};

/// One of a rank's streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(pub usize);

impl StreamId {
    pub const COMPUTE: Self = Self(0);
    /// Every collective runs here, so that at most one is in flight.
    pub const COMMUNICATION: Self = Self(1);

    /// One of the [`Needs::extra_streams`].
    pub const fn extra(index: usize) -> Self {
        Self(2 + index)
    }
}

/// What a rank's streams are opened with.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub bytes: u64,
    /// The number of extra streams, which only record and wait for events. Ranks that share a GPU have few hardware
    /// queues among them.
    pub extra_streams: usize,
}

/// One rank's memory and streams. Ranks make events and tasks, copy and call barriers only while their streams are
/// idle, and pass a barrier before they start a collective: those calls may wait for a kernel that is waiting for
/// the caller.
pub trait Streams {
    /// A point in a stream. Recording it again does not move the waits that were given before.
    type Event;
    /// Prepared work that can be enqueued on a stream any number of times.
    type Task;

    fn rank(&self) -> &dyn Rank;

    /// All the ranks.
    fn group(&self) -> Group;

    /// Where its memory starts.
    fn address(&self) -> u64;

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;

    /// It fails if a kernel's wait for a peer timed out, since the bytes then mean nothing.
    fn read(&self, address: u64, count: u64) -> Result<Vec<u8>>;

    fn event(&self) -> Result<Self::Event>;

    /// A collective over its own memory, in which every message is one row of the same width.
    fn collective(&self, collective: &Collective<Mat>) -> Result<Self::Task>;

    /// Holds a stream for this many of the GPU's cycles, or as many nanoseconds on the CPU.
    fn sleep(&self, cycles: u64) -> Result<Self::Task>;

    /// Captures collectives that have already run once as one CUDA graph, or returns `None` on the CPU. Every rank
    /// calls it.
    fn graph(&self, tasks: &[&Self::Task]) -> Result<Option<Self::Task>>;

    fn enqueue(&self, stream: StreamId, task: &Self::Task) -> Result<()>;

    fn record(&self, stream: StreamId, event: &Self::Event) -> Result<()>;

    /// Makes a stream's later work wait for an event, as `cudaStreamWaitEvent` does. The host does not wait.
    fn hold(&self, stream: StreamId, until: &Self::Event) -> Result<()>;

    fn has_passed(&self, event: &Self::Event) -> Result<bool>;

    /// Blocks the host until an event has passed.
    fn block(&self, event: &Self::Event) -> Result<()>;

    /// Blocks the host until all of this rank's streams are idle.
    fn synchronize(&self) -> Result<()>;

    /// The time between two events that have passed.
    fn microseconds(&self, start: &Self::Event, end: &Self::Event) -> Result<f64>;
}

/// A collective with the events that order it against other streams, so that starting it allocates nothing.
pub struct AsyncCollective<'a, Q: Streams> {
    streams: &'a Q,
    task: Q::Task,
    inputs_ready: Q::Event,
    done: Q::Event,
}

impl<'a, Q: Streams> AsyncCollective<'a, Q> {
    pub fn new(streams: &'a Q, task: Q::Task) -> Result<Self> {
        Ok(Self { streams, task, inputs_ready: streams.event()?, done: streams.event()? })
    }

    /// Starts it after what the compute stream has been given so far. No stream waits for it.
    pub fn start(&mut self) -> Result<InFlight<'_, Q>> {
        let streams = self.streams;
        streams.record(StreamId::COMPUTE, &self.inputs_ready)?;
        streams.hold(StreamId::COMMUNICATION, &self.inputs_ready)?;
        streams.enqueue(StreamId::COMMUNICATION, &self.task)?;
        streams.record(StreamId::COMMUNICATION, &self.done)?;
        Ok(InFlight { streams, done: &self.done })
    }
}

/// A collective that has been started.
pub struct InFlight<'a, Q: Streams> {
    streams: &'a Q,
    done: &'a Q::Event,
}

impl<Q: Streams> InFlight<'_, Q> {
    pub fn is_complete(&self) -> Result<bool> {
        self.streams.has_passed(self.done)
    }

    /// Makes one stream's later work wait for it. The host and the other streams go on.
    pub fn hold(&self, stream: StreamId) -> Result<()> {
        self.streams.hold(stream, self.done)
    }

    /// Blocks the host until it has ended.
    pub fn block(&self) -> Result<()> {
        self.streams.block(self.done)
    }
}
