//! Every op of every rank on one clock, in the Trace Event format that Perfetto opens.

use crate::Result;
use crate::backend::Step;
use crate::files::Folder;
use crate::launch::{Backend, Placement};
use crate::program::{Program, StreamKind, StreamOrder, Work};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trace {
    trace_events: Vec<TraceEvent>,
    other_data: Value,
}

/// A rank is a process, and a stream is a thread.
#[derive(Serialize, Deserialize)]
#[serde(tag = "ph")]
enum TraceEvent {
    #[serde(rename = "M")]
    Name { name: String, pid: usize, tid: usize, args: Value },
    #[serde(rename = "X")]
    Span(Span),
}

/// One run of one op, in microseconds.
#[derive(Serialize, Deserialize)]
pub struct Span {
    pub name: String,
    #[serde(rename = "cat")]
    pub phase: String,
    #[serde(rename = "pid")]
    pub rank: usize,
    #[serde(rename = "tid")]
    pub stream: usize,
    #[serde(rename = "ts")]
    pub start: f64,
    #[serde(rename = "dur")]
    pub duration: f64,
    pub args: SpanArgs,
}

#[derive(Serialize, Deserialize)]
pub struct SpanArgs {
    pub iteration: usize,
    pub layer: Option<usize>,
    pub microbatch: Option<usize>,
    /// False for a collective, which may run on either stream.
    pub computes: bool,
}

impl Trace {
    /// Makes a trace from each rank's program, and steps in which that rank recorded the end of every op.
    pub fn new(config: &str, placement: &Placement, ranks: &[(&Program, &[Step])]) -> Self {
        let origin = ranks.iter().flat_map(|(_, steps)| *steps).map(|step| step.began_ns).min().unwrap_or(0);
        let mut events = Vec::new();
        for (rank, &(program, steps)) in ranks.iter().enumerate() {
            let name = |kind: &str, stream: StreamKind, name: &str| TraceEvent::Name {
                name: kind.into(),
                pid: rank,
                tid: stream as usize,
                args: json!({ "name": name }),
            };
            events.push(name("process_name", StreamKind::Compute, &format!("rank {rank}")));
            events.push(name("thread_name", StreamKind::Compute, "compute"));
            events.push(name("thread_name", StreamKind::Communication, "communication"));
            // The CPU runs both streams on one thread.
            let waits = match placement.backend {
                Backend::Cpu => (0..program.main().ops.len()).map(|op| op.checked_sub(1)).collect(),
                _ => StreamOrder::new(program, program.main()).waits,
            };
            for (iteration, step) in steps.iter().enumerate() {
                events.extend(spans(program, &waits, iteration, step, origin).map(TraceEvent::Span));
            }
        }
        let other_data = json!({
            "config": config,
            "placement": placement.description,
            "times_meaningful": placement.times_are_meaningful(),
        });
        Self { trace_events: events, other_data }
    }

    pub fn write(&self, (folder, name): &(Folder, &str)) -> Result<()> {
        folder.write(name, |file| Ok(serde_json::to_writer(file, self)?))
    }

    pub fn spans(&self) -> impl Iterator<Item = &Span> {
        self.trace_events.iter().filter_map(|event| match event {
            TraceEvent::Span(span) => Some(span),
            TraceEvent::Name { .. } => None,
        })
    }
}

/// Only the ends of ops are recorded. An op starts when its stream is free and the op that it waits for has ended.
fn spans(
    program: &Program,
    waits: &[Option<usize>],
    iteration: usize,
    step: &Step,
    origin: u64,
) -> impl Iterator<Item = Span> {
    let began = (step.began_ns - origin) as f64 / 1e3;
    let ends = &step.op_ends_us;
    let mut free = [0.0; 2];
    program.main().ops.iter().zip(waits).zip(ends).map(move |((op, wait), &end)| {
        let stream = op.stream() as usize;
        let start = wait.map_or(0.0, |waited| ends[waited]).max(free[stream]).min(end);
        free[stream] = end;
        let name = match &op.work {
            Work::Kernel(kernel) => kernel.name().to_string(),
            Work::Fused(fused) => format!("{} in {}", fused.name(), fused.collective.group),
            Work::Collective(collective) => format!("{} in {}", collective.name(), collective.group),
        };
        Span {
            name,
            phase: op.tag.phase.name().into(),
            rank: program.rank,
            stream,
            start: began + start,
            // Viewers drop a span that overlaps its neighbour, as rounding could make it do.
            duration: (end - start - 0.002).max(0.0),
            args: SpanArgs {
                iteration,
                layer: op.tag.layer,
                microbatch: op.tag.microbatch,
                computes: !matches!(op.work, Work::Collective(_)),
            },
        }
    })
}
