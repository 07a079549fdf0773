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

/// A flag's value, as the command line spells it.
pub fn spelled(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().map_or(String::new(), |value| value.get_name().into())
}
