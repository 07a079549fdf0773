//! Runs a program on a rank's two streams. A step is one replay of a CUDA graph.

use super::driver::cu;
use super::journal::{AHEAD, Journal};
use super::launcher::Launch;
use super::memory::DeviceMemory;
use super::stream::{Event, Graph};
use super::transport::Action;
use super::{CudaRank, Peers};
use crate::error::{error, require};
use crate::executor::{Executor, Rank, Step};
use crate::plan::{Arena, Axis, Lanes, Program, View, Work};
use crate::{Error, Result};
use gpu_kernels::watch::{Expired, NO_PEER};
use std::rc::Rc;
use std::time::Instant;

/// What a product leaves to a collective beside it, where a rank has a whole GPU. A share is too small to divide.
const RESERVED_MULTIPROCESSORS: u32 = 16;

/// An op, ready for its lane.
struct Prepared {
    wait: Option<usize>,
    actions: Vec<Action>,
    /// Recorded after it, if an op of the other lane waits for it.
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
    steps_done: u64,
    arena: Arena,
    memory: Rc<DeviceMemory>,
}

impl<'a> CudaExecutor<'a> {
    pub fn load(rank: &'a CudaRank, program: &'a Program, timed: &[usize]) -> Result<Self> {
        open_groups(rank, program)?;
        rank.free_retired();
        let lanes = Lanes::new(program);
        let arena = Arena::new(program, &lanes);
        // NaN everywhere, so that reading what nothing wrote shows.
        let memory =
            rank.free_late(DeviceMemory::filled(&rank.share.gpu, rank.stream(), arena.bytes, u32::MAX)?);
        let resolve = |view| arena.resolve(memory.address, view);
        let journal =
            rank.free_late(Journal::new(rank, resolve(program.step), resolve(program.metrics), timed.len())?);

        let (launcher, mut ops) = (&rank.launcher, Vec::<Prepared>::new());
        let reserved =
            if matches!(rank.peers, Peers::Processes { .. }) { RESERVED_MULTIPROCESSORS } else { 0 };
        for (index, op) in program.ops.iter().enumerate() {
            let budget = launcher.multiprocessors
                - if lanes.overlapped[index] { reserved.min(launcher.multiprocessors / 4) } else { 0 };
            let mut actions = match op.work.map(|view, _| resolve(view)) {
                Work::Kernel(kernel) => {
                    let action = |launch: Launch| {
                        Action::Launch(if lanes.waits[index].is_some() { launch.in_turn() } else { launch })
                    };
                    launcher
                        .prepare(&kernel, index as u32, budget)
                        .map(|all| all.into_iter().map(action).collect())
                }
                Work::Collective(collective) => {
                    rank.link(collective.group)?.prepare(launcher, &collective, index as u32)
                }
            }
            .map_err(|error| error.within(op))?;
            if let Ok(position) = timed.binary_search(&index) {
                actions.push(Action::Launch(journal.stamp(rank, position + 1)?));
            }
            if let Some(waited) = lanes.waits[index] {
                ops[waited].done = Some(Event::new()?);
            }
            ops.push(Prepared { wait: lanes.waits[index], actions, done: None });
        }

        let (begin_run, end_step) = (journal.stamp(rank, 0)?, journal.end_step(rank)?);
        let (fork, join) = (Event::new()?, Event::new()?);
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
            steps_done: 0,
            arena,
            memory,
        };
        this.connect()?;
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
        this.graph =
            Some(rank.guarded("capturing a step", || rank.stream().capture(|| this.enqueue(false)))?);
        rank.stream().synchronize()?;
        rank.barrier()?;
        Ok(this)
    }

    /// NCCL connects at first use, so each of its collectives runs once, on whatever the memory holds.
    fn connect(&self) -> Result<()> {
        let actions = self.ops.iter().flat_map(|op| &op.actions);
        for action in actions.filter(|action| matches!(action, Action::Nccl(..))) {
            // SAFETY: see `Drop`.
            self.rank
                .guarded("connecting to the other ranks", || unsafe { action.enqueue(self.rank.stream()) })?;
        }
        self.rank.drain("connecting to the other ranks")
    }

    /// Gives the streams one step, to run or to capture.
    fn enqueue(&self, name_ranges: bool) -> Result<()> {
        let lanes @ [compute, communication] = &self.rank.share.lanes;
        communication.follow(compute, &self.fork)?;
        for (op, prepared) in self.program.ops.iter().zip(&self.ops) {
            let (stream, _range) = (&lanes[op.lane() as usize], name_ranges.then(|| nvtx::range!("{op}")));
            if let Some(event) = prepared.wait.and_then(|waited| self.ops[waited].done.as_ref()) {
                stream.wait_for(event)?;
            }
            // SAFETY: see `Drop`.
            prepared
                .actions
                .iter()
                .try_for_each(|action| unsafe { action.enqueue(stream) })
                .map_err(|error| error.within(op))?;
            prepared.done.iter().try_for_each(|event| event.record(stream))?;
        }
        compute.follow(communication, &self.join)?;
        // SAFETY: see `Drop`.
        unsafe { self.end_step.enqueue(compute) }
    }

    /// Keeps the GPU a few steps ahead of the reports.
    fn drive(&mut self, steps: u64, graph: bool, report: &mut dyn FnMut(Step)) -> Result<()> {
        let (rank, end) = (self.rank, self.steps_done + steps);
        let (mut queued, mut since) = (self.steps_done, Instant::now());
        // SAFETY: see `Drop`.
        unsafe { self.begin_run.enqueue(rank.stream())? };
        while self.steps_done < end {
            let step = self.steps_done;
            if queued < end.min(step + AHEAD) {
                let launched =
                    rank.guarded("launching a step", || match self.graph.as_ref().filter(|_| graph) {
                        // SAFETY: see `Drop`.
                        Some(graph) => unsafe { graph.replay(rank.stream()) },
                        None => self.enqueue(true),
                    });
                launched.map_err(|error| rank.abandon(error))?;
                queued += 1;
            } else {
                rank.poll("a step", || Ok(self.journal.has_ended(step)))?;
            }
            if self.journal.has_ended(step) {
                let host_us = std::mem::replace(&mut since, Instant::now()).elapsed().as_secs_f64() * 1e6;
                report(
                    self.journal
                        .read(step, host_us)
                        .map_err(|expired| rank.abandon(self.explain(expired)))?,
                );
                self.steps_done += 1;
            }
        }
        rank.drain("a step")
    }

    fn explain(&self, Expired { op, peer }: Expired) -> Error {
        let (timeout, step) = (self.rank.launcher.timeout, self.steps_done);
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

/// Forms, on every rank and in one order, each group that any rank's program uses.
fn open_groups(rank: &CudaRank, program: &Program) -> Result<()> {
    const AXES: [Axis; 4] = [Axis::Tp, Axis::Pp, Axis::Dp, Axis::World];
    let used: Vec<Axis> = program.ops.iter().filter_map(|op| Some(op.collective()?.group.axis)).collect();
    let everyone = rank.share(AXES.map(|axis| used.contains(&axis).into()).into())?;
    for (index, axis) in AXES.into_iter().enumerate() {
        if everyone.iter().any(|uses| uses.get(index) == Some(&1)) {
            rank.link(program.mesh.group(axis, program.rank))?;
        }
    }
    Ok(())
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

    fn run(&mut self, steps: u64, report: &mut dyn FnMut(Step)) -> Result<()> {
        self.drive(steps, true, report)
    }

    /// One rank's stop may end the capture for all, so they meet round the start and before the stop.
    fn profile(&mut self, report: &mut dyn FnMut(Step)) -> Result<()> {
        self.rank.barrier()?;
        // SAFETY: neither call takes an argument.
        unsafe { cu!(cuProfilerStart())? };
        self.rank.barrier()?;
        self.drive(1, false, report)?;
        self.rank.barrier()?;
        unsafe { cu!(cuProfilerStop())? };
        self.rank.barrier()
    }
}

impl Drop for CudaExecutor<'_> {
    /// What was enqueued uses this executor's memory, so it must end first. After a failure it has been cancelled.
    fn drop(&mut self) {
        for lane in &self.rank.share.lanes {
            let _ = self.rank.guarded("ending the last step", || lane.synchronize());
        }
    }
}
