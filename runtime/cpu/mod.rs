//! Runs a program on a thread, one op after another. Every GPU kernel has its twin here.

mod collectives;
mod gemm;
mod kernels;
mod memory;
mod rows;

pub use collectives::run as run_collective;
pub use kernels::run_kernel;
pub use memory::Memory;

use crate::Result;
use crate::backend::Mailbox;
use crate::backend::{Driver, Executor, Rank, Step};
use crate::program::{Arena, Mat, Program, StreamOrder, View, Work};
use std::sync::LazyLock;
use std::time::Instant;

/// A rank with no GPU.
pub struct CpuRank(pub Mailbox);

impl Rank for CpuRank {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.0.all_gather_bytes(bytes)
    }

    fn barrier(&self) -> Result<()> {
        self.all_gather_bytes(Vec::new()).map(drop)
    }

    fn load<'a>(&'a self, program: &'a Program, timed: &[usize]) -> Result<Box<dyn Executor + 'a>> {
        let arena = Arena::new(program, &StreamOrder::new(program));
        let work: Vec<_> =
            program.ops.iter().map(|op| op.work.map(|view, _| arena.resolve(0, view))).collect();
        let inbox = |work: &Work<Mat>| if let Work::Fused(fused) = work { fused.inbox_bytes() } else { 0 };
        let mut memory = Memory::new(arena.bytes + work.iter().map(inbox).max().unwrap_or(0))?;
        let mut dying = vec![Vec::new(); program.ops.len()];
        for (index, (buffer, last_use)) in program.buffers.iter().zip(program.last_uses()).enumerate() {
            if let Some(initial) = &buffer.initial {
                memory.bytes_mut(arena.offset(index), buffer.bytes).copy_from_slice(&initial());
            }
            if let Some(op) = last_use.filter(|_| cfg!(debug_assertions) && !buffer.persistent) {
                dying[op].push((arena.offset(index), buffer.bytes));
            }
        }
        Ok(Box::new(CpuExecutor {
            mailbox: &self.0,
            program,
            timed: timed.to_vec(),
            arena,
            memory,
            work,
            dying,
        }))
    }
}

struct CpuExecutor<'a> {
    mailbox: &'a Mailbox,
    program: &'a Program,
    timed: Vec<usize>,
    arena: Arena,
    memory: Memory,
    work: Vec<Work<Mat>>,
    /// In a debug build, the ranges to fill with NaN after each op, so that a use after the last one shows.
    dying: Vec<Vec<(u64, u64)>>,
}

/// A fused op runs as its pieces, with their inbox after the arena.
fn perform(memory: &mut Memory, mailbox: &Mailbox, work: &Work<Mat>, inbox: u64) -> Result<()> {
    match work {
        Work::Kernel(kernel) => run_kernel(memory, kernel),
        Work::Collective(collective) => run_collective(memory, mailbox, collective),
        Work::Fused(fused) => {
            fused.validate()?;
            fused.pieces(inbox).iter().try_for_each(|(piece, _)| perform(memory, mailbox, piece, inbox))
        }
    }
}

impl CpuExecutor<'_> {
    fn step(&mut self) -> Result<Step> {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        let began_ns = EPOCH.elapsed().as_nanos() as u64;
        let start = Instant::now();
        let elapsed_us = || start.elapsed().as_secs_f64() * 1e6;
        let mut op_ends_us = Vec::new();
        for (index, work) in self.work.iter().enumerate() {
            perform(&mut self.memory, self.mailbox, work, self.arena.bytes)
                .map_err(|error| error.within(&self.program.ops[index]))?;
            if self.timed.get(op_ends_us.len()) == Some(&index) {
                op_ends_us.push(elapsed_us());
            }
            self.dying[index]
                .iter()
                .for_each(|&(start, bytes)| self.memory.bytes_mut(start, bytes).fill(memory::POISON));
        }
        let step = self.arena.resolve(0, self.program.step);
        let done = self.memory.counter(&step) + 1;
        self.memory.bytes_mut(step.address, 8).copy_from_slice(&done.to_le_bytes());
        let metrics = self.memory.read(&self.arena.resolve(0, self.program.metrics));
        let us = elapsed_us();
        Ok(Step { began_ns, device_us: us, host_us: us, op_ends_us, metrics })
    }
}

impl Executor for CpuExecutor<'_> {
    fn write(&mut self, view: View, bytes: &[u8]) -> Result<()> {
        let mat = self.arena.resolve(0, view);
        crate::error::require!(
            bytes.len() as u64 == mat.extent(),
            "{} bytes do not fill {mat:?}",
            bytes.len()
        );
        self.memory.bytes_mut(mat.address, mat.extent()).copy_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, view: View) -> Result<Vec<u8>> {
        let mat = self.arena.resolve(0, view);
        Ok(self.memory.bytes(mat.address, mat.extent()).to_vec())
    }

    fn drive(&mut self, steps: u64, driver: &mut dyn Driver) -> Result<()> {
        for _ in 0..steps {
            let resolve = |view| self.arena.resolve(0, view);
            if let Some(feed) = self.program.feed.map(resolve) {
                let step = self.memory.counter(&resolve(self.program.step));
                driver.feed(step, self.memory.bytes_mut(feed.address, feed.extent()))?;
            }
            if let Some(stop) = self.program.stop.filter(|_| driver.wants_stop()).map(resolve) {
                self.memory.write(&stop, &[1.0]);
            }
            if driver.report(self.step()?).is_break() {
                break;
            }
        }
        Ok(())
    }
}
