//! One routine on a rank's two streams. A step is one replay of a CUDA graph, unless NCCL needs the counts of routed
//! tokens on the host.

use super::CudaRank;
use super::action::{Action, PrepareOptions};
use super::feeder::Feeder;
use super::fused::Workspace;
use super::launcher::Launch;
use super::step_reports::{MAX_QUEUED_STEPS, StepReports};
use super::stream::{Event, Graph};
use crate::backend::Driver;
use crate::error::error;
use crate::program::{Axis, Mat, Routine, StreamKind, StreamOrder, View};
use crate::{Error, Result};
use gpu_kernels::deadline::{NO_PEER, TimedOut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

/// An op, ready for its stream.
struct PreparedOp {
    /// The op of the other stream that it waits for.
    wait: Option<usize>,
    action: Action,
    /// Recorded after it, if an op of the other stream waits for it.
    done: Option<Event>,
}

/// A routine whose ops have their addresses and launches. The executor owns the memory behind them, and frees it only
/// once the streams are idle.
pub struct LoadedRoutine<'a> {
    graph: Option<Graph>,
    rank: &'a CudaRank,
    routine: &'a Routine,
    ops: Vec<PreparedOp>,
    begin_run: Launch,
    end_step: Launch,
    fork: Event,
    join: Event,
    reports: Rc<StepReports>,
    feeder: Rc<Feeder>,
    steps_done: u64,
}

impl<'a> LoadedRoutine<'a> {
    pub fn new(
        rank: &'a CudaRank,
        routine: &'a Routine,
        order: &StreamOrder,
        timed: &[usize],
        workspaces: &BTreeMap<Axis, Rc<Workspace>>,
        resolve: &dyn Fn(View) -> Mat,
    ) -> Result<Self> {
        let reports = rank.keep_alive(StepReports::new(
            rank,
            resolve(routine.step),
            resolve(routine.metrics),
            timed.len(),
        )?);

        let feeder =
            rank.keep_alive(Feeder::new(rank, routine.feed.map(resolve), routine.stop.map(resolve))?);

        let mut ops = Vec::<PreparedOp>::new();
        for (index, op) in routine.ops.iter().enumerate() {
            let workspace = op.collective().and_then(|collective| workspaces.get(&collective.group.axis));
            let options = PrepareOptions {
                op: index as u32,
                max_sms: if order.overlapped[index] { rank.sms_beside_collective() } else { u32::MAX },
                workspace: workspace.map(Rc::as_ref),
                ..PrepareOptions::default()
            };
            let work = op.work.map(|view, _| resolve(view));
            let mut action = rank.prepare(&work, options).map_err(|error| error.within(op))?;
            if op.stream() == StreamKind::Communication || order.waits[index].is_some() {
                action = action.without_pdl();
            }
            action = rank.mark(options.op, action);
            if let Ok(position) = timed.binary_search(&index) {
                action = Action::from_iter([action, Action::Launch(reports.stamp(rank, position + 1)?)]);
            }
            if let Some(waited) = order.waits[index] {
                ops[waited].done = Some(Event::new()?);
            }
            ops.push(PreparedOp { wait: order.waits[index], action, done: None });
        }

        let begin_run = reports.stamp(rank, 0)?;
        let end_step = reports.end_step(rank)?;
        let forks = routine.ops.iter().any(|op| op.stream() == StreamKind::Communication);
        let end_step = if forks { end_step.without_pdl() } else { end_step };
        let fork = Event::new()?;
        let join = Event::new()?;
        Ok(Self {
            graph: None,
            rank,
            routine,
            ops,
            begin_run,
            end_step,
            fork,
            join,
            reports,
            feeder,
            steps_done: 0,
        })
    }

    /// Whether a graph can hold its step.
    fn can_be_captured(&self) -> bool {
        !self.ops.iter().any(|op| op.action.blocks_host())
    }

    /// Captures its step as a graph, if it can be. Every rank calls it, after [`Self::connect`].
    pub fn capture(&mut self) -> Result<()> {
        if self.can_be_captured() {
            let capture = || self.rank.stream().capture(|| self.enqueue(LaunchMode::Graph));
            self.graph = Some(self.rank.guarded("capturing a step", capture)?);
        }
        Ok(())
    }

