//! The CPU backend. A rank is a thread that runs each kernel's *CPU twin*, which computes the same result on the host.

mod collectives;
mod executor;

pub use collectives::run as run_collective;

use crate::Result;
use crate::backend::{Bootstrap, Executor, Mailbox, Rank};
use crate::program::Program;
use executor::CpuExecutor;

/// A rank with no GPU.
pub struct CpuRank(pub Mailbox);

impl Rank for CpuRank {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.0.all_gather_bytes(bytes)
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let sources = 0..if self.0.rank == 0 { self.0.size() } else { 0 };
        self.0.exchange(vec![(0, bytes)], &Vec::from_iter(sources))
    }

    fn barrier(&self) -> Result<()> {
        self.0.barrier()
    }

    fn load<'a>(&'a self, program: &'a Program, timed: &[usize]) -> Result<Box<dyn Executor + 'a>> {
        Ok(Box::new(CpuExecutor::load(&self.0, program, timed)?))
    }
}
