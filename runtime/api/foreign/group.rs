//! The fused operations between processes that another framework has connected.

use super::{ForeignStream, Omit, PartialSums, Temporaries};
use crate::Result;
use crate::api::communicator::attach_rank;
use crate::backend::Bootstrap;
use crate::cuda::action::{Action, PrepareOptions};
use crate::cuda::fused::Workspace;
use crate::cuda::memory::{DeviceMemory, PinnedMemory};
use crate::cuda::stream::Event;
use crate::cuda::{CudaRank, Gpu};
use crate::error::{error, require};
use crate::program::kernels::{Fp8Scaling, Fp8Shape, Pack, Quantized};
use crate::program::{
    Collective, DType, Epilogue, Fused, Gemm, Kernel, Layout, Mat, Operation, Work, WorkspaceSize,
};
use gpu_kernels::deadline::{NO_PEER, TimedOut};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// The op number that a timeout records, for every op here. It is large because [`ForeignGroup::on_timeout`] also reads
/// it as a count of rows.
const OP: u32 = 1 << 30;
/// The widest result.
const MAX_COLS: u64 = 1 << 19;
/// The K of the GEMM that fills results with NaN: the least that TMA takes.
const NAN_DEPTH: u64 = 8;
/// The smallest workspace slot for one rank's rows, in elements. With less, the link's speed could not be measured.
const MIN_SLOT: u64 = 8 << 20;

/// One fused operation, in which every rank has equally many rows.
pub struct FusedCall {
    op: Fused<Mat>,
    /// What the caller gets back. All have equally many rows.
    results: Vec<Mat>,
}

/// This process's rank in a group whose GPUs reach each other's memory.
///
/// Other ranks' kernels and captured graphs may use its memory at any time, so that is never freed.
pub struct ForeignGroup {
    rank: ManuallyDrop<CudaRank>,
    /// Each workspace, with the most rows and columns that it takes.
    workspaces: Vec<([u64; 2], Rc<Workspace>)>,
    /// `[MAX_COLS, NAN_DEPTH]` of NaN.
    nans: ManuallyDrop<DeviceMemory>,
    /// A copy of the low half of the rank's status word, and then a word that stays 0.
    status: ManuallyDrop<PinnedMemory>,
    /// Recorded after each operation outside a graph, since they must run one at a time.
    last_operation: Event,
    /// The stream of that operation.
    last_stream: Option<usize>,
}

// SAFETY: every `Rc` of the rank's is in this struct and none is handed out, and the bootstrap is `Send`.
unsafe impl Send for ForeignGroup {}

impl ForeignGroup {
    /// Joins the group that `bootstrap` connects, on the GPU `ordinal`. Every rank calls it. The requirements are those
    /// of [`crate::Communicator::attach`].
    pub fn attach(ordinal: usize, bootstrap: impl Bootstrap + Send + 'static) -> Result<Self> {
        Gpu::as_guest(ordinal, |gpu| {
            let rank = attach_rank(gpu, bootstrap)?;
            let nans = DeviceMemory::filled(gpu, rank.stream(), 2 * MAX_COLS * NAN_DEPTH, u32::MAX)?;
            Ok(Self {
                workspaces: Vec::new(),
                last_operation: Event::new()?,
                last_stream: None,
                status: ManuallyDrop::new(PinnedMemory::new(gpu, 2)?),
                nans: ManuallyDrop::new(nans),
                rank: ManuallyDrop::new(rank),
            })
        })
    }

    fn ordinal(&self) -> usize {
        self.rank.partition.gpu.context().ordinal()
    }

    fn workspace(&self, [rows, cols]: [u64; 2]) -> Option<&Workspace> {
        let found = self.workspaces.iter().find(|(room, _)| rows <= room[0] && cols <= room[1]);
        found.map(|(_, workspace)| &**workspace)
    }

    /// Whether an operation may gather or keep this many rows and columns on each rank.
    pub fn has_room(&self, shape: [u64; 2]) -> bool {
        self.workspace(shape).is_some()
    }

    /// Allocates a workspace for this many rows and columns on each rank. Every rank calls it, with the same shape.
    /// Earlier workspaces stay, because a graph may use them, so the rows are rounded up to a power of two to keep them
    /// few.
    pub fn reserve(&mut self, [rows, cols]: [u64; 2]) -> Result<()> {
        let room = [rows.next_power_of_two().max(MIN_SLOT / cols.max(8)), cols];
        let workspace = Gpu::as_guest(self.ordinal(), |_| {
            Workspace::open(&self.rank, self.rank.world(), WorkspaceSize::dense(room), None)
        })?;
        self.workspaces.push((room, workspace));
        Ok(())
    }

    /// Gathers every rank's `x` into `gathered`, and multiplies that by each weight into its output.
    pub fn all_gather_linear(
        &self,
        layout: Layout,
        x: Mat,
        gathered: Mat,
        weights: &[(Mat, Mat)],
    ) -> FusedCall {
        let parts = weights.iter().map(|&(w, out)| (w, Epilogue::store(out))).collect();
        let gemm = Gemm::with_parts(layout, gathered, parts);
        let results = weights.iter().map(|&(_, out)| out).chain([gathered]).collect();
        FusedCall { op: Fused::new(self.all_gather(x, gathered), gemm), results }
    }

    /// [`Self::all_gather_linear`] in FP8. `x` and `gathered` are the storage of FP8 matrices that have `cols` columns,
    /// and scales for each row.
    pub fn all_gather_linear_fp8(
        &self,
        [x, gathered]: [Mat; 2],
        cols: u64,
        weights: &[(Quantized, Mat)],
    ) -> FusedCall {
        let a = Fp8Shape { rows: gathered.rows, cols, scaling: Fp8Scaling::Rows }.at(gathered.address);
        let gemm = Gemm::in_fp8(a, weights.iter().map(|&(w, out)| (w, Epilogue::store(out))).collect());
        let results = weights.iter().map(|&(_, out)| out).collect();
        FusedCall { op: Fused::new(self.all_gather(x, gathered), gemm), results }
    }

