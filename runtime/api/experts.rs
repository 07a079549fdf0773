//! The fused operations of experts, for callers.

use super::matrix::BufferUses;
use super::{Communicator, Matrix, MatrixMut, Output, Pass};
use crate::backend::Rank;
use crate::cuda::action::{Action, PrepareOptions};
use crate::cuda::fused::Workspace;
use crate::cuda::memory::DeviceMemory;
use crate::error::{error, require};
use crate::program::kernels::Pointwise;
use crate::program::{DType, Direction, Epilogue, ExpertRoutes, Gemm, Mat, View, Work, WorkspaceSize};
use crate::{Result, bf16};
use cudarc::driver::CudaSlice;
use gpu_kernels::routing::MAX_EXPERTS;
use std::rc::Rc;

/// The limit on the number of rows that a rank routes, and on their width.
const MAX_SIDE: usize = 1 << 22;

/// Dispatch + grouped GEMM and grouped GEMM + combine, with the memory that they communicate through.
///
/// The ranks have equally many experts each, in order. Every rank *routes* some rows, sorted by expert with no padding.
/// A dispatch takes them to their experts' ranks, and a combine brings a row back for each. On those ranks, the rows are
/// laid out as for [`Kernels::grouped_linear`](crate::Kernels::grouped_linear), in [`Self::expert_rows`] rows.
///
/// Over peer memory on Hopper each operation is one kernel, with a copy of the routed rows before or after it. The host
/// never waits, and a call can be captured in a graph. Elsewhere it is an all-to-all and a GEMM, and over NCCL the host
/// waits for the counts. Both forms give bitwise equal results. Matrices have the same requirements as for
/// [`FusedLinear`](crate::FusedLinear), and each operation with [`Pass::Backward`] is the input gradient of the other.
///
/// ```no_run
/// use warpweave::{Matrix, MatrixMut, Pass, Ranks, bf16};
///
/// // Each of two ranks routes 256 rows of width 512 to four experts, of which it has two.
/// Ranks::new(2).run(|rank| {
///     let experts = rank.fused_experts(4, 256, 512)?;
///     let rows = experts.expert_rows();
///     let zeros = |length| rank.stream().alloc_zeros::<bf16>(length);
///     let x = zeros(256 * 512)?;
///     let w = zeros(2 * 1024 * 512)?;
///     let mut arrived = zeros(rows * 512)?;
///     let mut h = zeros(rows * 1024)?;
///     let counts = rank.stream().clone_htod(&[100u32, 0, 56, 100])?;
///
///     let mut routing = experts.routing()?;
///     experts.route(Matrix::new(&counts, 1, 4)?, &mut routing)?;
///     let weight = (Matrix::new(&w, 2 * 1024, 512)?, MatrixMut::new(&mut h, rows, 1024)?.into());
///     let arrived = MatrixMut::new(&mut arrived, rows, 512)?;
///     experts.dispatch_linear(Pass::Forward, &routing, Matrix::new(&x, 256, 512)?, arrived, [weight])
/// })?;
/// # Ok::<(), warpweave::Error>(())
/// ```
pub struct FusedExperts<'c> {
    communicator: &'c Communicator<'c>,
    /// Its addresses are offsets in an [`ExpertRouting`].
    routes: ExpertRoutes,
    routing_words: usize,
    /// The most rows that a rank routes, and their greatest width.
    capacity: [u64; 2],
    workspace: Rc<Workspace>,
    /// In the one-kernel form, a copy of the routed rows that other ranks can access. In the unfused form, the receive
    /// buffer of the all-to-all.
    staging: Rc<DeviceMemory>,
    /// The results that a combine sends.
    results: Rc<DeviceMemory>,
}

/// Where the rows of one batch go. [`FusedExperts::route`] fills it, and the forward and backward passes read it.
#[derive(Debug)]
pub struct ExpertRouting {
    tables: CudaSlice<u32>,
    /// The sizes that it was made for: the experts over all ranks, and the most rows that arrive.
    sizes: [u64; 2],
    /// The row counts of this rank's experts. The address is an offset in `tables`.
    counts: Mat,
}

impl ExpertRouting {
    /// A row with the number of rows of each of this rank's experts, for the grouped GEMMs.
    pub fn counts(&self) -> Result<Matrix<'_, u32>> {
        let first = self.counts.address as usize / 4;
        Matrix::new(&self.tables, 1, self.tables.len())?.slice(0..1, first..first + self.counts.cols as usize)
    }
}

