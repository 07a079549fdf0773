//! Pipeline schedules.
//!
//! A schedule is a list of tasks for each stage: a warm-up, a steady state and a drain. [`Schedule::ticks`] turns any
//! such lists into one table of what every stage does at every tick. After each tick, whatever a stage produced for a
//! neighbour is exchanged. Both sides read that from the same table, so their messages match by construction. A
//! backward pass takes two ticks, so that all ticks cost about the same.

use serde::{Deserialize, Serialize};

/// The order of a pipeline's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "tools", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum ScheduleKind {
    /// Every forward pass, then every backward pass
    Gpipe,
    /// One forward pass and one backward pass in turn, which keeps fewer activations
    #[cfg_attr(feature = "tools", value(name = "1f1b"))]
    #[serde(rename = "1f1b")]
    OneForwardOneBackward,
    /// 1f1b with several chunks of layers on each stage, which shortens the bubble
    Interleaved,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskKind {
    Forward,
    /// The first tick of a backward pass, which waits for the gradient of the chunk's output.
    BackwardStart,
    /// The second tick of a backward pass, after which the gradient of the chunk's input is sent.
    BackwardEnd,
}

/// What a stage does in one tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    pub kind: TaskKind,
    /// Which of the stage's chunks of layers it runs.
    pub chunk: usize,
    pub microbatch: usize,
}

/// The tasks of every stage. The model's chunks go round the stages: chunk `c` of stage `s` is *virtual stage*
/// `c * stages + s`, and a microbatch passes through the virtual stages in order.
pub struct Schedule {
    chunks: usize,
    microbatches: usize,
    /// See [`Self::with_overlapped_messages`].
    overlaps_messages: bool,
    /// For each stage, its tasks in order.
    tasks: Vec<Vec<Task>>,
}

impl Schedule {
    /// `chunks` is 1 unless the schedule is interleaved.
    pub fn new(kind: ScheduleKind, stages: usize, chunks: usize, microbatches: usize) -> Self {
        let of_stage = |stage: usize| {
            let later_stages = stages - 1 - stage;
            match kind {
                ScheduleKind::Gpipe => gpipe(microbatches),
                ScheduleKind::OneForwardOneBackward => one_forward_one_backward(later_stages, microbatches),
                ScheduleKind::Interleaved => interleaved(stages, later_stages, chunks, microbatches),
            }
        };
        Self { chunks, microbatches, overlaps_messages: false, tasks: (0..stages).map(of_stage).collect() }
    }

    /// Gives each message a tick to arrive, so that it moves while both stages work on something else.
    ///
    /// That pays only in an interleaved schedule, whose long warm-up leaves each stage other work, and only if the
    /// tasks have no collectives. A rank has one collective in flight at a time, so a task's collectives would wait for
    /// the message.
    pub fn with_overlapped_messages(self) -> Self {
        Self { overlaps_messages: true, ..self }
    }

    /// Whether a backward pass should send its gradient before its last weight gradients, which shortens the bubble.
    ///
    /// That makes the times between a stage's messages unequal. With several chunks the last stage and the first exchange
    /// messages out of step with the others, so they would wait for each other unless messages are overlapped.
    pub fn sends_gradients_early(&self) -> bool {
        self.chunks == 1 || self.overlaps_messages
    }

    /// Every microbatch passes forward through the model, and none comes back.
    pub fn forward_only(stages: usize, chunks: usize, microbatches: usize) -> Self {
        let mut schedule = Self::new(ScheduleKind::Interleaved, stages, chunks, microbatches);
        schedule.tasks.iter_mut().for_each(|tasks| tasks.retain(|task| task.kind == TaskKind::Forward));
        schedule
    }

    /// For each tick, yields the `(stage, task)` pairs that run in it, in stage order. A stage takes its next task once
    /// an earlier tick has made that task's input, and the message with it has arrived.
    pub fn ticks(&self) -> impl Iterator<Item = Vec<(usize, Task)>> {
        let stages = self.tasks.len();
        let virtual_stages = stages * self.chunks;
        let mut remaining: Vec<&[Task]> = self.tasks.iter().map(Vec::as_slice).collect();
        // A microbatch makes one hop for each virtual stage on its way forward, and one for each on its way back.
        let mut hops_done = vec![0; self.microbatches];
        let hop = move |stage: usize, task: Task| match task.kind {
            TaskKind::Forward => task.chunk * stages + stage,
            TaskKind::BackwardStart | TaskKind::BackwardEnd => {
                2 * virtual_stages - 1 - (task.chunk * stages + stage)
            }
        };
        // Only a stage that has just worked, or a neighbour of one, can become ready.
        let mut candidates = Vec::from_iter(0..stages);
        let mut in_flight = Vec::new();
        std::iter::from_fn(move || {
            let ready = |stage: usize| {
                let next = remaining[stage].first().copied();
                next.filter(|&task| hop(stage, task) == hops_done[task.microbatch])
            };
            let tick = Vec::from_iter(candidates.drain(..).filter_map(|stage| Some((stage, ready(stage)?))));
            if tick.is_empty() && in_flight.is_empty() {
                assert!(
                    remaining.iter().all(|tasks| tasks.is_empty()),
                    "the stages' tasks wait for each other"
                );
                return None;
            }
            for &(stage, _) in &tick {
                remaining[stage] = &remaining[stage][1..];
                candidates.push(stage);
            }
            let arrived = if self.overlaps_messages {
                std::mem::replace(&mut in_flight, tick.clone())
            } else {
                tick.clone()
            };
            for (stage, task) in arrived {
                hops_done[task.microbatch] += usize::from(task.kind != TaskKind::BackwardStart);
                candidates.extend([stages - 1, 0, 1].map(|offset| (stage + offset) % stages));
            }
            candidates.sort();
            candidates.dedup();
            Some(tick)
        })
    }
}

