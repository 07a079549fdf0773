//! The fused operations, for callers.

use super::fp8::bind_parts;
use super::matrix::BufferUses;
use super::{Communicator, Fp8Matrix, Matrix, MatrixMut, Output};
use crate::backend::Rank;
use crate::cuda::action::PrepareOptions;
use crate::cuda::fused::Workspace;
use crate::cuda::memory::DeviceMemory;
use crate::error::require;
use crate::program::kernels::Quantized;
use crate::program::kernels::checks::expect;
use crate::program::{Collective, DType, Epilogue, Fused, Gemm, Layout, Mat, Operation, Work, WorkspaceSize};
use crate::{Result, bf16};
use std::rc::Rc;

/// How a fused operation multiplies by a weight of `[out, in]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// `x w^T`.
    Forward,
    /// `dy w`.
    Backward,
}

impl Pass {
    pub(super) fn layout(self) -> Layout {
        if self == Self::Forward { Layout::Forward } else { Layout::InputGradient }
    }
}

/// All-gather + linear and linear + reduce-scatter, with the memory that they communicate through.
///
/// Over peer memory on Hopper each is one kernel. Elsewhere, pieces move on a second stream while those that have
/// arrived are multiplied. Both forms are bitwise equal to running the collective and the GEMM separately, with sums
/// over ranks taken in `f32` and in rank order. A call only enqueues, and can be captured in a graph.
///
/// Rank `r` has `rows[r]` rows, which may be 0, and every rank passes the same list. Matrices are `bf16`, and their
/// rows are multiples of 8 elements, aligned to 16 bytes. Those that are gathered or scattered have no gaps.
/// Each operation with [`Pass::Backward`] is the input gradient of the other.
///
/// ```no_run
/// use warpweave::{Matrix, MatrixMut, Pass, Ranks, bf16};
///
/// Ranks::new(2).run(|rank| {
///     let fused = rank.fused(256, 1024)?;
///     let zeros = |length| rank.stream().alloc_zeros::<bf16>(length);
///     let h = zeros(512 * 2048)?;
///     let w = zeros(1024 * 2048)?;
///     let mut y = zeros(256 * 1024)?;
///     let h = Matrix::new(&h, 512, 2048)?;
///     let w = Matrix::new(&w, 1024, 2048)?;
///     fused.linear_reduce_scatter(Pass::Forward, &[256, 256], h, w, MatrixMut::new(&mut y, 256, 1024)?)
/// })?;
/// # Ok::<(), warpweave::Error>(())
/// ```
pub struct FusedLinear<'c> {
    communicator: &'c Communicator<'c>,
    workspace: Rc<Workspace>,
    /// This rank's partial sums for all ranks' rows.
    partials: Rc<DeviceMemory>,
}

impl Communicator<'_> {
    /// Allocates a workspace for fused operations in which no rank contributes or keeps more than `rows` x `cols`
    /// elements. Every rank calls it with the same sizes. On each GPU it takes `2 * world_size` such matrices, which
    /// stay allocated until the ranks end.
    pub fn fused(&self, rows: usize, cols: usize) -> Result<FusedLinear<'_>> {
        let rank = &*self.rank;
        let capacity = [rows as u64, cols as u64];
        self.agree_on_workspace([rows, cols])?;
        let workspace = Workspace::open(rank, self.group, WorkspaceSize::dense(capacity), None)?;
        let bytes = 2 * capacity[0] * capacity[1] * self.world_size() as u64;
        let partials = rank.keep_alive(DeviceMemory::filled(&rank.partition.gpu, rank.stream(), bytes, 0)?);
        rank.barrier()?;
        Ok(FusedLinear { communicator: self, workspace, partials })
    }

    /// Waits for this rank's work, and checks that all ranks ask for a workspace of these sizes.
    pub(super) fn agree_on_workspace<const N: usize>(&self, sizes: [usize; N]) -> Result<()> {
        self.synchronize()?;
        let all = (&*self.rank as &dyn Rank).all_gather_value(&sizes.to_vec())?;
        let other = all.iter().position(|theirs| *theirs != all[0]).unwrap_or(0);
        require!(
            other == 0,
            "the ranks disagree on the workspace: rank 0 asks for {:?} and rank {other} for {:?}",
            all[0],
            all[other]
        );
        Ok(())
    }
}