impl Communicator<'_> {
    /// Allocates a workspace for `experts` experts over all ranks, to which no rank routes more than `rows` x `cols`
    /// elements. Every rank calls it with the same sizes. On each GPU it takes up to about `2 * world_size` such
    /// matrices, which stay allocated until the ranks end.
    pub fn fused_experts(&self, experts: usize, rows: usize, cols: usize) -> Result<FusedExperts<'_>> {
        let rank = &*self.rank;
        let world = self.world_size();
        self.agree_on_workspace([experts, rows, cols])?;
        require!(
            (1..=MAX_EXPERTS as usize).contains(&experts) && experts.is_multiple_of(world),
            "there are {experts} experts, and there must be up to {MAX_EXPERTS} that divide among {world} ranks"
        );
        require!(
            [rows, cols].iter().all(|side| (1..=MAX_SIDE).contains(side)),
            "a workspace for {rows} x {cols} must have sides of 1 to {MAX_SIDE}"
        );
        let [rows, cols] = [rows as u64, cols as u64];
        let mut routing_bytes = 0;
        let routes = ExpertRoutes::new(self.group, experts as u64, world as u64 * rows, |rows, cols| {
            let mat = Mat::dense(routing_bytes, DType::U32, rows, cols);
            routing_bytes += mat.extent().next_multiple_of(16);
            View { buffer: 0, mat }
        });

        let allocate = |rows: u64| {
            DeviceMemory::filled(&rank.partition.gpu, rank.stream(), 2 * rows * cols, 0)
                .map(|new| rank.keep_alive(new))
        };
        let is_one_kernel = Workspace::runs_one_kernel(rank, self.group)?;
        let staging = allocate(if is_one_kernel { rows } else { routes.arrivals() })?;
        let results = allocate(routes.padded_rows())?;
        let size = WorkspaceSize::experts(world, (experts / world) as u64, [routes.padded_rows(), cols]);
        let workspace = Workspace::open(rank, self.group, size, Some(&staging))?;
        rank.barrier()?;
        let routing_words = routing_bytes as usize / 4;
        Ok(FusedExperts {
            communicator: self,
            routes,
            routing_words,
            capacity: [rows, cols],
            workspace,
            staging,
            results,
        })
    }
}

