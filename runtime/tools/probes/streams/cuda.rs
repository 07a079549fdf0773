//! A rank's streams as [`Queues`].

use crate::Result;
use crate::backend::Rank;
use crate::cuda::CudaRank;
use crate::cuda::memory::DeviceMemory;
use crate::cuda::stream::{Event, Graph, Stream};
use crate::cuda::transport::{Action, Link};
use crate::error::require;
use crate::program::{Collective, Group, Mat};
use crate::tools::probes::streams::{Needs, Queue, Queues};
use gpu_kernels::journal::Sleep;
use gpu_kernels::table;
use std::rc::Rc;

/// It must not outlive the rank that made it: NCCL cannot be left while a graph holds its collectives.
pub struct Task(Kind);

enum Kind {
    Actions(Vec<Action>),
    Graph(Graph),
}

pub struct CudaQueues<'a> {
    rank: &'a CudaRank,
    group: Group,
    link: Rc<Link>,
    memory: Rc<DeviceMemory>,
    extra: Vec<Stream>,
}

impl<'a> CudaQueues<'a> {
    /// Every rank calls it, with no kernel running.
    pub fn open(rank: &'a CudaRank, group: Group, needs: Needs) -> Result<Self> {
        let link = rank.link(group)?;
        let memory =
            rank.free_late(DeviceMemory::filled(&rank.partition.gpu, rank.stream(), needs.bytes, u32::MAX)?);
        let extra: Vec<Stream> = (0..needs.extra_queues).map(|_| Stream::new(0)).collect::<Result<_>>()?;
        extra.iter().try_for_each(|stream| rank.launcher.wake(stream))?;
        rank.barrier().map(|()| Self { rank, group, link, memory, extra })
    }

    fn stream(&self, queue: Queue) -> &Stream {
        let streams = &self.rank.partition.streams;
        streams.get(queue.0).unwrap_or_else(|| &self.extra[queue.0 - streams.len()])
    }
}

impl Queues for CudaQueues<'_> {
    type Event = Event;
    type Task = Task;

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

    fn collective(&self, collective: &Collective<Mat>) -> Result<Task> {
        let DeviceMemory { address, bytes, .. } = &*self.memory;
        let mut inside = true;
        collective
            .map(|mat, _| inside &= mat.address >= *address && mat.address + mat.extent() <= address + bytes);
        require!(inside, "{} reaches outside the rank's memory", collective.name());
        Ok(Task(Kind::Actions(self.link.prepare(&self.rank.launcher, collective, 0)?)))
    }

    fn sleep(&self, cycles: u64) -> Result<Task> {
        let launcher = &self.rank.launcher;
        let launch = launcher.launch(table::sleep, 1, Sleep { cycles, deadline: launcher.deadline(0) })?;
        Ok(Task(Kind::Actions(vec![Action::Launch(launch.without_pdl())])))
    }

    fn graph(&self, tasks: &[&Task]) -> Result<Option<Task>> {
        let enqueue = || tasks.iter().try_for_each(|task| self.enqueue(Queue::COMMUNICATION, task));
        self.rank.barrier()?;
        let graph =
            self.rank.guarded("capturing a graph", || self.stream(Queue::COMMUNICATION).capture(enqueue))?;
        self.synchronize()?;
        self.rank.barrier().map(|()| Some(Task(Kind::Graph(graph))))
    }

    fn enqueue(&self, queue: Queue, task: &Task) -> Result<()> {
        let stream = self.stream(queue);
        // SAFETY: a task touches only this memory, which the rank frees late, and freeing waits for every kernel.
        self.rank.guarded("starting a collective", || unsafe {
            match &task.0 {
                Kind::Actions(actions) => actions.iter().try_for_each(|action| action.enqueue(stream)),
                Kind::Graph(graph) => graph.replay(stream),
            }
        })
    }

    fn record(&self, queue: Queue, event: &Event) -> Result<()> {
        event.record(self.stream(queue))
    }

    fn hold(&self, queue: Queue, until: &Event) -> Result<()> {
        self.stream(queue).wait_for(until)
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
