//! Users' models: their gradients on every layout, their data, and their checkpoints.

#[allow(dead_code)] // The presets' tests take the rest.
#[macro_use]
#[path = "../training/ranks.rs"]
mod ranks;

mod float64;
mod hazards;
mod layouts;
mod support;