/// A chunk and a microbatch.
type Visit = (usize, usize);

/// GPipe is all warm-up and drain. The last microbatch comes back first.
fn gpipe(microbatches: usize) -> Vec<Task> {
    let forwards: Vec<Visit> = (0..microbatches).map(|microbatch| (0, microbatch)).collect();
    let backwards: Vec<Visit> = forwards.iter().rev().copied().collect();
    three_phases(&forwards, &backwards, microbatches)
}

/// 1F1B warms up with one forward pass for each later stage.
fn one_forward_one_backward(later_stages: usize, microbatches: usize) -> Vec<Task> {
    let visits: Vec<Visit> = (0..microbatches).map(|microbatch| (0, microbatch)).collect();
    three_phases(&visits, &visits, later_stages)
}

/// Interleaved 1F1B takes a group of as many microbatches as there are stages through one chunk, and then through the
/// next.
///
/// The warm-up's length avoids deadlock only for whole groups. So a short last group is scheduled as a whole one, and
/// the tasks of the microbatches that do not exist are then removed.
fn interleaved(stages: usize, later_stages: usize, chunks: usize, microbatches: usize) -> Vec<Task> {
    let mut forwards = Vec::new();
    for first in (0..microbatches).step_by(stages) {
        for chunk in 0..chunks {
            forwards.extend((first..first + stages).map(|microbatch| (chunk, microbatch)));
        }
    }
    let backwards: Vec<Visit> =
        forwards.iter().map(|&(chunk, microbatch)| (chunks - 1 - chunk, microbatch)).collect();
    let mut tasks = three_phases(&forwards, &backwards, 2 * later_stages + (chunks - 1) * stages);
    tasks.retain(|task| task.microbatch < microbatches);
    tasks
}

/// One stage's tasks, from the order of its forward passes, that of its backward passes, and the warm-up's length.
fn three_phases(forwards: &[Visit], backwards: &[Visit], warm_up: usize) -> Vec<Task> {
    let forward = |&(chunk, microbatch): &Visit| Task { kind: TaskKind::Forward, chunk, microbatch };
    let backward = |&(chunk, microbatch): &Visit| {
        [TaskKind::BackwardStart, TaskKind::BackwardEnd].map(|kind| Task { kind, chunk, microbatch })
    };
    let (warm_up, steady_forwards) = forwards.split_at(warm_up.min(forwards.len()));
    let (steady_backwards, drain) = backwards.split_at(steady_forwards.len());

    // Warm-up: forward passes only.
    let mut tasks: Vec<Task> = warm_up.iter().map(forward).collect();
    // Steady state: one forward pass, then one backward pass.
    for (there, back) in steady_forwards.iter().zip(steady_backwards) {
        tasks.push(forward(there));
        tasks.extend(backward(back));
    }
    // Drain: the backward passes that are left.
    tasks.extend(drain.iter().flat_map(backward));
    tasks
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;

    const ONE_F_ONE_B: ScheduleKind = ScheduleKind::OneForwardOneBackward;

    #[test]
    fn every_task_runs_once_and_after_what_it_needs() {
        let mut cases = vec![(ScheduleKind::Gpipe, 1, false), (ONE_F_ONE_B, 1, false)];
        for chunks in 1..6 {
            cases.extend([false, true].map(|overlaps| (ScheduleKind::Interleaved, chunks, overlaps)));
        }
        for (kind, chunks, overlaps_messages) in cases {
            for (stages, microbatches) in (1..10).flat_map(|stages| (1..30).map(move |count| (stages, count)))
            {
                let mut ticks = HashMap::new();
                let virtual_stages = stages * chunks;
                let schedule =
                    Schedule { overlaps_messages, ..Schedule::new(kind, stages, chunks, microbatches) };
                for (tick, tasks) in schedule.ticks().enumerate() {
                    for (stage, task) in tasks {
                        let key = (task.kind as usize, task.chunk * stages + stage, task.microbatch);
                        assert_eq!(ticks.insert(key, tick), None);
                    }
                }
                assert_eq!(
                    ticks.len(),
                    3 * virtual_stages * microbatches,
                    "{kind:?} {stages} {chunks} {microbatches}"
                );
                for microbatch in 0..microbatches {
                    let at = |kind: TaskKind, place| ticks[&(kind as usize, place, microbatch)];
                    let forwards = (0..virtual_stages).map(|place| at(TaskKind::Forward, place));
                    let backward =
                        |place| [at(TaskKind::BackwardStart, place), at(TaskKind::BackwardEnd, place)];
                    let chain = forwards.chain((0..virtual_stages).rev().flat_map(backward));
                    assert!(chain.is_sorted_by(|a, b| a < b));
                }
            }
        }
    }

    #[test]
    fn one_f_one_b_keeps_few_microbatches_and_interleaving_shortens_the_bubble() {
        let most_in_flight = |kind| {
            let change = |tasks: Vec<(usize, Task)>| match tasks[0] {
                (0, task) => [1, 0, -1][task.kind as usize],
                _ => 0,
            };
            let schedule = Schedule::new(kind, 4, 1, 16);
            let changes = schedule.ticks().map(change);
            changes.fold((0, 0), |(now, most), change| (now + change, most.max(now + change))).1
        };
        assert_eq!([ScheduleKind::Gpipe, ONE_F_ONE_B].map(most_in_flight), [16, 4]);
        let length = |kind, chunks| Schedule::new(kind, 4, chunks, 16).ticks().count();
        assert!(length(ScheduleKind::Interleaved, 2) < 2 * length(ONE_F_ONE_B, 1));
    }
}
