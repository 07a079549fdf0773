//! Runs a program on a thread, one op after another.

use super::run_collective;
use crate::Result;
use crate::backend::{Driver, Executor, Mailbox, Step};
use crate::error::require;
use crate::program::kernels::{HostMemory, POISON};
use crate::program::{Arena, Mat, Op, Program, Routine, RoutineId, StreamOrder, View, Work};
use crate::values::copy_in_parallel;
use std::sync::LazyLock;
use std::time::Instant;

/// An op with its addresses.
struct LoadedOp {
    work: Work<Mat>,
    /// Whether a step reports when it ended.
    timed: bool,
    /// In a debug build, the buffers that it uses last. They are filled with NaN after it, so that a later use shows.
    last_used: Vec<usize>,
}

pub struct CpuExecutor<'a> {
    mailbox: &'a Mailbox,
    program: &'a Program,
    arena: Arena,
    /// The arena, followed by the inbox in which a fused reduce-scatter receives the ranks' partial sums.
    memory: HostMemory,
    routines: Vec<Vec<LoadedOp>>,
}

/// Runs one op. A fused op is split up as it is over NCCL, and `inbox` is the address of its receive buffer.
fn run_work(memory: &mut HostMemory, mailbox: &Mailbox, work: &Work<Mat>, inbox: u64) -> Result<()> {
    match work {
        Work::Kernel(kernel) => kernel.run_on_cpu(memory),
        Work::Collective(collective) => run_collective(memory, mailbox, collective),
        Work::Fused(fused) => {
            fused.validate()?;
            let mut run = |work| run_work(memory, mailbox, &work, inbox);
            match fused.routes {
                Some(_) => fused.apart().into_iter().try_for_each(run),
                None => fused.pieces(inbox).into_iter().try_for_each(|(piece, _)| run(piece)),
            }
        }
    }
}

impl<'a> CpuExecutor<'a> {
    pub fn load(mailbox: &'a Mailbox, program: &'a Program, timed: &[usize]) -> Result<Self> {
        program.check_bounds()?;
        let arena = Arena::new(program, &StreamOrder::of_each(program));
        let load_routine = |routine: &Routine| {
            let load_op = |op: &Op| LoadedOp {
                work: op.work.map(|view, _| arena.resolve(0, view)),
                timed: false,
                last_used: Vec::new(),
            };
            let mut ops: Vec<LoadedOp> = routine.ops.iter().map(load_op).collect();
            for (buffer, last_use) in program.last_uses(routine).into_iter().enumerate() {
                if let Some(op) =
                    last_use.filter(|_| cfg!(debug_assertions) && !program.buffers[buffer].persistent)
                {
                    ops[op].last_used.push(buffer);
                }
            }
            ops
        };
        let mut routines: Vec<Vec<LoadedOp>> = program.routines.iter().map(load_routine).collect();
        timed.iter().for_each(|&op| routines[RoutineId::MAIN.0][op].timed = true);

        let inbox = |op: &LoadedOp| if let Work::Fused(fused) = &op.work { fused.inbox_bytes() } else { 0 };
        let mut memory =
            HostMemory::new(arena.bytes + routines.iter().flatten().map(inbox).max().unwrap_or(0))?;
        for (index, buffer) in program.buffers.iter().enumerate() {
            if let Some(initial) = &buffer.initial {
                memory.bytes_mut(arena.offset(index), buffer.bytes).copy_from_slice(&initial());
            }
        }
        Ok(Self { mailbox, program, arena, memory, routines })
    }

    /// The memory of a view. It is an error if the view's size is not `bytes`.
    fn bytes_of(&mut self, view: View, bytes: u64) -> Result<&mut [u8]> {
        self.program.check_view(view)?;
        let mat = self.arena.resolve(0, view);
        require!(bytes == mat.extent(), "{bytes} bytes do not fill {mat:?}");
        Ok(self.memory.bytes_mut(mat.address, bytes))
    }

    fn step(&mut self, id: RoutineId) -> Result<Step> {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        let routine = &self.program.routines[id.0];
        let began_ns = EPOCH.elapsed().as_nanos() as u64;
        let start = Instant::now();
        let elapsed_us = || start.elapsed().as_secs_f64() * 1e6;
        let mut op_ends_us = Vec::new();
        for (op, loaded) in routine.ops.iter().zip(&self.routines[id.0]) {
            run_work(&mut self.memory, self.mailbox, &loaded.work, self.arena.bytes)
                .map_err(|error| error.within(op))?;
            op_ends_us.extend(loaded.timed.then(elapsed_us));
            for &buffer in &loaded.last_used {
                self.memory
                    .bytes_mut(self.arena.offset(buffer), self.program.buffers[buffer].bytes)
                    .fill(POISON);
            }
        }
        let step = self.arena.resolve(0, routine.step);
        let done = self.memory.counter(&step) + 1;
        self.memory.bytes_mut(step.address, 8).copy_from_slice(&done.to_le_bytes());
        let metrics = self.memory.read(&self.arena.resolve(0, routine.metrics));
        let us = elapsed_us();
        Ok(Step { began_ns, device_us: us, host_us: us, op_ends_us, metrics })
    }
}

impl Executor for CpuExecutor<'_> {
    fn write(&mut self, view: View, bytes: &[u8]) -> Result<()> {
        self.bytes_of(view, bytes.len() as u64).map(|memory| copy_in_parallel(memory, bytes))
    }

    fn fill_with_zeros(&mut self, view: View) -> Result<()> {
        self.bytes_of(view, view.mat.extent()).map(|memory| memory.fill(0))
    }

    fn read_into(&mut self, view: View, bytes: &mut [u8]) -> Result<()> {
        self.bytes_of(view, bytes.len() as u64).map(|memory| copy_in_parallel(bytes, memory))
    }

    fn drive(&mut self, id: RoutineId, steps: u64, driver: &mut dyn Driver) -> Result<()> {
        let routine = &self.program.routines[id.0];
        for _ in 0..steps {
            let resolve = |view| self.arena.resolve(0, view);
            if let Some(feed) = routine.feed.map(resolve) {
                let step = self.memory.counter(&resolve(routine.step));
                driver.feed(step, self.memory.bytes_mut(feed.address, feed.extent()))?;
            }
            if let Some(stop) = routine.stop.filter(|_| driver.wants_stop()).map(resolve) {
                self.memory.write(&stop, &[1.0]);
            }
            if driver.report(self.step(id)?).is_break() {
                break;
            }
        }
        Ok(())
    }
}
