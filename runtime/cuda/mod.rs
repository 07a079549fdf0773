//! The GPU: the driver, kernel launchers, peer memory and NCCL, and the executor that runs a program on them.

pub mod driver;
mod executor;
mod feeder;
pub mod fused;
mod gpu;
mod journal;
pub mod launcher;
pub mod libraries;
pub mod memory;
pub mod nccl;
mod partition;
mod peer_access;
pub mod ptx;
mod rank;
mod routine;
mod stall;
pub mod stream;
pub mod transport;
pub mod window;

pub use gpu::Gpu;
pub use partition::SmPartition;
pub use rank::{CudaRank, Peers};
