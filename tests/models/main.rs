//! Users' models: their gradients on every layout, their data, and their checkpoints.

#[allow(dead_code)] // Other test crates use the rest.
#[macro_use]
#[path = "../training/ranks.rs"]
mod ranks;

mod checkpoints;
mod command;
mod data;
mod fixtures;
mod float64;
mod folder;
mod hazards;
mod init;
mod layouts;
mod memory;
mod saves;
mod settings;
mod support;
mod updates;
