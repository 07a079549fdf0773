//! Runs a program on a rank's two streams. A step is one replay of a CUDA graph, unless NCCL needs
//! routed rows' counts on the host.

use super::CudaRank;
use super::driver::cu;
use super::feeder::Feeder;
use super::fused::Workspace;
use super::journal::{AHEAD, Journal};
use super::launcher::Launch;
use super::memory::DeviceMemory;
use super::stream::{Event, Graph};
use super::transport::Action;
use crate::backend::{Driver, Executor, Rank, Reporter, Step};
use crate::error::{error, require};
use crate::program::{Arena, Axis, Op, Program, StreamKind, StreamOrder, View, Work};
use crate::{Error, Result};
use gpu_kernels::watch::{Expired, NO_PEER};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

/// An op, ready for its stream.
struct Prepared {
    wait: Option<usize>,
    actions: Vec<Action>,
    /// Recorded after it, if an op of the other stream waits for it.
    done: Option<Event>,
}

pub struct CudaExecutor<'a> {
    graph: Option<Graph>,
    rank: &'a CudaRank,
    program: &'a Program,
    ops: Vec<Prepared>,
    begin_run: Launch,
    end_step: Launch,
    fork: Event,
    join: Event,
    journal: Rc<Journal>,
    feeder: Rc<Feeder>,
    steps_done: u64,
    arena: Arena,
    memory: Rc<DeviceMemory>,
    _workspaces: BTreeMap<Axis, Rc<Workspace>>,
}

impl<'a> CudaExecutor<'a> {
    pub fn load(rank: &'a CudaRank, program: &'a Program, timed: &[usize]) -> Result<Self> {
        let workspaces = open_groups(rank, program)?;
        let order = StreamOrder::new(program);
        let arena = Arena::new(program, &order);
        // NaN everywhere, so that reading what nothing wrote shows.
        let memory =
            rank.free_late(DeviceMemory::filled(&rank.partition.gpu, rank.stream(), arena.bytes, u32::MAX)?);
        let resolve = |view| arena.resolve(memory.address, view);
        let journal =
            rank.free_late(Journal::new(rank, resolve(program.step), resolve(program.metrics), timed.len())?);

        let feeder = rank.free_late(Feeder::new(rank, program.feed.map(resolve), program.stop.map(resolve))?);

        let launcher = &rank.launcher;
        let mut ops = Vec::<Prepared>::new();
        for (index, op) in program.ops.iter().enumerate() {
            let id = index as u32;
            let budget = if order.overlapped[index] { rank.budget_beside_collective() } else { u32::MAX };
            let actions = match op.work.map(|view, _| resolve(view)) {
                Work::Kernel(kernel) => launcher
                    .prepare(&kernel, id, budget)
                    .map(|all| all.into_iter().map(Action::Launch).collect()),
                Work::Collective(collective) => {
                    rank.link(collective.group)?.prepare_in_line(launcher, &collective, id)
                }
                Work::Fused(fused) => workspaces[&fused.collective.group.axis]
                    .prepare(rank, &fused, id, budget)
                    .map(|one| vec![one]),
            };
            let mut actions: Vec<Action> = actions.map_err(|error| error.within(op))?;
            if op.stream() == StreamKind::Communication || order.waits[index].is_some() {
                actions = actions.into_iter().map(Action::without_pdl).collect();
            }
            rank.mark(id, &mut actions);
            if let Ok(position) = timed.binary_search(&index) {
                actions.push(Action::Launch(journal.stamp(rank, position + 1)?));
            }
            if let Some(waited) = order.waits[index] {
                ops[waited].done = Some(Event::new()?);
            }
            ops.push(Prepared { wait: order.waits[index], actions, done: None });
        }

        let begin_run = journal.stamp(rank, 0)?;
        let end_step = journal.end_step(rank)?;
        let forks = program.ops.iter().any(|op| op.stream() == StreamKind::Communication);
        let end_step = if forks { end_step.without_pdl() } else { end_step };
        let fork = Event::new()?;
        let join = Event::new()?;
        let mut this = Self {
            graph: None,
            rank,
            program,
            ops,
            begin_run,
            end_step,
            fork,
            join,
            journal,
            feeder,
            steps_done: 0,
            arena,
            memory,
            _workspaces: workspaces,
        };
        let routed = |op: &Op| op.collective().is_some_and(|collective| collective.is_routed());
        let replays = !(rank.over_nccl() && program.ops.iter().any(routed));
        if replays {
            this.connect()?;
        }
        for (index, buffer) in program.buffers.iter().enumerate() {
            if let Some(initial) = &buffer.initial {
                this.memory.write(
                    rank.stream(),
                    this.memory.address + this.arena.offset(index),
                    &initial(),
                )?;
            }
        }
        rank.barrier()?;
        if replays {
            this.graph =
                Some(rank.guarded("capturing a step", || rank.stream().capture(|| this.enqueue(false)))?);
        }
        rank.stream().synchronize()?;
        rank.barrier()?;
        Ok(this)
    }

