//! GPU kernels written in Rust, and a small model-parallel training runtime on top of them.
//!
//! Start at [`Kernels`] for one GPU, and at [`Ranks`] for collectives and fused operations.
//! The items on this page are the public API, and later releases keep them working.

mod doctor;
mod error;
mod kernels;

pub use cudarc;
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use kernels::{
    Communicator, Element, Float, FusedLinear, Kernels, Matrix, MatrixMut, Output, Pass, Pending, Ranks,
};
pub use launch::Transport;

// The command, the tests and the benchmarks use these. They are not API, and may change in any release.
#[doc(hidden)]
pub mod asynchronous;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod cpu;
#[doc(hidden)]
pub mod cuda;
#[doc(hidden)]
pub mod estimate;
#[doc(hidden)]
pub mod executor;
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod fused;
#[doc(hidden)]
pub mod launch;
#[doc(hidden)]
pub mod measure;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod plan;
#[doc(hidden)]
pub mod report;
#[doc(hidden)]
pub mod statistics;
#[doc(hidden)]
pub mod train;
#[doc(hidden)]
pub mod values;
#[doc(hidden)]
pub mod verify;
