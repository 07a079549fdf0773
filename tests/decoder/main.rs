//! Language models: the six families against transformers and against float64, under every layout, and their files.

#[allow(dead_code)] // Other test crates use the rest.
#[macro_use]
#[path = "../training/ranks.rs"]
mod ranks;

mod command;
mod config;
mod families;
mod fixtures;
mod float64;
mod fp8;
mod fused;
mod hazards;
mod import;
mod layouts;
mod lowering;
mod memory;
mod support;