    /// NCCL connects at first use, so each of its collectives runs once, on whatever the memory holds.
    fn connect(&self) -> Result<()> {
        let actions = self.ops.iter().flat_map(|op| &op.actions);
        for action in actions.filter(|action| self.rank.over_nccl() && !matches!(action, Action::Launch(_))) {
            // SAFETY: see `Drop`.
            self.rank
                .guarded("connecting to the other ranks", || unsafe { action.enqueue(self.rank.stream()) })?;
        }
        let when = format_args!("connecting to the other ranks");
        self.rank.poll_program(self.program, when, || self.rank.stream().is_idle())
    }

    /// Gives the streams one step, to run or to capture.
    fn enqueue(&self, name_ranges: bool) -> Result<()> {
        let streams @ [compute, communication] = &self.rank.partition.streams;
        let forks = self.program.ops.iter().any(|op| op.stream() == StreamKind::Communication);
        if forks {
            communication.follow(compute, &self.fork)?;
        }
        for (op, prepared) in self.program.ops.iter().zip(&self.ops) {
            let stream = &streams[op.stream() as usize];
            let _range = name_ranges.then(|| nvtx::range!("{op}"));
            if let Some(event) = prepared.wait.and_then(|waited| self.ops[waited].done.as_ref()) {
                stream.wait_for(event)?;
            }
            // SAFETY: see `Drop`.
            let give = || prepared.actions.iter().try_for_each(|action| unsafe { action.enqueue(stream) });
            let blocks =
                |action: &Action| matches!(action, Action::Nccl(_, exchange) if exchange.is_routed());
            let given = if prepared.actions.iter().any(blocks) {
                self.rank.guarded(&format!("the wait for the row counts of {op}"), give)
            } else {
                give()
            };
            given.map_err(|error| error.within(op))?;
            prepared.done.iter().try_for_each(|event| event.record(stream))?;
        }
        if forks {
            compute.follow(communication, &self.join)?;
        }
        // SAFETY: see `Drop`.
        unsafe { self.end_step.enqueue(compute) }
    }

    /// Keeps the GPU a few steps ahead of the reports.
    fn steps(&mut self, steps: u64, graph: bool, driver: &mut dyn Driver) -> Result<()> {
        let done = self.read(self.program.step)?;
        self.steps_done = done.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
        self.journal.clear();
        let rank = self.rank;
        let mut end = self.steps_done + steps;
        let mut listens = true;
        let mut queued = self.steps_done;
        let mut since = Instant::now();
        // SAFETY: see `Drop`.
        unsafe { self.begin_run.enqueue(rank.stream())? };
        while self.steps_done < end {
            let step = self.steps_done;
            if queued < end.min(step + AHEAD) {
                self.feeder.feed(rank, queued, driver).map_err(|error| rank.abandon(error))?;
                let launched =
                    rank.guarded("launching a step", || match self.graph.as_ref().filter(|_| graph) {
                        // SAFETY: see `Drop`.
                        Some(graph) => unsafe { graph.replay(rank.stream()) },
                        None => self.enqueue(true),
                    });
                launched.map_err(|error| rank.abandon(error))?;
                queued += 1;
            } else {
                rank.poll_program(self.program, format_args!("step {step}"), || {
                    Ok(self.journal.has_ended(step))
                })?;
            }
            if self.journal.has_ended(step) {
                let host_us = std::mem::replace(&mut since, Instant::now()).elapsed().as_secs_f64() * 1e6;
                let ended = self
                    .journal
                    .read(step, host_us)
                    .map_err(|expired| rank.abandon(self.explain(expired)))?;
                // Some rank may have queued this far already, so all do.
                if listens && driver.report(ended).is_break() {
                    end = end.min(step + AHEAD);
                    listens = false;
                }
                self.steps_done += 1;
            }
        }
        rank.drain("a step")
    }