    /// An all-gather in which every rank has equally many rows.
    fn all_gather(&self, input: Mat, out: Mat) -> Collective<Mat> {
        let group = self.rank.world();
        Collective {
            group,
            operation: Operation::AllGather { input, out, counts: vec![input.rows; group.size] },
        }
    }

    /// Each rank's `out` gets its own rows of the sum over ranks of a GEMM, which `gemm` makes for a given epilogue.
    pub fn linear_reduce_scatter(
        &self,
        gemm: impl FnOnce(Epilogue<Mat>) -> Gemm<Mat>,
        out: Mat,
        temporaries: &mut Temporaries,
    ) -> FusedCall {
        let group = self.rank.world();
        let partials = temporaries.matrix(DType::Bf16, out.rows * group.size as u64, out.cols);
        let operation = Operation::ReduceScatter { input: partials, out, counts: vec![out.rows; group.size] };
        let gemm = gemm(Epilogue::store(partials));
        FusedCall { op: Fused::new(Collective { group, operation }, gemm), results: vec![out] }
    }

    /// Fails if an operation that has already run waited too long. It does not wait for the GPU.
    pub fn check(&self) -> Result<()> {
        let cause = match TimedOut::decode(self.status.words()[0].load(Ordering::Relaxed)) {
            None => return Ok(()),
            Some(TimedOut { peer: NO_PEER, .. }) => "stalled".into(),
            Some(TimedOut { peer, .. }) => format!("timed out while it waited for rank {peer} of its group"),
        };
        Err(error!(Timeout, "an earlier fused operation {cause}, so its results and all later ones are NaN"))
    }

    /// Enqueues an operation, after the group's earlier ones. If a wait for another rank outlasts the timeout, its
    /// results and all later ones are NaN, and [`Self::check`] fails from then on.
    ///
    /// # Safety
    /// The call's matrices must meet the requirements of [`super::ForeignDevice::run`].
    pub unsafe fn run(
        &mut self,
        on: &ForeignStream,
        call: FusedCall,
        timeout: Duration,
        omit: Omit,
    ) -> Result<()> {
        self.check()?;
        let ordinal = self.ordinal();
        require!(
            on.ordinal() == ordinal,
            "this group works on GPU {ordinal}, and not on GPU {}",
            on.ordinal()
        );
        self.rank.launcher.timeout = timeout;
        Gpu::as_guest(ordinal, |_| {
            let action = self.prepare(call.op, omit)?.without_pdl();
            // These kernels need no memory for partial sums, because a grouped GEMM never uses split-K.
            let on_timeout = on.prepare(&self.on_timeout(&call.results)?, PartialSums::NONE)?;
            let stream = &on.stream;
            // A graph cannot wait for work outside it, so whoever replays one must order it after the group's other
            // operations.
            let in_graph = stream.is_capturing()?;
            if !in_graph && self.last_stream.is_some_and(|last| last != stream.raw() as usize) {
                stream.wait_for(&self.last_operation)?;
            }
            // SAFETY: passed on to the caller. The group's own memory is never freed.
            unsafe {
                action.enqueue(stream)?;
                on.enqueue(&on_timeout)?;
            }
            if !in_graph {
                self.last_operation.record(stream)?;
                self.last_stream = Some(stream.raw() as usize);
            }
            Ok(())
        })
    }

    fn prepare(&self, op: Fused<Mat>, omit: Omit) -> Result<Action> {
        let shape = op.capacity();
        let workspace =
            self.workspace(shape).ok_or_else(|| error!(Input, "no room has been reserved for {shape:?}"))?;
        match workspace.windows() {
            Some(windows) => {
                op.validate()?;
                windows.launch(&self.rank.launcher, &op, OP, u32::MAX, omit).map(Action::Launch)
            }
            None => {
                let options =
                    PrepareOptions { op: OP, workspace: Some(workspace), ..PrepareOptions::default() };
                self.rank.prepare(&Work::Fused(op), options)
            }
        }
    }

    /// Kernels that do nothing unless a wait has timed out. Then they tell the host, and fill the results with NaN.
    ///
    /// The high half of the status word is 0 while all is well, and [`OP`] afterwards. Both kernels read their number of
    /// rows from it, so they write either none or all.
    fn on_timeout(&self, results: &[Mat]) -> Result<[Kernel<Mat>; 2]> {
        let word = |dtype, address| Mat::dense(address, dtype, 1, 1);
        let status = self.rank.launcher.deadline(OP).status;
        let rows = Some(word(DType::U32, status + 4));
        let tell_host = Pack {
            input: word(DType::F32, status),
            index: word(DType::U32, self.status.address + 8),
            limit: rows,
            out: word(DType::F32, self.status.address),
        };
        let nans_into = |&out: &Mat| {
            require!(out.cols <= MAX_COLS, "a matrix has {} columns, and the limit is {MAX_COLS}", out.cols);
            Ok((Mat::dense(self.nans.address, DType::Bf16, out.cols, NAN_DEPTH), Epilogue::store(out)))
        };
        // Anything times NaN is NaN, so any matrix with the right number of rows serves as A.
        let a = results[0].slice_cols(0, NAN_DEPTH);
        let parts = results.iter().map(nans_into).collect::<Result<_>>()?;
        Ok([tell_host.into(), Gemm { counts: rows, ..Gemm::with_parts(Layout::Forward, a, parts) }.into()])
    }
}
