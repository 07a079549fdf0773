//! A rank on a GPU, and what it owns. Its other methods are in other files: `action.rs` prepares and enqueues work,
//! `transport.rs` forms groups, `peer_access.rs` decides on peer memory, and `wait.rs` waits and handles failure.

use super::executor::CudaExecutor;
use super::launcher::Launcher;
use super::memory::DeviceMemory;
use super::nccl::{self, NcclComm};
use super::peer_access::PeerAccess;
use super::stream::Stream;
use super::transport::GroupTransport;
use super::{NcclWorld, SmPartition};
use crate::Result;
use crate::backend::{Bootstrap, Executor, Mailbox, Rank};
use crate::error::require;
use crate::program::{Axis, Group, Mesh, Program};
use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};

/// What the other ranks are, and the [`Bootstrap`] that reaches them.
pub enum Peers {
    /// Threads that share this GPU's context. They allocate, load, capture and free only between barriers, since
    /// those calls may wait for a kernel that is waiting for them.
    Threads(Mailbox),
    /// Processes that have joined NCCL.
    Processes {
        world: NcclWorld,
        /// Whether collectives use NCCL too, and not peer memory.
        over_nccl: bool,
    },
    /// Processes that the caller has connected. They have no NCCL, so they communicate over peer memory.
    Attached(Box<dyn Bootstrap>),
}

impl Peers {
    fn bootstrap(&self) -> &dyn Bootstrap {
        match self {
            Self::Threads(mailbox) => mailbox,
            Self::Processes { world, .. } => world,
            Self::Attached(bootstrap) => &**bootstrap,
        }
    }
}

pub struct CudaRank {
    pub(super) transports: RefCell<BTreeMap<Group, Rc<GroupTransport>>>,
    /// What [`Self::keep_alive`] was given.
    allocations: RefCell<Vec<Rc<dyn Any>>>,
    /// The memory of its windows, which other ranks may still have mapped when this one has dropped a window.
    window_memory: RefCell<Vec<Rc<DeviceMemory>>>,
    pub(super) peer_access: RefCell<PeerAccess>,
    /// The number of the last op that began to communicate over NCCL.
    pub(super) last_nccl_op: DeviceMemory,
    pub launcher: Launcher,
    pub partition: SmPartition,
    pub(super) peers: Peers,
    /// The value that the counters in its peer memory start at.
    pub(super) initial_counter: u32,
}

impl CudaRank {
    /// Binds the partition's context to this thread. Processes must then call [`Self::discover_peers`].
    pub fn new(partition: SmPartition, peers: Peers, initial_counter: u32) -> Result<Self> {
        let gpu = &partition.gpu;
        let stream = &partition.streams[0];
        gpu.bind()?;
        let this = Self {
            transports: RefCell::default(),
            allocations: RefCell::default(),
            window_memory: RefCell::default(),
            peer_access: RefCell::default(),
            launcher: Launcher::new(gpu, stream, partition.multiprocessors, peers.bootstrap().timeout())?,
            last_nccl_op: DeviceMemory::filled(gpu, stream, 4, u32::MAX)?,
            partition,
            peers,
            initial_counter,
        };
        this.partition.streams.iter().try_for_each(|stream| this.wake(stream))?;
        Ok(this)
    }

    /// The compute stream.
    pub fn stream(&self) -> &Stream {
        &self.partition.streams[0]
    }

    /// The group of all ranks.
    pub fn world(&self) -> Group {
        let bootstrap = self.peers.bootstrap();
        Mesh::new(bootstrap.size(), 1, 1).group(Axis::World, bootstrap.rank())
    }

    /// Whether collectives go through NCCL.
    pub fn over_nccl(&self) -> bool {
        matches!(self.peers, Peers::Processes { over_nccl: true, .. })
    }

    /// Whether the ranks are threads in one CUDA context.
    pub fn shares_context(&self) -> bool {
        matches!(self.peers, Peers::Threads(_))
    }

