//! Result files and printed summaries.

mod folder;
mod training;

pub use folder::Folder;
pub use training::TrainingReport;
