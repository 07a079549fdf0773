//! Pipeline schedules: one table of what every stage does at every tick.
//!
//! After each tick, whatever a stage produced for a neighbour is exchanged. Both sides read that from the same
//! table, so their messages match by construction.

/// What a stage does in one tick, to which microbatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Forward(usize),
    Backward(usize),
}

/// For each tick, each stage's task.
pub struct Schedule(pub Vec<Vec<Option<Task>>>);

impl Schedule {
    /// Every microbatch passes down the stages.
    pub fn forward_only(stages: usize, microbatches: usize) -> Self {
        Self(wave(stages, microbatches, |stage| stage, Task::Forward).collect())
    }

    /// All the forward passes, then all the backward passes, last microbatch first.
    pub fn gpipe(stages: usize, microbatches: usize) -> Self {
        let mut table = Self::forward_only(stages, microbatches);
        let backward = |turn| Task::Backward(microbatches - 1 - turn);
        table.0.extend(wave(stages, microbatches, |stage| stages - 1 - stage, backward));
        table
    }
}

/// Ticks in which each stage does its tasks in turn, starting `delay` ticks late.
fn wave(
    stages: usize,
    turns: usize,
    delay: impl Fn(usize) -> usize,
    task: impl Fn(usize) -> Task,
) -> impl Iterator<Item = Vec<Option<Task>>> {
    (0..turns + stages - 1).map(move |tick| {
        (0..stages)
            .map(|stage| tick.checked_sub(delay(stage)).filter(|&turn| turn < turns).map(&task))
            .collect()
    })
}
