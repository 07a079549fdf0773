//! What layers write a program with.

use super::{
    Axis, Buffer, Collective, DType, Group, Kernel, Mat, Mesh, Op, Operation, Phase, Program, Tag, View, Work,
};
use std::sync::Arc;

/// A program in the making.
pub struct Builder {
    program: Program,
    /// Goes on the ops that follow.
    pub tag: Tag,
}

impl Builder {
    /// An empty program that reports `metrics` numbers a step.
    pub fn new(mesh: Mesh, rank: usize, metrics: u64) -> Self {
        let unset = View::default();
        let program = Program {
            mesh,
            rank,
            buffers: Vec::new(),
            ops: Vec::new(),
            step: unset,
            metrics: unset,
            feed: None,
            stop: None,
        };
        let mut builder = Self { program, tag: Tag { phase: Phase::Forward, layer: None, microbatch: None } };
        builder.program.step = builder.initialised(DType::U32, 1, 2, || vec![0; 8]);
        builder.program.metrics =
            builder.initialised(DType::F32, 1, metrics, move || vec![0; 4 * metrics as usize]);
        builder
    }

    /// This rank's group along an axis.
    pub fn group(&self, axis: Axis) -> Group {
        self.program.mesh.group(axis, self.program.rank)
    }

    /// See [`Program::step`].
    pub fn step(&self) -> View {
        self.program.step
    }

    /// See [`Program::metrics`].
    pub fn metrics(&self) -> View {
        self.program.metrics
    }

    /// One of them.
    pub fn metric(&self, index: usize) -> View {
        self.program.metrics.cols(index as u64, 1)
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

    /// Makes [`Program::feed`].
    pub fn feed(&mut self, dtype: DType, rows: u64, cols: u64) -> View {
        let view = self.temporary(dtype, rows, cols);
        self.program.feed = Some(view);
        self.keep(view)
    }

    /// Makes a persistent f32 [`Program::stop`].
    pub fn stop(&mut self, view: View) {
        self.program.stop = Some(view);
    }

    /// Emits ops under a tag, and then goes back to the tag before.
    pub fn tagged<T>(&mut self, tag: Tag, emit: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.tag, tag);
        let result = emit(self);
        self.tag = before;
        result
    }

    pub fn kernel(&mut self, kernel: Kernel<View>) {
        self.program.ops.push(Op::new(Work::Kernel(kernel), self.tag));
    }

    pub fn collective(&mut self, axis: Axis, operation: Operation<View>) {
        let work = Work::Collective(Collective { group: self.group(axis), operation });
        self.program.ops.push(Op::new(work, self.tag));
    }

    /// Sets the last op's [`Op::stands_for`].
    pub fn stands_for(&mut self, collectives: usize) {
        self.program.ops.last_mut().into_iter().for_each(|op| op.stands_for = collectives);
    }

    /// The program as it was written.
    pub fn finish(self) -> Program {
        self.program
    }
}
