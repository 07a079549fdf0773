//! One small wrapper for each PTX instruction that the kernels use, named after it.
//!
//! Global addresses are `u64` and shared-memory addresses are `u32`.

mod arithmetic;
mod atomics;
mod cluster;
mod memory;
mod mma;
mod parameters;
mod threads;
mod wgmma;

pub use arithmetic::*;
pub(crate) use {atomics::*, cluster::*, memory::*, mma::*, parameters::*, threads::*, wgmma::*};
