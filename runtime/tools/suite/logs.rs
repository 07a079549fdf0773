//! Reads back the files that the training runs wrote, and checks them.

use super::SuiteRun;
use crate::Result;
use crate::error::error;
use crate::tools::presets::{Mode, WORLD};
use crate::tools::row::{Row, groups};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::path::Path;

/// The furthest that an output may be from the unsharded model's.
const NUMERIC_BOUND: f64 = 2e-5;

/// Every rank's rows, each with the replicate that it is from.
#[derive(Default)]
pub struct RunLogs {
    pub iterations: Vec<Row>,
    pub operations: Vec<Row>,
    pub timeline: Vec<Row>,
    pub states: Vec<Row>,
    expected_iterations: usize,
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|cause| error!(Failed, "{} cannot be read: {cause}", path.display()))
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&read(path)?).map_err(|cause| error!(Failed, "{}: {cause}", path.display()))
}

impl RunLogs {
    pub(super) fn read(run: &SuiteRun, replicate: u64) -> Result<Self> {
        let mut logs = Self { expected_iterations: WORLD * run.cycles as usize, ..Self::default() };
        for rank in 0..WORLD {
            let table = |kind: &str| -> Result<_> {
                let path = run.rows.join(format!("{kind}_rank{rank}.csv"));
                let rows = Row::from_csv(&read(&path)?[..]).map_err(|error| error.within(path.display()))?;
                Ok(rows.into_iter().map(|row| row.with("replicate", replicate)))
            };
            logs.iterations.extend(table("iterations")?);
            logs.operations.extend(table("operations")?);
            if run.configuration.preset.mode == Mode::Pp {
                logs.timeline.extend(table("timeline")?);
            }
            let state: Map<String, Value> = read_json(&run.rows.join(format!("state_rank{rank}.json")))?;
            let state = state.into_iter().fold(Row::default(), |row, (key, value)| row.with(&key, value));
            logs.states.push(state.with("replicate", replicate));
        }
        Ok(logs)
    }

    pub(super) fn append(&mut self, other: Self) {
        self.iterations.extend(other.iterations);
        self.operations.extend(other.operations);
        self.timeline.extend(other.timeline);
        self.states.extend(other.states);
        self.expected_iterations += other.expected_iterations;
    }

    /// Whether every step was logged, and logged as correct.
    pub(super) fn steps_are_correct(&self) -> bool {
        self.iterations.len() == self.expected_iterations
            && self.iterations.iter().all(|row| row.holds("correct"))
    }

    /// Whether the data-parallel replicas ended with the same weights.
    pub(super) fn replicas_are_equal(&self) -> bool {
        self.states.iter().all(|row| row.holds("replicas_equal"))
    }

    /// Whether the outputs match the unsharded model's.
    pub(super) fn outputs_match_reference(&self) -> bool {
        self.states.iter().all(|row| row.number("numeric_max_abs") <= NUMERIC_BOUND)
    }

    /// Whether every step with experts sent the gradient back to its tokens, and found it finite there.
    pub(super) fn expert_gradients_return(&self) -> bool {
        let steps: Vec<&Row> =
            self.iterations.iter().filter(|row| row.text("mode").starts_with("ep_")).collect();
        let returns = self.operations.iter().filter(|row| row.text("phase") == "backward_dispatch");
        groups(returns, &["config", "replicate", "rank", "iteration"]).len() == steps.len()
            && steps.iter().all(|row| row.holds("correct"))
    }
}
