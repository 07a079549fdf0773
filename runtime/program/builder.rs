//! The builder through which layers allocate buffers and emit ops.

use super::{
    Axis, Buffer, Collective, DType, Epilogue, Gemm, Group, Kernel, Mat, Mesh, Op, Operation, Phase, Program,
    Role, Routine, RoutineId, Tag, View, Work,
};
use std::collections::HashSet;
use std::sync::Arc;

const FIRST_TAG: Tag = Tag { phase: Phase::Forward, layer: None, microbatch: None };

/// One op's handle on a matrix that several ops of a step accumulate into, such as a gradient.
#[derive(Clone, Copy, Debug)]
pub struct Accumulator {
    pub out: View,
    /// Whether the op adds to what is there. The first one stores, so nothing has to be zeroed between steps.
    pub accumulate: bool,
}

impl Accumulator {
    /// The epilogue that stores a GEMM's result in `out`, or adds it there.
    pub fn epilogue(self) -> Epilogue<View> {
        if self.accumulate { Epilogue::accumulate(self.out) } else { Epilogue::store(self.out) }
    }
}

/// A program that is being written.
pub struct Builder {
    /// The buffers, and the routines that have ended.
    program: Program,
    /// The routine that is being written.
    routine: Routine,
    /// The buffer and the offset of each view that [`Self::is_first_write`] has been asked about in this routine.
    written: HashSet<(usize, u64)>,
    /// The tag of the ops that follow.
    pub tag: Tag,
    /// The role of the ops that follow.
    pub role: Role,
    /// Whether [`Self::dense_gemm`] gives FP8 GEMMs.
    pub fp8: bool,
}

impl Builder {
    /// An empty program whose main routine reports `metrics` numbers a step.
    pub fn new(mesh: Mesh, rank: usize, metrics: u64) -> Self {
        let program = Program { mesh, rank, buffers: Vec::new(), routines: Vec::new() };
        let mut builder = Self {
            program,
            routine: Routine::default(),
            written: HashSet::new(),
            tag: FIRST_TAG,
            role: Role::Other,
            fp8: false,
        };
        builder.routine = builder.empty_routine(metrics);
        builder
    }

    /// Ends the current routine. The ops that follow go into a new one, which reports `metrics` numbers a step.
    pub fn begin_routine(&mut self, metrics: u64) -> RoutineId {
        let next = self.empty_routine(metrics);
        self.program.routines.push(std::mem::replace(&mut self.routine, next));
        self.tag = FIRST_TAG;
        self.written.clear();
        RoutineId(self.program.routines.len())
    }

    fn empty_routine(&mut self, metrics: u64) -> Routine {
        Routine {
            step: self.initialised(DType::U32, 1, 2, || vec![0; 8]),
            metrics: self.initialised(DType::F32, 1, metrics, move || vec![0; 4 * metrics as usize]),
            ..Routine::default()
        }
    }

    /// This rank's group along an axis.
    pub fn group(&self, axis: Axis) -> Group {
        self.program.mesh.group(axis, self.program.rank)
    }

    /// See [`Routine::step`].
    pub fn step(&self) -> View {
        self.routine.step
    }

    /// See [`Routine::metrics`].
    pub fn metrics(&self) -> View {
        self.routine.metrics
    }

    /// One of the routine's metrics.
    pub fn metric(&self, index: usize) -> View {
        self.routine.metrics.cols(index as u64, 1)
    }

    /// A matrix that lives from its first use in a step to its last.
    pub fn temporary(&mut self, dtype: DType, rows: u64, cols: u64) -> View {
        let mat = Mat::dense(0, dtype, rows, cols);
        self.program.buffers.push(Buffer { bytes: mat.extent(), persistent: false, initial: None });
        View { buffer: self.program.buffers.len() - 1, mat }
    }

    /// A temporary of another's type and shape.
    pub fn like(&mut self, view: View) -> View {
        self.temporary(view.mat.dtype, view.mat.rows, view.mat.cols)
    }

    /// Makes a view's buffer persistent.
    pub fn keep(&mut self, view: View) -> View {
        self.program.buffers[view.buffer].persistent = true;
        view
    }

    /// A persistent matrix that starts as the bytes that `content` makes.
    pub fn initialised(
        &mut self,
        dtype: DType,
        rows: u64,
        cols: u64,
        content: impl Fn() -> Vec<u8> + Send + Sync + 'static,
    ) -> View {
        let view = self.temporary(dtype, rows, cols);
        self.program.buffers[view.buffer].initial = Some(Arc::new(content));
        self.keep(view)
    }

    /// A persistent f32 matrix whose elements all start as `value`.
    pub fn filled(&mut self, rows: u64, cols: u64, value: f32) -> View {
        self.initialised(DType::F32, rows, cols, move || value.to_le_bytes().repeat((rows * cols) as usize))
    }

    /// Whether this is the first call for a view in this routine. The caller must then emit an op that writes the view.
    /// Views that are asked about must be equal or disjoint.
    pub fn is_first_write(&mut self, view: View) -> bool {
        self.written.insert((view.buffer, view.mat.address))
    }

    /// Tells the next op whether to store its term of a sum in `out`, or to add it to those of earlier ops.
    pub fn accumulator(&mut self, out: View) -> Accumulator {
        Accumulator { out, accumulate: !self.is_first_write(out) }
    }

    /// Allocates the routine's [`Routine::feed`], the buffer that the host fills before each step.
    pub fn feed(&mut self, dtype: DType, rows: u64, cols: u64) -> View {
        let view = self.temporary(dtype, rows, cols);
        self.routine.feed = Some(view);
        self.keep(view)
    }

    /// Makes a persistent f32 the [`Routine::stop`] flag.
    pub fn stop(&mut self, view: View) {
        self.routine.stop = Some(view);
    }

    /// Emits ops under a tag, and then goes back to the tag before.
    pub fn tagged<T>(&mut self, tag: Tag, emit: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.tag, tag);
        let result = emit(self);
        self.tag = before;
        result
    }

    /// Emits ops in a role, and then goes back to the role before.
    pub fn in_role<T>(&mut self, role: Role, emit: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.role, role);
        let result = emit(self);
        self.role = before;
        result
    }

    pub fn kernel(&mut self, kernel: impl Into<Kernel<View>>) {
        self.push(Work::Kernel(kernel.into()));
    }

    /// Emits a dense GEMM, which runs in FP8 if [`Self::fp8`] is set.
    pub fn dense_gemm(&mut self, gemm: Gemm<View>) {
        self.push(Work::Kernel(gemm.into())).wants_fp8 = self.fp8;
    }

    pub fn collective(&mut self, axis: Axis, operation: Operation<View>) {
        self.push(Work::Collective(Collective { group: self.group(axis), operation }));
    }

    fn push(&mut self, work: Work<View>) -> &mut Op {
        self.routine.ops.push_mut(Op { role: self.role, ..Op::new(work, self.tag) })
    }

    /// Sets the last op's [`Op::stands_for`].
    pub fn stands_for(&mut self, collectives: usize) {
        self.routine.ops.last_mut().into_iter().for_each(|op| op.stands_for = collectives);
    }

    /// Returns the program, with no rewrite applied yet.
    pub fn finish(mut self) -> Program {
        self.program.routines.push(self.routine);
        self.program
    }
}
