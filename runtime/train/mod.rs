//! Training: a preset, or a user's model with its data and its checkpoints.

mod checkpoint;
mod data;
mod metrics;
mod preset;
mod programs;
mod run;
mod start;
mod transfer;
mod vault;

pub use checkpoint::Checkpoint;
pub use data::Data;
pub use metrics::Record;
pub use preset::{Agreement, Outcome, RankRecord, Settings, Training, Weights, save};
pub use programs::check_recipe;
pub use run::{Ending, Event, Files, Run};
pub use start::Start;
pub use transfer::{Part, gather, upload};
