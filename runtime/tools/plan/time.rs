//! A model of a step's time: a cost for each op, played out on two streams and down the pipeline.

use super::Hardware;
use super::traffic::routed_bytes;
use crate::Result;
use crate::error::error;
use crate::program::kernels::Cost;
use crate::program::{
    Axis, Collective, Fused, Kernel, Mat, Op, Operation, Program, StreamKind, StreamOrder, Transfer, Work,
};
use std::collections::HashMap;

/// Added to every op, in seconds.
const LAUNCH_SECONDS: f64 = 3e-6;
/// Added to a collective for each doubling of its group.
const LATENCY_SECONDS: f64 = 10e-6;
/// How many times as fast as bf16 a GEMM is in FP8. This is what cuBLAS reaches on an H100 with scales in blocks.
const FP8_SPEEDUP: f64 = 1.65;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Direction {
    Send,
    Receive,
}

impl Direction {
    fn opposite(self) -> Self {
        match self {
            Self::Send => Self::Receive,
            Self::Receive => Self::Send,
        }
    }
}

/// A message to or from another stage.
struct StageMessage {
    stage: usize,
    direction: Direction,
    seconds: f64,
}

struct CostedOp {
    stream: StreamKind,
    wait: Option<usize>,
    /// Its time, apart from its messages.
    seconds: f64,
    messages: Vec<StageMessage>,
}

/// One stage's ops, each with its cost.
pub struct Timeline(Vec<CostedOp>);

impl Timeline {
    /// `fill` is the fraction of the buffers for routed tokens that is used.
    pub fn new(program: &Program, order: &StreamOrder, hardware: &Hardware, fill: f64) -> Self {
        let costs = CostModel { hardware, fill, program };
        Self(program.main().ops.iter().zip(&order.waits).map(|(op, &wait)| costs.op(op, wait)).collect())
    }

    /// Makes its messages to and from other stages take no time.
    pub fn make_messages_free(&mut self) {
        self.0.iter_mut().flat_map(|op| &mut op.messages).for_each(|message| message.seconds = 0.0);
    }

    /// Its seconds if the other stages' messages cost nothing and never kept it waiting.
    pub fn seconds_alone(&self) -> f64 {
        let mut clock = StageClock::default();
        self.0.iter().for_each(|op| clock.end(op, clock.ready(op) + op.seconds));
        clock.latest()
    }
}

/// The seconds until all stages have ended. A message starts when both its ends have come to it.
pub fn step_seconds(stages: &[Timeline]) -> Result<f64> {
    let mut clocks: Vec<StageClock> = stages.iter().map(|_| StageClock::default()).collect();
    // The times at which a stage reached its messages, in order, keyed by (stage, other stage, direction).
    let mut arrivals = HashMap::<_, Vec<f64>>::new();
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for (stage, (Timeline(ops), clock)) in stages.iter().zip(&mut clocks).enumerate() {
            while let Some(op) = ops.get(clock.ends.len()) {
                let ready = clock.ready(op);
                let ours = |message: &StageMessage| (stage, message.stage, message.direction);
                if !std::mem::replace(&mut clock.waiting, true) {
                    op.messages
                        .iter()
                        .for_each(|message| arrivals.entry(ours(message)).or_default().push(ready));
                    moved = true;
                }
                let crossed = op.messages.iter().try_fold(ready, |end, message| {
                    let theirs = arrivals.get(&(message.stage, stage, message.direction.opposite()))?;
                    Some(
                        end.max(theirs.get(arrivals[&ours(message)].len() - 1)?.max(ready) + message.seconds),
                    )
                });
                let Some(crossed) = crossed else { break };
                clock.end(op, crossed + op.seconds);
            }
        }
    }
    match clocks.iter().position(|clock| clock.waiting) {
        Some(stage) => Err(error!(Failed, "stage {stage} would wait for a message that never comes")),
        None => Ok(clocks.iter().map(StageClock::latest).fold(0.0, f64::max)),
    }
}

