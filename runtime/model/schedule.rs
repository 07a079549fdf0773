//! Pipeline schedules: one table of what every stage does at every tick.
//!
//! After each tick, whatever a stage produced for a neighbour is exchanged. Both sides read that from the same
//! table, so their messages match by construction. A backward pass takes two ticks, so all tasks cost about the same.

use super::ScheduleKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

/// What a stage does in one tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    pub pass: Pass,
    /// Which of the stage's runs of layers.
    pub chunk: usize,
    pub microbatch: usize,
}

/// Yields, for each tick, each stage's task. The model's parts go round the stages: part `p` is chunk `p / stages`
/// of stage `p % stages`.
pub struct Schedule {
    kind: ScheduleKind,
    chunks: usize,
    microbatches: usize,
    trains: bool,
    stages: Vec<Stage>,
    /// For each part, how many forward passes and how many input gradients it has done.
    done: Vec<[usize; 2]>,
}

#[derive(Clone, Copy)]
struct Stage {
    /// It runs forward passes until this many wait for their backward: that is its warm-up. Then it alternates, and
    /// drains once they run out.
    in_flight: usize,
    forwards: usize,
    backwards: usize,
    /// The weight gradient that follows the last tick's input gradient.
    owed: Option<Task>,
}

impl Schedule {
    pub fn new(kind: ScheduleKind, stages: usize, chunks: usize, microbatches: usize) -> Self {
        let in_flight = |after: usize| match kind {
            ScheduleKind::Gpipe => microbatches,
            ScheduleKind::OneForwardOneBackward => after + 1,
            ScheduleKind::Interleaved => 2 * after + (chunks - 1) * stages + 1,
        };
        let stage = |after| Stage { in_flight: in_flight(after), forwards: 0, backwards: 0, owed: None };
        let done = vec![[0; 2]; stages * chunks];
        let stages = (0..stages).rev().map(stage).collect();
        Self { kind, chunks, microbatches, trains: true, stages, done }
    }

    /// One microbatch passes down the stages.
    pub fn forward_only(stages: usize) -> Self {
        Self { trains: false, ..Self::new(ScheduleKind::Gpipe, stages, 1, 1) }
    }

    /// Its chunks on each stage, and its microbatches.
    pub fn size(&self) -> (usize, usize) {
        (self.chunks, self.microbatches)
    }

    /// A stage's `turn`th pass one way, as a chunk and a microbatch counted in that direction. As many microbatches
    /// as there are stages go through a chunk, and then through the next.
    fn turn(&self, turn: usize) -> (usize, usize) {
        let stages = self.stages.len();
        let first = turn / (stages * self.chunks) * stages;
        let within = turn % (stages * self.chunks);
        let together = stages.min(self.microbatches - first);
        (within / together, first + within % together)
    }

    /// A stage's next task, if its input is there.
    fn ready(&self, index: usize) -> Option<Task> {
        let stage = self.stages[index];
        let stages = self.stages.len();
        let turns = self.chunks * self.microbatches;
        if stage.owed.is_some() {
            stage.owed
        } else if stage.forwards < turns && stage.forwards - stage.backwards < stage.in_flight {
            let (chunk, microbatch) = self.turn(stage.forwards);
            let before = (chunk * stages + index).checked_sub(1);
            let arrived = before.is_none_or(|before| self.done[before][0] > microbatch);
            arrived.then_some(Task { pass: Pass::Forward, chunk, microbatch })
        } else if stage.backwards < turns && self.trains {
            let (from_last, count) = self.turn(stage.backwards);
            let chunk = self.chunks - 1 - from_last;
            let microbatch =
                if self.kind == ScheduleKind::Gpipe { self.microbatches - 1 - count } else { count };
            let part = chunk * stages + index;
            let arrived =
                self.done.get(part + 1).map_or(self.done[part][0] > microbatch, |after| after[1] > count);
            arrived.then_some(Task { pass: Pass::InputGradient, chunk, microbatch })
        } else {
            None
        }
    }
}