    fn explain(&self, Expired { op, peer }: Expired) -> Error {
        let timeout = self.rank.launcher.timeout;
        let step = self.steps_done;
        let Some(op) = self.program.ops.get(op as usize) else {
            return error!(Cancelled, "the run was cancelled");
        };
        match op.collective().filter(|_| peer != NO_PEER) {
            Some(collective) => {
                error!(
                    Timeout,
                    "step {step}: {op}: waited {timeout:?} for rank {}",
                    collective.group.rank(peer as usize)
                )
            }
            None => error!(Timeout, "step {step}: {op}: the kernel stalled"),
        }
    }
}

/// Forms, on every rank and in one order, each group that any rank's program uses, and workspaces for its fused ops.
fn open_groups(rank: &CudaRank, program: &Program) -> Result<BTreeMap<Axis, Rc<Workspace>>> {
    let larger = |a: [u64; 2], b: [u64; 2]| [a[0].max(b[0]), a[1].max(b[1])];
    let capacity = |op: &Op| {
        if let Work::Fused(fused) = op.work.map(|view, _| view.mat) { fused.capacity() } else { [0; 2] }
    };
    let needs = Axis::ALL.map(|axis| {
        let ops = program
            .ops
            .iter()
            .filter(|op| op.collective().is_some_and(|collective| collective.group.axis == axis));
        ops.map(capacity).reduce(larger)
    });
    let everyone = (rank as &dyn Rank).all_gather_value(&needs)?;
    let mut workspaces = BTreeMap::new();
    rank.free_retired();
    for (index, axis) in Axis::ALL.into_iter().enumerate() {
        let Some(capacity) = everyone.iter().filter_map(|needs| needs[index]).reduce(larger) else {
            continue;
        };
        let group = program.mesh.group(axis, program.rank);
        rank.link(group)?;
        if capacity != [0; 2] {
            workspaces.insert(axis, Workspace::open(rank, group, capacity, false)?);
        }
    }
    Ok(workspaces)
}

impl Executor for CudaExecutor<'_> {
    fn write(&mut self, view: View, bytes: &[u8]) -> Result<()> {
        let mat = self.arena.resolve(self.memory.address, view);
        require!(bytes.len() as u64 == mat.extent(), "{} bytes do not fill {mat:?}", bytes.len());
        self.memory.write(self.rank.stream(), mat.address, bytes)
    }

    fn read(&mut self, view: View) -> Result<Vec<u8>> {
        let mat = self.arena.resolve(self.memory.address, view);
        self.memory.read(self.rank.stream(), mat.address, mat.extent())
    }

    fn drive(&mut self, steps: u64, driver: &mut dyn Driver) -> Result<()> {
        self.steps(steps, true, driver)
    }

    /// One rank's stop may end the capture for all, so they meet round the start and before the stop.
    fn profile(&mut self, report: &mut dyn FnMut(Step)) -> Result<()> {
        self.rank.barrier()?;
        // SAFETY: neither call takes an argument.
        unsafe { cu!(cuProfilerStart())? };
        self.rank.barrier()?;
        self.steps(1, false, &mut Reporter(report))?;
        self.rank.barrier()?;
        unsafe { cu!(cuProfilerStop())? };
        self.rank.barrier()
    }
}

impl Drop for CudaExecutor<'_> {
    /// What was enqueued uses this executor's memory, so it must end first. After a failure it has been cancelled.
    fn drop(&mut self) {
        for stream in &self.rank.partition.streams {
            let _ = self.rank.guarded("ending the last step", || stream.synchronize());
        }
    }
}
