//! A rank on a GPU: its partition, its groups, and how it meets the others on the host.

use super::SmPartition;
use super::executor::CudaExecutor;
use super::launcher::Launcher;
use super::memory::DeviceMemory;
use super::nccl::Communicator;
use super::peer_access::PeerAccess;
use super::stream::Stream;
use super::transport::Link;
use super::window::PeerGroup;
use crate::Result;
use crate::backend::Mailbox;
use crate::backend::{Executor, Rank};
use crate::error::{error, require};
use crate::launch::Watchdog;
use crate::program::{Axis, Collective, DType, Group, Mat, Mesh, Operation, Program};
use gpu_kernels::deadline::{NO_PEER, TimedOut};
use gpu_kernels::peer::MAX_MEMBERS;
use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// What the other ranks are.
pub enum Peers {
    /// Threads that share this GPU's context. They allocate, load, capture and free only between barriers, since
    /// those calls may wait for a kernel that is waiting for them.
    Threads(Mailbox),
    Processes {
        rank: usize,
        size: usize,
        world: Communicator,
        watchdog: Watchdog,
        /// Whether collectives use NCCL, and not peer memory.
        over_nccl: bool,
    },
}

pub struct CudaRank {
    links: RefCell<BTreeMap<Group, Rc<Link>>>,
    allocations: RefCell<Vec<Rc<dyn Any>>>,
    pub(super) reach: RefCell<PeerAccess>,
    /// The number of the last op that began to communicate over NCCL.
    pub(super) last_begun: DeviceMemory,
    pub launcher: Launcher,
    pub partition: SmPartition,
    pub peers: Peers,
    /// What the counters in its windows start at.
    pub first_count: u32,
}

impl CudaRank {
    /// Binds the partition's context to this thread.
    pub fn new(partition: SmPartition, peers: Peers, timeout: Duration, first_count: u32) -> Result<Self> {
        partition.gpu.bind()?;
        let launcher =
            Launcher::new(&partition.gpu, &partition.streams[0], partition.multiprocessors, timeout)?;
        if matches!(peers, Peers::Threads(_)) {
            partition.streams.iter().try_for_each(|stream| launcher.wake(stream))?;
        }
        Ok(Self {
            links: RefCell::default(),
            allocations: RefCell::default(),
            reach: RefCell::default(),
            last_begun: DeviceMemory::filled(&partition.gpu, &partition.streams[0], 4, u32::MAX)?,
            launcher,
            partition,
            peers,
            first_count,
        })
    }

    /// The compute stream's stream.
    pub fn stream(&self) -> &Stream {
        &self.partition.streams[0]
    }

    pub fn over_nccl(&self) -> bool {
        matches!(self.peers, Peers::Processes { over_nccl: true, .. })
    }

    /// What a GEMM may take while a collective runs. A partition of a GPU is too small to divide.
    pub fn budget_beside_collective(&self) -> u32 {
        let all = self.partition.multiprocessors;
        if matches!(self.peers, Peers::Processes { .. }) { all - (all / 4).min(16) } else { all }
    }

    /// Fails if a kernel's wait for a member of this group ran out.
    pub fn check_waits(&self, group: Group) -> Result<()> {
        self.check_waits_after(self.stream(), group)
    }

    /// [`Self::check_waits`], which waits for this stream's work and not for the compute stream's.
    pub fn check_waits_after(&self, stream: &Stream, group: Group) -> Result<()> {
        match self.launcher.expired(stream)? {
            None => Ok(()),
            Some(TimedOut { peer: NO_PEER, .. }) => Err(error!(Timeout, "a kernel stalled or was cancelled")),
            Some(TimedOut { peer, .. }) => Err(error!(
                Timeout,
                "waited {:?} for rank {}",
                self.launcher.timeout,
                group.rank(peer as usize)
            )),
        }
    }