/// How far a stage has got.
#[derive(Default)]
struct StageClock {
    /// When each op so far ended.
    ends: Vec<f64>,
    /// When each stream is free.
    streams: [f64; 2],
    /// Whether the stage has reached its next op, and has recorded that in the arrival times of the op's messages.
    waiting: bool,
}

impl StageClock {
    fn ready(&self, op: &CostedOp) -> f64 {
        self.streams[op.stream as usize].max(op.wait.map_or(0.0, |waited| self.ends[waited]))
    }

    fn end(&mut self, op: &CostedOp, time: f64) {
        self.ends.push(time);
        self.streams[op.stream as usize] = time;
        self.waiting = false;
    }

    fn latest(&self) -> f64 {
        self.streams[0].max(self.streams[1])
    }
}

struct CostModel<'a> {
    hardware: &'a Hardware,
    fill: f64,
    program: &'a Program,
}

impl CostModel<'_> {
    fn op(&self, op: &Op, wait: Option<usize>) -> CostedOp {
        let (seconds, messages) = match op.work.map(|view, _| view.mat) {
            Work::Kernel(kernel) => (self.kernel(&kernel), Vec::new()),
            Work::Collective(collective) if collective.group.axis == Axis::Pp => {
                (0.0, self.messages(&collective))
            }
            Work::Collective(collective) => (self.collective(op, &collective), Vec::new()),
            Work::Fused(fused) => (self.fused(op, &fused), Vec::new()),
        };
        CostedOp { stream: op.stream(), wait, seconds: LAUNCH_SECONDS + seconds, messages }
    }

    /// The longer of its GEMM and its collective. Between nodes, an op of experts runs unfused.
    fn fused(&self, op: &Op, fused: &Fused<Mat>) -> f64 {
        let gemm = self.kernel(&fused.gemm.clone().into());
        let collective = self.collective(op, &fused.collective);
        let leaves_node = !self.hardware.has_on_one_node(fused.collective.group, self.program.mesh.world());
        match fused.routes.filter(|_| leaves_node) {
            Some(routes) => 2.0 * LAUNCH_SECONDS + collective + self.kernel(&routes.pack.into()) + gemm,
            None => gemm.max(collective),
        }
    }

    /// The longer of its arithmetic and its memory traffic.
    fn kernel(&self, kernel: &Kernel<Mat>) -> f64 {
        let Cost { flops, bytes, routed } = kernel.cost();
        let used = if routed { self.fill } else { 1.0 };
        let speedup = if kernel.gemm().is_some_and(|gemm| gemm.is_fp8()) { FP8_SPEEDUP } else { 1.0 };
        used * (flops / (speedup * self.hardware.flops_per_second))
            .max(bytes / self.hardware.memory_bytes_per_second)
    }

    fn collective(&self, op: &Op, collective: &Collective<Mat>) -> f64 {
        let size = collective.group.size as f64;
        let [ring, direct] = self.hardware.within(collective.group, self.program.mesh.world());
        let whole = match &collective.operation {
            Operation::AllReduce { input, .. } => 2.0 * input.extent() as f64 / ring,
            Operation::AllGather { out: all, .. } | Operation::ReduceScatter { input: all, .. } => {
                all.extent() as f64 / ring
            }
            Operation::Exchange { .. } => {
                let routed = routed_bytes(op, collective, self.fill);
                routed.map_or(collective.payload_bytes(), |[sent, received]| sent.max(received)) as f64
                    / direct
            }
        };
        whole * (size - 1.0) / size + LATENCY_SECONDS * size.log2()
    }

    fn messages(&self, collective: &Collective<Mat>) -> Vec<StageMessage> {
        let message = |transfer: &Transfer<Mat>, direction| {
            let bandwidth = self.hardware.between(self.program.rank, collective.group.rank(transfer.member));
            StageMessage {
                stage: transfer.member,
                direction,
                seconds: LATENCY_SECONDS + transfer.bytes() as f64 / bandwidth,
            }
        };
        let (sends, receives) = collective.messages();
        sends
            .iter()
            .map(|send| message(send, Direction::Send))
            .chain(receives.iter().map(|receive| message(receive, Direction::Receive)))
            .collect()
    }
}