impl Iterator for Schedule {
    type Item = Vec<Option<Task>>;

    fn next(&mut self) -> Option<Self::Item> {
        let count = self.stages.len();
        let ready = |this: &Self| (0..count).map(|stage| this.ready(stage)).collect::<Vec<_>>();
        let mut tasks = ready(self);
        // A last group with few microbatches can leave every stage waiting. A longer warm-up frees them.
        while self.trains && tasks.iter().all(Option::is_none) && self.done[0][1] < self.microbatches {
            self.stages.iter_mut().for_each(|stage| stage.in_flight += 1);
            tasks = ready(self);
        }
        for (index, (stage, task)) in self.stages.iter_mut().zip(&tasks).enumerate() {
            let Some(task) = *task else { continue };
            let done = &mut self.done[task.chunk * count + index];
            match task.pass {
                Pass::Forward => (stage.forwards, done[0]) = (stage.forwards + 1, done[0] + 1),
                Pass::InputGradient => {
                    stage.backwards += 1;
                    done[1] = done[1] + 1;
                    stage.owed = Some(Task { pass: Pass::WeightGradient, ..task });
                }
                Pass::WeightGradient => stage.owed = None,
            }
        }
        tasks.iter().any(Option::is_some).then_some(tasks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;

    const ONE_F_ONE_B: ScheduleKind = ScheduleKind::OneForwardOneBackward;

    #[test]
    fn every_task_runs_once_and_after_what_it_needs() {
        let kinds = [(ScheduleKind::Gpipe, 1), (ONE_F_ONE_B, 1)];
        for (kind, chunks) in
            kinds.into_iter().chain((1..6).map(|chunks| (ScheduleKind::Interleaved, chunks)))
        {
            for (stages, microbatches) in (1..10).flat_map(|stages| (1..30).map(move |count| (stages, count)))
            {
                let mut ticks = HashMap::new();
                let parts = stages * chunks;
                for (tick, tasks) in Schedule::new(kind, stages, chunks, microbatches).enumerate() {
                    for (stage, task) in
                        tasks.into_iter().enumerate().filter_map(|(s, task)| Some((s, task?)))
                    {
                        let key = (task.pass as usize, task.chunk * stages + stage, task.microbatch);
                        assert_eq!(ticks.insert(key, tick), None);
                    }
                }
                assert_eq!(
                    ticks.len(),
                    3 * parts * microbatches,
                    "{kind:?} {stages} {chunks} {microbatches}"
                );
                for microbatch in 0..microbatches {
                    let at = |pass: Pass, part| ticks[&(pass as usize, part, microbatch)];
                    let forwards = (0..parts).map(|part| at(Pass::Forward, part));
                    let chain = forwards.chain((0..parts).rev().map(|part| at(Pass::InputGradient, part)));
                    assert!(chain.is_sorted_by(|a, b| a < b));
                    assert!(
                        (0..parts).all(|part| at(Pass::InputGradient, part) < at(Pass::WeightGradient, part))
                    );
                }
            }
        }
    }

    #[test]
    fn one_f_one_b_keeps_few_microbatches_and_interleaving_shortens_the_bubble() {
        let most_in_flight = |kind| {
            let change = |tasks: Vec<Option<Task>>| tasks[0].map_or(0, |task| [1, 0, -1][task.pass as usize]);
            let changes = Schedule::new(kind, 4, 1, 16).map(change);
            changes.fold((0, 0), |(now, most), change| (now + change, most.max(now + change))).1
        };
        assert_eq!([ScheduleKind::Gpipe, ONE_F_ONE_B].map(most_in_flight), [16, 4]);
        let length = |kind, chunks| Schedule::new(kind, 4, chunks, 16).count();
        assert!(length(ScheduleKind::Interleaved, 2) < 2 * length(ONE_F_ONE_B, 1));
    }
}
