//! The GPU: the driver, kernel launchers, peer memory and NCCL, and the executor that runs a program on them.

pub mod action;
pub mod driver;
mod executor;
mod feeder;
pub mod fused;
mod gpu;
pub mod launcher;
pub mod libraries;
pub mod memory;
pub mod nccl;
mod nccl_world;
mod partition;
mod peer_access;
pub mod ptx;
mod rank;
mod routine;
mod stall;
mod step_reports;
pub mod stream;
pub mod topology;
pub mod transport;
mod wait;
mod watchdog;
pub mod window;

pub use gpu::Gpu;
pub use nccl_world::NcclWorld;
pub use partition::SmPartition;
pub use rank::{CudaRank, Peers};
pub use watchdog::Watchdog;
