//! What the benchmarks share: one harness that times us and our peers in turn, and a GPU to do it on.
#![allow(dead_code)] // Each benchmark takes a part.

#[path = "../../tests/support/float64.rs"]
pub mod float64;
pub mod gpu;
pub mod race;
pub mod ranks;
pub mod torch;
