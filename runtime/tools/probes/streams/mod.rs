//! Collectives that run while the host goes on, over a GPU's streams or over threads that stand in for them.

mod cpu;
mod cuda;

pub use cpu::CpuQueues;
pub use cuda::CudaQueues;

use crate::Result;
use crate::backend::Rank;
use crate::program::{Collective, Group, Mat};

/// Work that runs in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queue(pub usize);

impl Queue {
    pub const COMPUTE: Self = Self(0);
    /// Every collective runs here, so that at most one is in flight.
    pub const COMMUNICATION: Self = Self(1);

    /// One of the [`Needs::extra_queues`].
    pub const fn extra(index: usize) -> Self {
        Self(2 + index)
    }
}

/// What a rank's queues are opened with.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub bytes: u64,
    /// Queues for events alone. Ranks that share a GPU have few hardware queues among them.
    pub extra_queues: usize,
}

/// One rank's memory and queues. Ranks make events and tasks, copy and meet only while their queues are idle, and
/// meet before they start a collective: those calls may wait for a kernel that is waiting for the caller.
pub trait Queues {
    /// A point in a queue. Recording it again does not move the waits that were given before.
    type Event;
    /// Something to give a queue, any number of times.
    type Task;

    fn rank(&self) -> &dyn Rank;

    /// All the ranks.
    fn group(&self) -> Group;

    /// Where its memory starts.
    fn address(&self) -> u64;

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;

    /// It fails if a wait ran out, since the bytes then mean nothing.
    fn read(&self, address: u64, count: u64) -> Result<Vec<u8>>;

    fn event(&self) -> Result<Self::Event>;

    /// A collective over its own memory, in which every message is one row of the same width.
    fn collective(&self, collective: &Collective<Mat>) -> Result<Self::Task>;

    /// Holds a queue for this many of the GPU's cycles, or as many nanoseconds on the CPU.
    fn sleep(&self, cycles: u64) -> Result<Self::Task>;

    /// Collectives that have run before, as one CUDA graph where there are graphs. Every rank calls it.
    fn graph(&self, tasks: &[&Self::Task]) -> Result<Option<Self::Task>>;

    fn enqueue(&self, queue: Queue, task: &Self::Task) -> Result<()>;

    fn record(&self, queue: Queue, event: &Self::Event) -> Result<()>;

    /// Makes a queue's later work wait, and returns at once.
    fn hold(&self, queue: Queue, until: &Self::Event) -> Result<()>;

    fn has_passed(&self, event: &Self::Event) -> Result<bool>;

    /// Blocks the host until an event has passed.
    fn block(&self, event: &Self::Event) -> Result<()>;

    /// Blocks the host until all of this rank's queues are idle.
    fn synchronize(&self) -> Result<()>;

    /// The time between two events that have passed.
    fn microseconds(&self, start: &Self::Event, end: &Self::Event) -> Result<f64>;
}

/// A collective with the events that tie it to other queues, so that starting it makes nothing.
pub struct Call<'a, Q: Queues> {
    queues: &'a Q,
    task: Q::Task,
    inputs_ready: Q::Event,
    done: Q::Event,
}

impl<'a, Q: Queues> Call<'a, Q> {
    pub fn new(queues: &'a Q, task: Q::Task) -> Result<Self> {
        Ok(Self { queues, task, inputs_ready: queues.event()?, done: queues.event()? })
    }

    /// Starts it after what the compute queue has been given so far. No queue waits for it.
    pub fn start(&mut self) -> Result<Handle<'_, Q>> {
        let queues = self.queues;
        queues.record(Queue::COMPUTE, &self.inputs_ready)?;
        queues.hold(Queue::COMMUNICATION, &self.inputs_ready)?;
        queues.enqueue(Queue::COMMUNICATION, &self.task)?;
        queues.record(Queue::COMMUNICATION, &self.done)?;
        Ok(Handle { queues, done: &self.done })
    }
}

/// A collective that has been started.
pub struct Handle<'a, Q: Queues> {
    queues: &'a Q,
    done: &'a Q::Event,
}

impl<Q: Queues> Handle<'_, Q> {
    pub fn is_complete(&self) -> Result<bool> {
        self.queues.has_passed(self.done)
    }

    /// Makes one queue's later work wait for it. The host and the other queues go on.
    pub fn hold(&self, queue: Queue) -> Result<()> {
        self.queues.hold(queue, self.done)
    }

    /// Blocks the host until it has ended.
    pub fn block(&self) -> Result<()> {
        self.queues.block(self.done)
    }
}