    /// Runs each NCCL collective once, on whatever the memory holds. NCCL sets up its connections at first use, which
    /// it cannot do during a graph capture.
    pub fn connect(&self) -> Result<()> {
        if !self.can_be_captured() {
            return Ok(());
        }
        let actions = self.ops.iter().flat_map(|op| op.action.parts());
        for action in actions.filter(|action| self.rank.over_nccl() && !action.only_launches()) {
            // SAFETY: the executor keeps the memory.
            unsafe { self.rank.enqueue("connecting to the other ranks", action, self.rank.stream())? };
        }
        let when = format_args!("connecting to the other ranks");
        self.rank.poll_routine(self.routine, when, || self.rank.stream().is_idle())
    }

    /// Enqueues one step on the streams, to run or to be captured.
    fn enqueue(&self, mode: LaunchMode) -> Result<()> {
        let streams @ [compute, communication] = &self.rank.partition.streams;
        let forks = self.routine.ops.iter().any(|op| op.stream() == StreamKind::Communication);
        if forks {
            communication.follow(compute, &self.fork)?;
        }
        for (op, prepared) in self.routine.ops.iter().zip(&self.ops) {
            let stream = &streams[op.stream() as usize];
            let _range = (mode == LaunchMode::OpByOp).then(|| nvtx::range!("{op}"));
            if let Some(event) = prepared.wait.and_then(|waited| self.ops[waited].done.as_ref()) {
                stream.wait_for(event)?;
            }
            // SAFETY: the executor keeps the memory.
            let enqueued = unsafe {
                if prepared.action.blocks_host() {
                    self.rank.enqueue(
                        &format!("the wait for the row counts of {op}"),
                        &prepared.action,
                        stream,
                    )
                } else {
                    prepared.action.enqueue(stream)
                }
            };
            enqueued.map_err(|error| error.within(op))?;
            prepared.done.iter().try_for_each(|event| event.record(stream))?;
        }
        if forks {
            compute.follow(communication, &self.join)?;
        }
        // SAFETY: the executor keeps the memory.
        unsafe { self.end_step.enqueue(compute) }
    }

    /// Runs `steps` steps and passes each one's report to `driver`. Up to [`MAX_QUEUED_STEPS`] are queued at a time, so
    /// the GPU does not wait for the host.
    pub fn run(
        &mut self,
        first_step: u64,
        steps: u64,
        mode: LaunchMode,
        driver: &mut dyn Driver,
    ) -> Result<()> {
        self.steps_done = first_step;
        self.reports.clear();
        let rank = self.rank;
        let mut end = self.steps_done + steps;
        let mut reporting = true;
        let mut queued = self.steps_done;
        let mut since = Instant::now();
        // SAFETY: the executor keeps the memory.
        unsafe { self.begin_run.enqueue(rank.stream())? };
        while self.steps_done < end {
            let step = self.steps_done;
            if queued < end.min(step + MAX_QUEUED_STEPS) {
                self.feeder.feed(rank, queued, driver).map_err(|error| rank.abandon(error))?;
                let launched = rank.guarded("launching a step", || {
                    match self.graph.as_ref().filter(|_| mode == LaunchMode::Graph) {
                        // SAFETY: the executor keeps the memory.
                        Some(graph) => unsafe { graph.replay(rank.stream()) },
                        None => self.enqueue(LaunchMode::OpByOp),
                    }
                });
                launched.map_err(|error| rank.abandon(error))?;
                queued += 1;
            } else {
                rank.poll_routine(self.routine, format_args!("step {step}"), || {
                    Ok(self.reports.has_ended(step))
                })?;
            }
            if self.reports.has_ended(step) {
                let host_us = std::mem::replace(&mut since, Instant::now()).elapsed().as_secs_f64() * 1e6;
                let ended = self
                    .reports
                    .read(step, host_us)
                    .map_err(|expired| rank.abandon(self.explain(expired)))?;
                // After a request to stop, another rank may already have queued `MAX_QUEUED_STEPS` steps from this one
                // on, so every rank runs that many.
                if reporting && driver.report(ended).is_break() {
                    end = end.min(step + MAX_QUEUED_STEPS);
                    reporting = false;
                }
                self.steps_done += 1;
            }
        }
        rank.drain("a step")
    }

    /// The error for a kernel's timeout, which names the op and the rank that it waited for.
    fn explain(&self, TimedOut { op, peer }: TimedOut) -> Error {
        let timeout = self.rank.launcher.timeout;
        let step = self.steps_done;
        let Some(op) = self.routine.ops.get(op as usize) else {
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

/// How a step reaches the streams.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LaunchMode {
    /// As a graph, where the routine has one.
    Graph,
    /// One op at a time, each in an NVTX range.
    OpByOp,
}
