//! What a machine has, whether it works, and what to do if not.

mod cluster;
pub mod machine;
mod smoke_test;

pub use cluster::over_nccl;
pub use smoke_test::on_threads;

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Ok,
    /// It is not installed, and some commands need it.
    Missing,
    /// It works, but is probably misconfigured.
    Warning,
    Failed,
}

/// One line of the report.
pub struct Finding {
    pub state: State,
    topic: &'static str,
    text: String,
}

impl State {
    fn of(self, topic: &'static str, text: impl fmt::Display) -> Finding {
        Finding { state: self, topic, text: text.to_string() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state {
            State::Ok => "ok",
            State::Missing => "missing",
            State::Warning => "warning",
            State::Failed => "FAILED",
        };
        writeln!(f, "{state:<9}{:<14}{}", self.topic, self.text)
    }
}