impl FusedExperts<'_> {
    /// The number of rows that every matrix on the experts' side must have. It is enough even if all ranks route all
    /// their rows to this one.
    pub fn expert_rows(&self) -> usize {
        self.routes.padded_rows() as usize
    }

    /// Allocates an empty routing, in which no expert has a row. [`Self::route`] can fill it any number of times.
    pub fn routing(&self) -> Result<ExpertRouting> {
        let tables = self.communicator.stream().alloc_zeros(self.routing_words);
        let tables = tables.map_err(|cause| error!(Failed, "a routing could not be allocated: {cause}"))?;
        Ok(ExpertRouting { tables, sizes: self.sizes(), counts: self.routes.regroup.counts.mat })
    }

    /// Fills a routing from `counts`, a row with this rank's number of rows for each expert. Every rank calls it. Rows that
    /// the counts place past the end of the routed matrix are not sent.
    pub fn route<'a>(&'a self, counts: Matrix<'a, u32>, routing: &'a mut ExpertRouting) -> Result<()> {
        self.check(routing)?;
        self.run("routing", |uses| {
            let routes = self.routes_at(MatrixMut::new(&mut routing.tables, 1, 1)?.bind(uses)?);
            let gather = routes.gather_counts(view(counts.bind(uses)?));
            Ok(vec![Work::Collective(gather), Work::Kernel(routes.regroup.into())])
        })
    }

    /// Takes each row of `x` to its expert's place in `arrived`, and multiplies it by up to four of that expert's weights.
    /// Each matrix of weights is a stack of this rank's experts'.
    pub fn dispatch_linear<'a>(
        &'a self,
        pass: Pass,
        routing: &'a ExpertRouting,
        x: Matrix<'a, bf16>,
        arrived: MatrixMut<'a, bf16>,
        weights: impl IntoIterator<Item = (Matrix<'a, bf16>, Output<'a, bf16>)>,
    ) -> Result<()> {
        self.run("dispatch + linear", |uses| {
            let bind =
                |(w, output): (Matrix<'a, bf16>, Output<'a, bf16>)| Ok((w.bind(uses)?, output.bind(uses)?));
            let parts = weights.into_iter().map(bind).collect::<Result<_>>()?;
            let gemm = Gemm::with_parts(pass.layout(), arrived.bind(uses)?, parts);
            let x = x.bind(uses)?;
            self.describe(Direction::ToExperts, routing, uses, x, gemm)
        })
    }

    /// Multiplies each row of `x` by its expert's part of the stack `w`. Each rank's `y` gets the results of the rows that it
    /// routed, in their order.
    pub fn linear_combine<'a>(
        &'a self,
        pass: Pass,
        routing: &'a ExpertRouting,
        x: Matrix<'a, bf16>,
        w: Matrix<'a, bf16>,
        y: MatrixMut<'a, bf16>,
    ) -> Result<()> {
        self.run("linear + combine", |uses| {
            let y = y.bind(uses)?;
            let results = Mat::dense(self.results.address, DType::Bf16, self.routes.padded_rows(), y.cols);
            let gemm = Gemm::new(pass.layout(), x.bind(uses)?, w.bind(uses)?, Epilogue::store(results));
            self.describe(Direction::ToTokens, routing, uses, y, gemm)
        })
    }

    fn sizes(&self) -> [u64; 2] {
        [self.routes.regroup.all_counts.mat.cols, self.routes.arrivals()]
    }

    fn check(&self, routing: &ExpertRouting) -> Result<()> {
        let fits = routing.sizes == self.sizes() && routing.tables.len() == self.routing_words;
        require!(fits, "the routing was made for another number of experts or rows");
        Ok(())
    }

    fn routes_at(&self, tables: Mat) -> ExpertRoutes {
        let moved = |table: View, _| view(Mat { address: tables.address + table.mat.address, ..table.mat });
        ExpertRoutes { regroup: self.routes.regroup.map(moved), ..self.routes }
    }

    /// An operation's work, given the caller's `routed` rows.
    fn describe<'a>(
        &self,
        direction: Direction,
        routing: &'a ExpertRouting,
        uses: &mut BufferUses<'a>,
        routed: Mat,
        gemm: Gemm<Mat>,
    ) -> Result<Vec<Work<View>>> {
        self.check(routing)?;
        let Mat { rows, cols, .. } = routed;
        let [most_rows, most_cols] = self.capacity;
        require!(
            rows <= most_rows && cols <= most_cols,
            "this rank routes {rows} x {cols}, and the workspace is for {most_rows} x {most_cols}"
        );
        require!(
            gemm.a.rows == self.routes.padded_rows(),
            "the experts' matrix has {} rows, where `expert_rows` is {}",
            gemm.a.rows,
            self.routes.padded_rows()
        );
        let routes = self.routes_at(Matrix::new(&routing.tables, 1, 1)?.bind(uses)?);
        let staged = |rows| view(Mat::dense(self.staging.address, DType::Bf16, rows, cols));
        // The one-kernel form never touches the arrivals, so it does not matter that `staging` is then smaller than
        // this view.
        let arrivals = staged(routes.arrivals());
        let fused =
            |routed| Work::Fused(routes.fused(direction, routed, arrivals, gemm.map(|mat, _| view(mat))));
        let copy = |input, out| Work::Kernel(Pointwise { input, epilogue: Epilogue::store(out) }.into());
        let routed = view(routed);
        Ok(match (self.workspace.windows(), direction) {
            (None, _) => vec![fused(routed)],
            (Some(_), Direction::ToExperts) => vec![copy(routed, staged(rows)), fused(staged(rows))],
            (Some(_), Direction::ToTokens) => vec![fused(staged(rows)), copy(staged(rows), routed)],
        })
    }

    /// Checks all the work that `describe` gives, and then enqueues it.
    fn run<'a>(
        &'a self,
        name: &str,
        describe: impl FnOnce(&mut BufferUses<'a>) -> Result<Vec<Work<View>>>,
    ) -> Result<()> {
        let rank = &*self.communicator.rank;
        self.communicator.on_compute_stream(|uses, stream| {
            let options = PrepareOptions { workspace: Some(&self.workspace), ..PrepareOptions::default() };
            let prepare = |work: &Work<View>| rank.prepare(&work.map(|view, _| view.mat), options);
            let action = describe(uses)?.iter().map(prepare).collect::<Result<Action>>()?.without_pdl();
            // SAFETY: the views lie inside buffers that cudarc frees only after the caller's stream has passed this.
            unsafe { rank.enqueue(name, &action, stream()?) }
        })
    }
}

/// A matrix that has its address already.
fn view(mat: Mat) -> View {
    View { buffer: 0, mat }
}

impl std::fmt::Debug for FusedExperts<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FusedExperts").field("one_kernel", &self.workspace.windows().is_some()).finish()
    }
}
