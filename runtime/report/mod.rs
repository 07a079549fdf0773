//! Result files and printed summaries.

mod folder;
mod page;
mod plan;
mod row;
mod suite;
mod trace;
mod training;

pub use folder::Folder;
pub(crate) use row::row;
pub use row::{Row, groups, medians, numbers};
pub use suite::SuiteReport;
pub use trace::Trace;
pub use training::TrainingReport;
