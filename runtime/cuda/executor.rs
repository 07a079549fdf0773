//! A program on a GPU: its arena, the workspaces of its groups, and its routines.

use super::CudaRank;
use super::driver::cu;
use super::fused::Workspace;
use super::memory::{BounceBuffer, DeviceMemory};
use super::routine::{LaunchMode, LoadedRoutine};
use crate::Result;
use crate::backend::{Driver, Executor, Rank};
use crate::error::require;
use crate::program::{Arena, Axis, Group, Op, Program, RoutineId, StreamOrder, View, WorkspaceSize};
use std::collections::BTreeMap;
use std::rc::Rc;

pub struct CudaExecutor<'a> {
    routines: Vec<LoadedRoutine<'a>>,
    rank: &'a CudaRank,
    program: &'a Program,
    arena: Arena,
    memory: Rc<DeviceMemory>,
    bounce: Rc<BounceBuffer>,
    _workspaces: BTreeMap<Axis, Rc<Workspace>>,
}

impl<'a> CudaExecutor<'a> {
    pub fn load(rank: &'a CudaRank, program: &'a Program, timed: &[usize]) -> Result<Self> {
        program.check_bounds()?;
        let workspace_sizes = open_groups(rank, program)?;
        let orders = StreamOrder::of_each(program);
        let arena = Arena::new(program, &orders);
        // The arena starts as NaN, so that a read of memory that nothing wrote shows in the results.
        let memory =
            rank.keep_alive(DeviceMemory::filled(&rank.partition.gpu, rank.stream(), arena.bytes, u32::MAX)?);
        let mut workspaces = BTreeMap::new();
        for (group, size) in workspace_sizes {
            workspaces.insert(group.axis, Workspace::open(rank, group, size, Some(&memory))?);
        }
        let bounce = rank.keep_alive(BounceBuffer::new(&memory)?);
        let resolve = |view| arena.resolve(memory.address, view);
        let mut routines = Vec::new();
        for (index, (routine, order)) in program.routines.iter().zip(&orders).enumerate() {
            let timed = if RoutineId(index) == RoutineId::MAIN { timed } else { &[] };
            routines.push(LoadedRoutine::new(rank, routine, order, timed, &workspaces, &resolve)?);
        }
        let mut this = Self { routines, rank, program, arena, memory, bounce, _workspaces: workspaces };
        this.routines.iter().try_for_each(LoadedRoutine::connect)?;
        for (index, buffer) in program.buffers.iter().enumerate() {
            if let Some(initial) = &buffer.initial {
                this.memory.write(
                    rank.stream(),
                    this.memory.address + this.arena.offset(index),
                    &initial(),
                )?;
            }
        }
        rank.barrier()?;
        this.routines.iter_mut().try_for_each(LoadedRoutine::capture)?;
        rank.stream().synchronize()?;
        rank.barrier()?;
        Ok(this)
    }

    /// The address of a view. It fails unless the view spans exactly `bytes`.
    fn address_of(&self, view: View, bytes: u64) -> Result<u64> {
        self.program.check_view(view)?;
        let mat = self.arena.resolve(self.memory.address, view);
        require!(bytes == mat.extent(), "{bytes} bytes do not fill {mat:?}");
        Ok(mat.address)
    }

    fn run_steps(
        &mut self,
        id: RoutineId,
        steps: u64,
        mode: LaunchMode,
        driver: &mut dyn Driver,
    ) -> Result<()> {
        let first_step = bytemuck::pod_read_unaligned(&self.read(self.program.routines[id.0].step)?);
        self.routines[id.0].run(first_step, steps, mode, driver)
    }
}

/// Forms, on every rank and in one order, each group that any rank's program uses. Returns those that need a workspace
/// for fused ops, with its size.
fn open_groups(rank: &CudaRank, program: &Program) -> Result<Vec<(Group, WorkspaceSize)>> {
    let needs = Axis::ALL.map(|axis| {
        let ops = program
            .all_ops()
            .filter(|op| op.collective().is_some_and(|collective| collective.group.axis == axis));
        ops.map(Op::workspace_size).reduce(WorkspaceSize::covering)
    });
    let everyone = (rank as &dyn Rank).all_gather_value(&needs)?;
    let mut sizes = Vec::new();
    rank.free_unused()?;
    for (index, axis) in Axis::ALL.into_iter().enumerate() {
        let Some(size) = everyone.iter().filter_map(|needs| needs[index]).reduce(WorkspaceSize::covering)
        else {
            continue;
        };
        let group = program.mesh.group(axis, program.rank);
        rank.transport(group)?;
        if size != WorkspaceSize::default() {
            sizes.push((group, size));
        }
    }
    Ok(sizes)
}

impl Executor for CudaExecutor<'_> {
    fn write(&mut self, view: View, bytes: &[u8]) -> Result<()> {
        let address = self.address_of(view, bytes.len() as u64)?;
        self.bounce.write(&self.memory, self.rank.stream(), address, bytes)
    }

    fn fill_with_zeros(&mut self, view: View) -> Result<()> {
        let bytes = view.mat.extent();
        self.memory.fill_with_zeros(self.rank.stream(), self.address_of(view, bytes)?, bytes)
    }

    fn read_into(&mut self, view: View, bytes: &mut [u8]) -> Result<()> {
        let address = self.address_of(view, bytes.len() as u64)?;
        self.bounce.read(&self.memory, self.rank.stream(), address, bytes)
    }

    fn drive(&mut self, routine: RoutineId, steps: u64, driver: &mut dyn Driver) -> Result<()> {
        self.run_steps(routine, steps, LaunchMode::Graph, driver)
    }

    /// Runs one step under the profiler. One rank's `cuProfilerStop` may end the capture for all ranks, so there are
    /// barriers around the start and the stop.
    fn profile(&mut self, driver: &mut dyn Driver) -> Result<()> {
        self.rank.barrier()?;
        // SAFETY: neither call takes an argument.
        unsafe { cu!(cuProfilerStart())? };
        self.rank.barrier()?;
        self.run_steps(RoutineId::MAIN, 1, LaunchMode::OpByOp, driver)?;
        self.rank.barrier()?;
        unsafe { cu!(cuProfilerStop())? };
        self.rank.barrier()
    }
}

impl Drop for CudaExecutor<'_> {
    /// Waits for the enqueued work, which uses this executor's memory. After a failure that work has been cancelled.
    fn drop(&mut self) {
        for stream in &self.rank.partition.streams {
            let _ = self.rank.guarded("ending the last step", || stream.synchronize());
        }
    }
}
