//! Streams and events with no GPU: a stream is a thread.

use crate::backend::Mailbox;
use crate::backend::Rank;
use crate::cpu::{CpuRank, run_collective};
use crate::error::error;
use crate::program::kernels::HostMemory;
use crate::program::{Collective, Group, Mat};
use crate::tools::probes::streams::{Needs, StreamId, Streams};
use crate::{Error, Result};
use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// A mailbox holds a copy of a message for each member, so long messages go in pieces of this many elements.
const PIECE: u64 = 1 << 16;

/// When a stream reached an event. It is unset until then.
type EventTime = Arc<OnceLock<Instant>>;
type CpuTask = Arc<dyn Fn(&SharedState) -> Result<()> + Send + Sync>;

/// What a stream's thread is sent.
enum StreamOp {
    Run(CpuTask),
    Record(EventTime),
    Wait(EventTime),
}

/// What a rank's streams have in common.
pub struct SharedState {
    memory: Mutex<HostMemory>,
    mailbox: Mailbox,
    /// After a failure work is skipped and events still pass, so that no wait is left hanging.
    failure: OnceLock<Error>,
}

impl SharedState {
    fn memory(&self) -> MutexGuard<'_, HostMemory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn execute(&self, op: StreamOp) {
        match op {
            StreamOp::Run(_) if self.failure.get().is_some() => {}
            StreamOp::Run(work) => {
                if let Err(error) = self.mailbox.supervise(|| work(self)) {
                    self.failure.get_or_init(|| error);
                }
            }
            StreamOp::Record(time) => _ = time.set(Instant::now()),
            StreamOp::Wait(time) => _ = time.wait(),
        }
    }
}

pub struct CpuStreams<'a> {
    rank: &'a CpuRank,
    group: Group,
    state: Arc<SharedState>,
    workers: Vec<(mpsc::Sender<StreamOp>, JoinHandle<()>)>,
}

impl<'a> CpuStreams<'a> {
    pub fn open(rank: &'a CpuRank, group: Group, needs: Needs) -> Result<Self> {
        let memory = Mutex::new(HostMemory::new(needs.bytes)?);
        let state = Arc::new(SharedState { memory, mailbox: rank.0.clone(), failure: OnceLock::new() });
        let start = |_| {
            let (sender, ops) = mpsc::channel();
            let state = state.clone();
            let thread =
                std::thread::Builder::new().spawn(move || ops.iter().for_each(|op| state.execute(op)));
            Ok((sender, thread.map_err(|cause| error!(Failed, "a thread cannot be started: {cause}"))?))
        };
        let workers = (0..StreamId::extra(needs.extra_streams).0).map(start).collect::<Result<_>>()?;
        Ok(Self { rank, group, state, workers })
    }

    fn push(&self, stream: StreamId, op: StreamOp) -> Result<()> {
        self.workers[stream.0].0.send(op).map_err(|_| error!(Failed, "a stream's thread has ended"))
    }
}

impl Streams for CpuStreams<'_> {
    type Event = RefCell<EventTime>;
    type Task = CpuTask;

    fn rank(&self) -> &dyn Rank {
        self.rank
    }

    fn group(&self) -> Group {
        self.group
    }

    fn address(&self) -> u64 {
        0
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.state.memory().bytes_mut(address, bytes.len() as u64).copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, address: u64, count: u64) -> Result<Vec<u8>> {
        self.state.check().map(|()| self.state.memory().bytes(address, count).to_vec())
    }

    /// Like the driver's, it counts as passed until it is recorded.
    fn event(&self) -> Result<Self::Event> {
        Ok(RefCell::new(Arc::new(Instant::now().into())))
    }

    fn collective(&self, collective: &Collective<Mat>) -> Result<CpuTask> {
        collective.validate()?;
        let width = collective.messages().0.first().map_or(0, |send| send.data.cols);
        let piece = |first| collective.map(|mat, _| mat.slice_cols(first, PIECE.min(width - first)));
        let pieces: Vec<_> = (0..width).step_by(PIECE as usize).map(piece).collect();
        Ok(Arc::new(move |state| {
            pieces.iter().try_for_each(|piece| run_collective(&mut state.memory(), &state.mailbox, piece))
        }))
    }

    fn sleep(&self, cycles: u64) -> Result<CpuTask> {
        Ok(Arc::new(move |state| {
            let start = Instant::now();
            while let Some(left) = Duration::from_nanos(cycles).checked_sub(start.elapsed()) {
                state.mailbox.check()?;
                std::thread::sleep(left.min(Duration::from_millis(20)));
            }
            Ok(())
        }))
    }

    fn graph(&self, _tasks: &[&CpuTask]) -> Result<Option<CpuTask>> {
        Ok(None)
    }

    fn enqueue(&self, stream: StreamId, task: &CpuTask) -> Result<()> {
        self.push(stream, StreamOp::Run(task.clone()))
    }

    fn record(&self, stream: StreamId, event: &Self::Event) -> Result<()> {
        event.take();
        self.push(stream, StreamOp::Record(event.borrow().clone()))
    }

    fn hold(&self, stream: StreamId, until: &Self::Event) -> Result<()> {
        self.push(stream, StreamOp::Wait(until.borrow().clone()))
    }

    fn has_passed(&self, event: &Self::Event) -> Result<bool> {
        let passed = event.borrow().get().is_some();
        self.state.check().map(|()| passed)
    }

    /// It cannot hang, because a collective's waits time out in the mailbox.
    fn block(&self, event: &Self::Event) -> Result<()> {
        event.borrow().wait();
        self.state.check()
    }

    fn synchronize(&self) -> Result<()> {
        let event = self.event()?;
        (0..self.workers.len()).try_for_each(|stream| {
            self.record(StreamId(stream), &event)?;
            self.block(&event)
        })
    }

    fn microseconds(&self, start: &Self::Event, end: &Self::Event) -> Result<f64> {
        let [start, end] = [start, end].map(|event| *event.borrow().wait());
        Ok(end.duration_since(start).as_nanos() as f64 / 1e3)
    }
}

impl Drop for CpuStreams<'_> {
    fn drop(&mut self) {
        for (sender, thread) in self.workers.drain(..) {
            drop(sender);
            let _ = thread.join();
        }
    }
}
