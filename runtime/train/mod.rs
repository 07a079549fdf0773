//! Training: a preset, or a user's model with its data and its checkpoints.

mod checkpoint;
mod data;
mod metrics;
mod pretrained;
mod programs;
mod run;
mod save_dir;
mod start;
mod trace;
mod transfer;

pub use checkpoint::Checkpoint;
pub use data::Data;
pub use metrics::Record;
pub use pretrained::Pretrained;
pub use programs::{check_recipe, device_bytes};
pub use run::{EXPORT, Ending, Event, Files, Run};
pub use start::Start;
pub use trace::{Span, Trace};
pub use transfer::{Part, gather, upload};