    /// Keeps an allocation past its owner's end. A rank that fails must not free memory on its way out: that waits
    /// for the other ranks' kernels, which wait for it.
    pub fn free_late<T: 'static>(&self, allocation: T) -> Rc<T> {
        let allocation = Rc::new(allocation);
        self.allocations.borrow_mut().push(allocation.clone());
        allocation
    }

    /// Frees what has outlived its owner. It is for between two barriers, with no kernel running.
    pub(super) fn free_retired(&self) {
        self.allocations.borrow_mut().retain(|allocation| Rc::strong_count(allocation) > 1);
    }

    /// Runs something that may block in NCCL under the watchdog, if this rank has one.
    pub fn guarded<T>(&self, what: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.peers {
            Peers::Threads(_) => call(),
            Peers::Processes { watchdog, .. } => watchdog.guard(what, call),
        }
    }

    /// A group's transport. The first time, every rank of the world must call it, each for its own group.
    pub fn link(&self, group: Group) -> Result<Rc<Link>> {
        require!(
            self.over_nccl() || self.uses_peer_memory(group)?,
            "peer memory joins up to {MAX_MEMBERS} ranks of one host, and not all of {group}: use --transport nccl"
        );
        if let Some(link) = self.links.borrow().get(&group) {
            return Ok(link.clone());
        }
        let link = Rc::new(if self.over_nccl() {
            self.nccl_link(group)?
        } else {
            Link::Peer(PeerGroup::open(self, group)?)
        });
        self.links.borrow_mut().insert(group, link.clone());
        Ok(link)
    }

    /// A new communicator for a group of processes.
    pub(super) fn nccl_link(&self, group: Group) -> Result<Link> {
        let Peers::Processes { world, .. } = &self.peers else {
            return Err(error!(Failed, "ranks that are threads cannot use NCCL"));
        };
        self.guarded(&format!("forming {group}"), || world.split(group)).map(Link::Nccl)
    }

    /// Polls until `done`. It gives up on a fault, on another rank's failure, and at the deadline.
    pub fn poll(&self, what: &str, done: impl FnMut() -> Result<bool>) -> Result<()> {
        self.wait(what, done).map_err(|error| self.abandon(error))
    }

    /// [`Self::poll`] that leaves it to the caller to abandon the run.
    pub(super) fn wait(&self, what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        const CHECK_EVERY: Duration = Duration::from_millis(20);
        // A wait in one of our kernels runs out first, and can name the rank that it waited for.
        let start = Instant::now();
        let limit = self.launcher.timeout + Duration::from_secs(2);
        let mut next_check = CHECK_EVERY;
        while !done()? {
            let waited = start.elapsed();
            if waited > next_check {
                self.check_health()?;
                next_check = waited + CHECK_EVERY;
            }
            if waited > limit {
                return Err(error!(Timeout, "{what} did not end within {:?}", self.launcher.timeout));
            }
            if waited < Duration::from_millis(50) {
                std::thread::yield_now()
            } else {
                std::thread::sleep(waited / 500)
            }
        }
        Ok(())
    }

    /// Waits for the compute stream, which every step ends on.
    pub fn drain(&self, what: &str) -> Result<()> {
        self.poll(what, || self.stream().is_idle())
    }

    fn check_health(&self) -> Result<()> {
        self.stream().is_idle()?;
        match &self.peers {
            Peers::Threads(mailbox) => mailbox.check(),
            Peers::Processes { world, .. } => self
                .links
                .borrow()
                .values()
                .filter_map(|link| link.communicator())
                .chain([world])
                .try_for_each(Communicator::check),
        }
    }

    /// Gets this rank's kernels off the GPU after a failure. NCCL's only leave with the process.
    pub fn abandon(&self, error: crate::Error) -> crate::Error {
        match &self.peers {
            Peers::Threads(mailbox) => {
                mailbox.cancel();
                let _ = self.launcher.cancel();
                error
            }
            Peers::Processes { watchdog, .. } => watchdog.exit(&error),
        }
    }

    /// Ends a run that went well. No rank frees a window while another may still write to it.
    pub fn finish(self) -> Result<()> {
        self.barrier()?;
        let Peers::Processes { world, watchdog, .. } = self.peers else { return Ok(()) };
        let groups = self.links.into_inner().into_values().filter_map(|link| match Rc::into_inner(link) {
            Some(Link::Nccl(communicator)) => Some(communicator),
            _ => None,
        });
        watchdog.guard("leaving NCCL", || groups.chain([world]).try_for_each(Communicator::destroy))
    }

    /// All ranks' bytes, which must be equally many, through NCCL.
    fn gather(&self, world: &Communicator, size: usize, bytes: &[u8], each: u64) -> Result<Vec<u8>> {
        let stream = self.stream();
        let words = each.div_ceil(4);
        let memory = DeviceMemory::filled(&self.partition.gpu, stream, 4 * words * size as u64, 0)?;
        let out = Mat::dense(memory.address, DType::U32, size as u64, words);
        let input = out.slice_rows(self.rank() as u64, 1);
        memory.write(stream, input.address, bytes)?;
        let group = Mesh::new(size, 1, 1).group(Axis::World, self.rank());
        let collective =
            Collective { group, operation: Operation::AllGather { input, out, counts: vec![1; size] } };
        // SAFETY: the memory outlives the wait, or the process ends.
        self.guarded("meeting the other ranks", || unsafe { world.enqueue(&collective, stream) })?;
        self.drain("meeting the other ranks")?;
        memory.read(stream, memory.address, out.extent())
    }
}

impl Rank for CudaRank {
    fn rank(&self) -> usize {
        match &self.peers {
            Peers::Threads(mailbox) => mailbox.rank,
            Peers::Processes { rank, .. } => *rank,
        }
    }

    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let (world, size) = match &self.peers {
            Peers::Threads(mailbox) => return mailbox.all_gather_bytes(bytes),
            Peers::Processes { world, size, .. } => (world, *size),
        };
        let lengths: Vec<u64> = bytemuck::pod_collect_to_vec(&self.gather(
            world,
            size,
            &(bytes.len() as u64).to_ne_bytes(),
            8,
        )?);
        let each = lengths.iter().fold(4, |most, &length| length.max(most)).next_multiple_of(4);
        let all = self.gather(world, size, &bytes, each)?;
        Ok(all
            .chunks(each as usize)
            .zip(lengths)
            .map(|(chunk, length)| chunk[..length as usize].to_vec())
            .collect())
    }

    fn barrier(&self) -> Result<()> {
        match &self.peers {
            Peers::Threads(mailbox) => mailbox.all_gather_bytes(Vec::new()).map(drop),
            Peers::Processes { world, watchdog, .. } => {
                watchdog.guard("meeting the other ranks", || world.barrier())
            }
        }
    }

    fn load<'a>(&'a self, program: &'a Program, timed: &[usize]) -> Result<Box<dyn Executor + 'a>> {
        Ok(Box::new(CudaExecutor::load(self, program, timed)?))
    }
}