    /// Warms up a new stream with an empty launch. Call it while no rank waits for another: in a shared context, the
    /// driver may hold a stream's first launch behind other ranks' kernels.
    ///
    /// The ranks do this one at a time. If eight warm up their streams at once, the driver still holds a later launch
    /// back in about one start of a hundred, and the ranks time out.
    pub fn wake(&self, stream: &Stream) -> Result<()> {
        static TURN: Mutex<()> = Mutex::new(());
        if !self.shares_context() {
            return Ok(());
        }
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        self.launcher.wake(stream)
    }

    /// The SMs that a GEMM may take while a collective runs. Ranks that share a context have too few SMs to reserve
    /// any, so their GEMMs take all.
    pub fn sms_beside_collective(&self) -> u32 {
        let all = self.partition.multiprocessors;
        if self.shares_context() { all } else { all - self.sms_for_collectives().min(all / 2) }
    }

    /// The SMs that its collectives take, if it has a GPU's whole context.
    pub(super) fn sms_for_collectives(&self) -> u32 {
        let sms = self.partition.sms_for_collectives();
        if self.over_nccl() { nccl::sms_taken(sms) } else { sms }
    }

    /// Keeps an allocation alive after its owner has dropped it. A rank that fails must not free memory on its way
    /// out, because freeing waits for the other ranks' kernels, which wait for this rank.
    pub fn keep_alive<T: 'static>(&self, allocation: T) -> Rc<T> {
        let allocation = Rc::new(allocation);
        self.allocations.borrow_mut().push(allocation.clone());
        allocation
    }

    /// Keeps an allocation alive for as long as other ranks may have it mapped. If [`Self::keep_alive`] holds it, this
    /// takes it over.
    pub(super) fn keep_while_mapped(&self, memory: &Rc<DeviceMemory>) {
        let is_other = |kept: *const ()| kept != Rc::as_ptr(memory).cast();
        self.allocations.borrow_mut().retain(|kept| is_other(Rc::as_ptr(kept).cast()));
        let mut window_memory = self.window_memory.borrow_mut();
        window_memory.retain(|kept| is_other(Rc::as_ptr(kept).cast()));
        window_memory.push(memory.clone());
    }

    /// Frees the allocations that only [`Self::keep_alive`] still holds, and the windows that were dropped. Every
    /// rank calls it, between two barriers and with no kernel running.
    pub(super) fn free_unused(&self) -> Result<()> {
        self.allocations.borrow_mut().retain(|allocation| Rc::strong_count(allocation) > 1);
        // A dropped window has unmapped the other ranks' memory. CUDA IPC needs all of them to have done so before any
        // frees its own. Ranks open windows together, so either all have some or none has.
        if !self.window_memory.borrow().is_empty() {
            self.barrier()?;
            self.window_memory.borrow_mut().retain(|memory| Rc::strong_count(memory) > 1);
        }
        Ok(())
    }

    /// Shuts down a process's rank after a successful run. Its peer memory is freed only once no other rank has it
    /// mapped, so it is leaked if another rank never reaches the barrier.
    pub fn finish(self) -> Result<()> {
        let this = ManuallyDrop::new(self);
        this.barrier()?;
        let transports = this.transports.take().into_values();
        let mut groups = transports.filter_map(|transport| Rc::into_inner(transport)?.into_nccl());
        this.guarded("leaving NCCL", || groups.try_for_each(NcclComm::destroy))?;
        this.free_unused()?;

        let this = ManuallyDrop::into_inner(this);
        let Peers::Processes { world, .. } = this.peers else { return Ok(()) };
        world.watchdog.guard("leaving NCCL", || world.comm.destroy())
    }
}

impl Rank for CudaRank {
    fn rank(&self) -> usize {
        self.peers.bootstrap().rank()
    }

    fn size(&self) -> usize {
        self.peers.bootstrap().size()
    }

    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let bootstrap = self.peers.bootstrap();
        let all = bootstrap.all_gather_bytes(bytes)?;
        let size = bootstrap.size();
        require!(all.len() == size, "the bootstrap's all-gather gave {} parts for {size} ranks", all.len());
        Ok(all)
    }

    fn barrier(&self) -> Result<()> {
        self.peers.bootstrap().barrier()
    }

    fn load<'a>(&'a self, program: &'a Program, timed: &[usize]) -> Result<Box<dyn Executor + 'a>> {
        Ok(Box::new(CudaExecutor::load(self, program, timed)?))
    }
}