impl FusedLinear<'_> {
    /// Gathers every rank's `x` into `gathered`, and multiplies that by up to four weights.
    pub fn all_gather_linear<'a>(
        &'a self,
        pass: Pass,
        rows: &[usize],
        x: Matrix<'a, bf16>,
        gathered: MatrixMut<'a, bf16>,
        weights: impl IntoIterator<Item = (Matrix<'a, bf16>, Output<'a, bf16>)>,
    ) -> Result<()> {
        self.run(rows, |uses, counts| {
            let parts = weights
                .into_iter()
                .map(|(w, output)| Ok((w.bind(uses)?, output.bind(uses)?)))
                .collect::<Result<_>>()?;
            let out = gathered.bind(uses)?;
            let gather = Operation::AllGather { input: x.bind(uses)?, out, counts };
            Ok((gather, Gemm::with_parts(pass.layout(), out, parts)))
        })
    }

    /// [`Self::all_gather_linear`] in FP8, which moves about half the bytes. `x` and `gathered` have
    /// [`Fp8Scaling::Rows`](crate::Fp8Scaling::Rows). The scales travel too, so the workspace must be at least 192
    /// columns wide.
    pub fn all_gather_linear_fp8<'a>(
        &'a self,
        rows: &[usize],
        x: &'a Fp8Matrix,
        gathered: &'a mut Fp8Matrix,
        weights: impl IntoIterator<Item = (&'a Fp8Matrix, Output<'a, bf16>)>,
    ) -> Result<()> {
        self.run(rows, |uses, counts| {
            let own = x.bind(uses)?;
            let all = gathered.bind_mut(uses)?;
            let Quantized { values, scales } = own.matrix;
            expect("gathered matrix", &all.matrix.values, DType::Fp8, all.storage.rows, values.cols)?;
            require!(scales.rows == values.rows, "the input must have scales for each of its rows");
            let gather = Operation::AllGather { input: own.storage, out: all.storage, counts };
            Ok((gather, Gemm::in_fp8(all.matrix, bind_parts(weights, uses)?)))
        })
    }

    /// Multiplies `x`, which has all ranks' rows, by `w`. Each rank's `y` gets its own rows of the sum over ranks.
    pub fn linear_reduce_scatter<'a>(
        &'a self,
        pass: Pass,
        rows: &[usize],
        x: Matrix<'a, bf16>,
        w: Matrix<'a, bf16>,
        y: MatrixMut<'a, bf16>,
    ) -> Result<()> {
        self.run(rows, |uses, counts| {
            let x = x.bind(uses)?;
            let (scatter, epilogue) = self.scatter(x.rows, y.bind(uses)?, counts);
            Ok((scatter, Gemm::new(pass.layout(), x, w.bind(uses)?, epilogue)))
        })
    }

    /// [`Self::linear_reduce_scatter`] with a GEMM in FP8. `x` has [`Fp8Scaling::Rows`](crate::Fp8Scaling::Rows).
    pub fn linear_reduce_scatter_fp8<'a>(
        &'a self,
        rows: &[usize],
        x: &'a Fp8Matrix,
        w: &'a Fp8Matrix,
        y: MatrixMut<'a, bf16>,
    ) -> Result<()> {
        self.run(rows, |uses, counts| {
            let x = x.bind(uses)?.matrix;
            let (scatter, epilogue) = self.scatter(x.values.rows, y.bind(uses)?, counts);
            Ok((scatter, Gemm::in_fp8(x, vec![(w.bind(uses)?.matrix, epilogue)])))
        })
    }

    /// The reduce-scatter of this many rows of partial sums, and the epilogue that stores them.
    fn scatter(&self, rows: u64, out: Mat, counts: Vec<u64>) -> (Operation<Mat>, Epilogue<Mat>) {
        // Checking the counts against the workspace also keeps this inside its allocation.
        let input = Mat::dense(self.partials.address, DType::Bf16, rows, out.cols);
        (Operation::ReduceScatter { input, out, counts }, Epilogue::store(input))
    }

    fn run<'a>(
        &'a self,
        rows: &[usize],
        describe: impl FnOnce(&mut BufferUses<'a>, Vec<u64>) -> Result<(Operation<Mat>, Gemm<Mat>)>,
    ) -> Result<()> {
        let rank = &*self.communicator.rank;
        let group = self.communicator.group;
        self.communicator.on_compute_stream(|uses, stream| {
            let (operation, gemm) = describe(uses, rows.iter().map(|&count| count as u64).collect())?;
            let op = Fused::new(Collective { group, operation }, gemm);
            let name = op.name();
            let options = PrepareOptions { workspace: Some(&self.workspace), ..PrepareOptions::default() };
            let action = rank.prepare(&Work::Fused(op), options)?.without_pdl();
            // SAFETY: the views lie inside buffers that cudarc frees only after the caller's stream has passed this.
            unsafe { rank.enqueue(name, &action, stream()?) }
        })
    }
}

impl std::fmt::Debug for FusedLinear<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FusedLinear").field("one_kernel", &self.workspace.windows().is_some()).finish()
    }
}
