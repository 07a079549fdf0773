//! What the benchmarks share: one harness that times us and our baselines in turn, and the GPU that they run on.
#![allow(dead_code)] // Each benchmark uses only some of it.

#[path = "../../tests/support/float64.rs"]
pub mod float64;
pub mod gpu;
pub mod harness;
pub mod ranks;
pub mod torch;
