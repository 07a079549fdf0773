//! The work behind every command except training a user's model. Each tool writes its own report.

pub mod cublas;
pub mod doctor;
pub mod fused;
pub mod plan;
pub mod presets;
pub mod probes;
pub mod row;
pub mod statistics;
pub mod suite;
pub mod verify;

/// A flag's value, as the command line spells it.
pub fn spelled(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().map_or(String::new(), |value| value.get_name().into())
}
