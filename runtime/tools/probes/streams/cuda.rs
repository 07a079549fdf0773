//! A rank's streams as [`Streams`].

use crate::Result;
use crate::backend::Rank;
use crate::cuda::CudaRank;
use crate::cuda::action::{Action, PrepareOptions};
use crate::cuda::memory::DeviceMemory;
use crate::cuda::stream::{Event, Stream};
use crate::error::require;
use crate::program::{Collective, Group, Mat, Work};
use crate::tools::probes::streams::{Needs, StreamId, Streams};
use gpu_kernels::journal::Sleep;
use gpu_kernels::table;
use std::rc::Rc;

/// It must not outlive the rank that made it: a communicator cannot be destroyed while a graph holds its collectives.
pub struct CudaTask(Action);

pub struct CudaStreams<'a> {
    rank: &'a CudaRank,
    group: Group,
    memory: Rc<DeviceMemory>,
    extra: Vec<Stream>,
}

impl<'a> CudaStreams<'a> {
    /// Every rank calls it, with no kernel running.
    pub fn open(rank: &'a CudaRank, group: Group, needs: Needs) -> Result<Self> {
        rank.transport(group)?;
        let memory =
            rank.keep_alive(DeviceMemory::filled(&rank.partition.gpu, rank.stream(), needs.bytes, u32::MAX)?);
        let extra: Vec<Stream> = (0..needs.extra_streams).map(|_| Stream::new(0)).collect::<Result<_>>()?;
        extra.iter().try_for_each(|stream| rank.wake(stream))?;
        rank.barrier().map(|()| Self { rank, group, memory, extra })
    }

    fn stream(&self, stream: StreamId) -> &Stream {
        let streams = &self.rank.partition.streams;
        streams.get(stream.0).unwrap_or_else(|| &self.extra[stream.0 - streams.len()])
    }
}

impl Streams for CudaStreams<'_> {
    type Event = Event;
    type Task = CudaTask;

    fn rank(&self) -> &dyn Rank {
        self.rank
    }

    fn group(&self) -> Group {
        self.group
    }

    fn address(&self) -> u64 {
        self.memory.address
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.memory.write(self.rank.stream(), address, bytes)
    }

    fn read(&self, address: u64, count: u64) -> Result<Vec<u8>> {
        self.rank.check_waits(self.group)?;
        self.memory.read(self.rank.stream(), address, count)
    }

    fn event(&self) -> Result<Event> {
        Event::timed()
    }

    fn collective(&self, collective: &Collective<Mat>) -> Result<CudaTask> {
        let DeviceMemory { address, bytes, .. } = &*self.memory;
        let mut inside = true;
        collective
            .map(|mat, _| inside &= mat.address >= *address && mat.address + mat.extent() <= address + bytes);
        require!(inside, "{} reaches outside the rank's memory", collective.name());
        let action = self.rank.prepare(&Work::Collective(collective.clone()), PrepareOptions::default())?;
        Ok(CudaTask(action.without_pdl()))
    }

    fn sleep(&self, cycles: u64) -> Result<CudaTask> {
        let launcher = &self.rank.launcher;
        let launch = launcher.launch(table::sleep, 1, Sleep { cycles, deadline: launcher.deadline(0) })?;
        Ok(CudaTask(Action::Launch(launch.without_pdl())))
    }

    fn graph(&self, tasks: &[&CudaTask]) -> Result<Option<CudaTask>> {
        let enqueue = || tasks.iter().try_for_each(|task| self.enqueue(StreamId::COMMUNICATION, task));
        self.rank.barrier()?;
        let graph = self
            .rank
            .guarded("capturing a graph", || self.stream(StreamId::COMMUNICATION).capture(enqueue))?;
        self.synchronize()?;
        self.rank.barrier()?;
        // SAFETY: passed on to the caller of `Action::enqueue`.
        Ok(Some(CudaTask(Action::Custom(Box::new(move |stream| unsafe { graph.replay(stream) })))))
    }

    fn enqueue(&self, stream: StreamId, task: &CudaTask) -> Result<()> {
        let stream = self.stream(stream);
        // SAFETY: a task touches only this memory, which the rank keeps alive, and freeing waits for every kernel.
        unsafe { self.rank.enqueue("starting a collective", &task.0, stream) }
    }

    fn record(&self, stream: StreamId, event: &Event) -> Result<()> {
        event.record(self.stream(stream))
    }

    fn hold(&self, stream: StreamId, until: &Event) -> Result<()> {
        self.stream(stream).wait_for(until)
    }

    fn has_passed(&self, event: &Event) -> Result<bool> {
        event.has_passed()
    }

    fn block(&self, event: &Event) -> Result<()> {
        self.rank.poll("a collective", || event.has_passed())
    }

    fn synchronize(&self) -> Result<()> {
        let mut streams = self.rank.partition.streams.iter().chain(&self.extra);
        streams.try_for_each(|stream| self.rank.poll("a collective", || stream.is_idle()))
    }

    fn microseconds(&self, start: &Event, end: &Event) -> Result<f64> {
        end.microseconds_since(start)
    }
}
