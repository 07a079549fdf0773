//! The GPU: the driver, kernel launchers, peer memory and NCCL, and the executor that runs a program on them.

mod asynchronous;
pub mod cublas;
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
mod rank;
mod reach;
mod stall;
pub mod stream;
pub mod transport;
pub mod window;

pub use asynchronous::CudaQueues;
pub use gpu::{Gpu, ptx};
pub use partition::Share;
pub use rank::{CudaRank, Peers};
