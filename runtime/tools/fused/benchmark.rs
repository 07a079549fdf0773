//! Prepares, checks and times every method of one case, on one GPU rank.

use super::operands::Operands;
use super::pacing::{MODELLED_BYTES_PER_SECOND, MODELLED_LATENCY_NANOSECONDS};
use super::simulated_peers::SimulatedPeers;
use super::{FusedCase, FusedStep, Method, SetUp};
use crate::backend::Rank;
use crate::cuda::CudaRank;
use crate::cuda::action::{Action, PrepareOptions};
use crate::cuda::fused::{Omit, Workspace, on_two_streams};
use crate::cuda::memory::DeviceMemory;
use crate::cuda::stream::Event;
use crate::error::error;
use crate::program::kernels::{Normal, SquaredError, SumRanks};
use crate::program::{DType, Draw, Fused, Kernel, Mat, View, Work};
use crate::tools::cublas::Cublas;
use crate::values::decode;
use crate::{ErrorKind, Result};
use std::rc::Rc;

/// Two results in bf16 that round their partial sums differently stay within this of each other, in norm.
const CUBLAS_TOLERANCE: f64 = 1.0 / 128.0;

/// How one fused result, which has the unfused form's bits, compares with the collective and cuBLAS.
#[derive(Clone, Copy, Debug)]
pub struct CheckResult {
    /// The norm of their difference over that of cuBLAS's, where it is installed.
    pub error: Option<f64>,
    /// Whether they pass `torch.allclose`.
    pub allclose: Option<bool>,
}

impl CheckResult {
    pub(super) fn new(has_unfused_bits: bool, error: Option<f64>) -> Result<Self> {
        match error {
            _ if !has_unfused_bits => {
                Err(error!(Failed, "a check failed: the fused result differs from the unfused one"))
            }
            Some(error) if error.is_nan() || error > CUBLAS_TOLERANCE => {
                Err(error!(Failed, "a check failed: the fused result is {error:e} from cuBLAS's"))
            }
            _ => Ok(Self { error, allclose: None }),
        }
    }
}

/// Whose GEMM a method uses.
#[derive(Clone, Copy, PartialEq)]
enum GemmImpl {
    Cublas,
    Ours,
    /// Its sums run in the order of the fused kernels'.
    OursWithoutSplitK,
}

enum OtherRanks {
    Real { one_kernel: Rc<Workspace>, pieces: Rc<Workspace>, inbox: Rc<DeviceMemory> },
    Simulated(Rc<SimulatedPeers>),
}

pub struct Benchmark<'r> {
    rank: &'r CudaRank,
    case: FusedCase,
    max_sms: u32,
    /// The op that the fused methods run, and the one that the others do.
    ops: [Fused<Mat>; 2],
    /// Each result of `ops[0]`, paired with the same result of `ops[1]`.
    results: Vec<[Mat; 2]>,
    /// For each of `ops`, the rows of its GEMM's A operand that are in use.
    gemm_inputs: [Mat; 2],
    /// What the transfer alone takes over the modelled link.
    modelled_transfer_us: f64,
    others: OtherRanks,
    cublas: Result<Rc<Cublas>>,
    methods: Vec<Result<Action>>,
    /// A step number that stays 0 (at byte 0), the result of [`Self::norm`] (at 256), and the operands (from 1024).
    memory: Rc<DeviceMemory>,
}

impl<'r> Benchmark<'r> {
    /// Every rank that runs calls it. The fused kernel uses at most `max_sms` SMs.
    pub fn new(rank: &'r CudaRank, case: FusedCase, max_sms: u32) -> Result<Self> {
        let gpu = &rank.partition.gpu;
        let stream = rank.stream();
        let mut bytes = 1024;
        let mut inputs = Vec::new();
        let operands = Operands::new(&case, rank.rank(), |dtype, rows, cols| {
            let mat = Mat::dense(bytes, dtype, rows, cols);
            bytes += mat.extent().next_multiple_of(1024);
            inputs.extend((dtype == DType::Bf16).then_some(mat));
            View { buffer: 0, mat }
        });
        let memory = rank.keep_alive(DeviceMemory::filled(gpu, stream, bytes, 0)?);
        inputs.iter_mut().for_each(|mat| mat.address += memory.address);
        let base = memory.address;
        let resolve = |view: View| Mat { address: base + view.mat.address, ..view.mat };
        let ops = operands.ops.each_ref().map(|op| op.map(|view, _| resolve(view)));

        let others = if case.set_up == SetUp::Ranks {
            let group = ops[0].collective.group;
            let size = ops[0].workspace_size();
            let inbox = rank.keep_alive(DeviceMemory::filled(gpu, stream, ops[0].inbox_bytes(), 0)?);
            OtherRanks::Real {
                one_kernel: Workspace::open(rank, group, size, Some(&memory))?,
                pieces: Workspace::open_for_pieces(rank, group, size)?,
                inbox,
            }
        } else if rank.launcher.runs_wgmma() {
            let simulated = SimulatedPeers::new(rank, case, &ops[0], max_sms)?;
            inputs.extend((1..case.world).map(|peer| simulated.source(peer)));
            OtherRanks::Simulated(simulated)
        } else {
            return Err(error!(Unavailable, "this set-up measures the one-kernel form, which needs Hopper"));
        };
        let cublas = match case.experts {
            Some(_) => {
                Err(error!(Unavailable, "cuBLAS has no GEMM that takes its groups' sizes from the device"))
            }
            None => {
                Cublas::new(gpu, stream, rank.partition.multiprocessors).map(|cublas| rank.keep_alive(cublas))
            }
        };
        let mut this = Self {
            rank,
            case,
            max_sms,
            ops,
            results: operands.results().into_iter().map(|pair| pair.map(resolve)).collect(),
            gemm_inputs: operands.gemm_inputs().map(resolve),
            modelled_transfer_us: case.bytes() as f64 / MODELLED_BYTES_PER_SECOND * 1e6
                + f64::from(MODELLED_LATENCY_NANOSECONDS) / 1e3,
            others,
            cublas,
            methods: Vec::new(),
            memory,
        };
        inputs.into_iter().try_for_each(|mat| this.randomize(mat))?;
        if let Some((regroup, counts)) = &operands.regroup {
            let regroup = regroup.map(|view, _| resolve(view));
            this.memory.write(stream, regroup.all_counts.address, counts)?;
            this.run(&this.action(&Work::Kernel(regroup.into()), GemmImpl::Ours)?)?;
        }
        this.methods = Method::ALL.map(|(method, _)| this.prepare(method)).into();
        if let Some(error) = this
            .methods
            .iter()
            .filter_map(|method| method.as_ref().err())
            .find(|e| e.kind() != ErrorKind::Unavailable)
        {
            return Err(error.clone());
        }
        // cuBLAS loads a kernel at its first use, which must not be while a peer's kernel waits.
        if this.cublas.is_ok() {
            let pieces = this.ops[1].pieces(this.inbox()).into_iter().map(|(work, _)| work);
            for work in
                pieces.chain(this.ops[1].apart()).filter(|work| matches!(work, Work::Kernel(Kernel::Gemm(_))))
            {
                this.run(&this.action(&work, GemmImpl::Cublas)?)?;
            }
        }
        rank.barrier().map(|()| this)
    }

    fn inbox(&self) -> u64 {
        match &self.others {
            OtherRanks::Real { inbox, .. } => inbox.address,
            OtherRanks::Simulated(simulated) => simulated.inbox().address,
        }
    }

    /// Fills a matrix with random numbers that depend on where it is.
    fn randomize(&self, out: Mat) -> Result<()> {
        let step = Mat::dense(self.memory.address, DType::U32, 1, 2);
        let draw = Draw { seed: out.address, per_step: 0, index: self.rank.rank() as u64, first: 0 };
        self.run(&self.action(&Work::Kernel(Kernel::Normal(Normal { out, step, draw })), GemmImpl::Ours)?)
    }

    fn action(&self, work: &Work<Mat>, gemm_impl: GemmImpl) -> Result<Action> {
        match (work, &self.others) {
            (Work::Kernel(Kernel::Gemm(gemm)), _) if gemm_impl == GemmImpl::Cublas => {
                let cublas = self.cublas.clone()?;
                let gemm = gemm.clone();
                // SAFETY: the op's shapes fit, and cuBLAS is on the compute stream, where every GEMM goes.
                let each = move |_: &_| {
                    gemm.parts.iter().try_for_each(|(b, epilogue)| unsafe {
                        cublas.gemm(gemm.layout, &gemm.a, b, &epilogue.out)
                    })
                };
                Ok(Action::Custom(Box::new(each)))
            }
            (Work::Collective(collective), OtherRanks::Simulated(simulated)) => {
                Ok(simulated.transfers(collective))
            }
            (Work::Fused(op), OtherRanks::Simulated(simulated)) => {
                simulated.fused(self.rank, op, Omit::Nothing)
            }
            (Work::Fused(op), OtherRanks::Real { one_kernel, .. }) => self.fused_action(op, one_kernel),
            (Work::Kernel(_) | Work::Collective(_), _) => {
                let allow_split_k = gemm_impl != GemmImpl::OursWithoutSplitK;
                self.rank.prepare(work, PrepareOptions { allow_split_k, ..PrepareOptions::default() })
            }
        }
    }

    fn fused_action(&self, op: &Fused<Mat>, workspace: &Workspace) -> Result<Action> {
        let options =
            PrepareOptions { max_sms: self.max_sms, workspace: Some(workspace), ..PrepareOptions::default() };
        self.rank.prepare(&Work::Fused(op.clone()), options)
    }

    fn sequence(&self, work: &[Work<Mat>], gemm_impl: GemmImpl) -> Result<Action> {
        work.iter().map(|work| self.action(work, gemm_impl)).collect()
    }

    /// The collective and the GEMM, one after the other.
    fn apart(&self, gemm_impl: GemmImpl) -> Result<Action> {
        let op = &self.ops[1];
        let mut work = op.apart();
        if let OtherRanks::Simulated(simulated) = &self.others {
            let after_collective = if op.gathers() { 1 } else { work.len() };
            work.splice(
                after_collective..after_collective,
                simulated.local_part(op).into_iter().map(Work::Kernel),
            );
        }
        self.sequence(&work, gemm_impl)
    }

    fn prepare(&self, method: Method) -> Result<Action> {
        let [fused, other] = &self.ops;
        let (own, all, _) = other.rows();
        let gemm = Work::Kernel(Kernel::Gemm(other.gemm.clone()));
        let omit = if method == Method::FusedNowait { Omit::Waits } else { Omit::WaitsAndCopies };
        match (method, &self.others) {
            (Method::ComputeLowerBound, _) if other.routes.is_some() => self.action(&gemm, GemmImpl::Ours),
            (Method::FusedNccl | Method::PerShard, _) if other.routes.is_some() => {
                Err(error!(Unavailable, "experts have no form in pieces"))
            }
            (Method::ComputeLowerBound, _) if self.case.step == FusedStep::Rs => self.sequence(
                &[gemm, Work::Kernel(Kernel::SumRanks(SumRanks { input: all, out: own }))],
                GemmImpl::Cublas,
            ),
            (Method::ComputeLowerBound | Method::CublasAlone, _) => self.action(&gemm, GemmImpl::Cublas),
            (Method::Fused, _) => self.action(&Work::Fused(fused.clone()), GemmImpl::Ours),
            (Method::FusedNowait | Method::FusedNowaitNomemcpy, OtherRanks::Simulated(simulated)) => {
                simulated.fused(self.rank, fused, omit)
            }
            (Method::FusedNowait | Method::FusedNowaitNomemcpy, OtherRanks::Real { one_kernel, .. }) => {
                let windows = one_kernel
                    .windows()
                    .ok_or_else(|| error!(Unavailable, "the one-kernel form needs Hopper and peer memory"))?;
                Ok(Action::Launch(windows.launch(&self.rank.launcher, fused, 0, self.max_sms, omit)?))
            }
            (Method::CommsLowerBound, _) => {
                self.action(&Work::Collective(other.collective.clone()), GemmImpl::Ours)
            }
            // Only the kernels run. [`Self::time`] adds the collective's modelled time to theirs.
            (Method::Unfused, _) if self.case.set_up == SetUp::Modelled => {
                let kernels = other.apart().into_iter().filter(|work| matches!(work, Work::Kernel(_)));
                self.sequence(&Vec::from_iter(kernels), GemmImpl::Ours)
            }
            _ if self.case.set_up == SetUp::Modelled => {
                Err(error!(Unavailable, "the modelled link paces only the fused kernel"))
            }
            (Method::NcclReference, _) => self.apart(GemmImpl::Cublas),
            (Method::Unfused, _) => self.apart(GemmImpl::Ours),
            (Method::FusedNccl, OtherRanks::Real { pieces, .. }) => self.fused_action(fused, pieces),
            (Method::FusedNccl | Method::PerShard, _) => {
                let gemm_impl =
                    if method == Method::PerShard { GemmImpl::Cublas } else { GemmImpl::OursWithoutSplitK };
                on_two_streams(self.rank, &other.pieces(self.inbox()), |work| self.action(work, gemm_impl))
            }
        }
    }

    /// Why a method cannot run here, if it cannot.
    pub fn why_skipped(&self, method: Method) -> Option<String> {
        self.methods[method as usize].as_ref().err().map(ToString::to_string)
    }

    fn enqueue(&self, action: &Action, times: u32) -> Result<()> {
        // SAFETY: the rank keeps the memory until its work has ended.
        let once = || unsafe { action.enqueue(self.rank.stream()) };
        self.rank.guarded("enqueuing a method", || (0..times).try_for_each(|_| once()))
    }

    fn finish(&self) -> Result<()> {
        self.rank.poll("a method", || self.rank.is_idle())?;
        self.rank.check_waits(self.ops[0].collective.group)
    }

    fn run(&self, action: &Action) -> Result<()> {
        self.enqueue(action, 1).and_then(|()| self.finish())
    }

    /// [`Self::run`] for an action that waits for the other ranks. None of them may still be in another call of
    /// the driver.
    fn run_together(&self, what: &str, action: &Action) -> Result<()> {
        self.rank.barrier().map_err(|error| error.within(format_args!("before {what}")))?;
        self.run(action).map_err(|error| error.within(what))
    }

    /// The microseconds of one iteration on this rank. Over the modelled link, an unfused transfer does not run, and
    /// its modelled time is counted instead.
    pub fn time(&self, method: Method, warmups: u32, iterations: u32) -> Result<f64> {
        let modelled_us = match (method, self.case.set_up) {
            (Method::CommsLowerBound, SetUp::Modelled) => return Ok(self.modelled_transfer_us),
            (Method::Unfused, SetUp::Modelled) => self.modelled_transfer_us,
            _ => 0.0,
        };
        let action = self.methods[method as usize].as_ref().map_err(Clone::clone)?;
        let start = Event::timed()?;
        let end = Event::timed()?;
        self.rank.barrier().map_err(|error| error.within(format_args!("before {}", method.name())))?;
        if let (Method::Fused, OtherRanks::Simulated(simulated)) = (method, &self.others) {
            simulated.pace(self.rank, warmups + iterations)?;
        }
        self.enqueue(action, warmups)?;
        start.record(self.rank.stream())?;
        self.enqueue(action, iterations)?;
        end.record(self.rank.stream())?;
        self.finish().map_err(|error| error.within(method.name()))?;
        Ok(modelled_us + end.microseconds_since(&start)? / f64::from(iterations))
    }

    /// The norm of a matrix, or of its difference from another.
    fn norm(&self, input: Mat, target: Option<Mat>) -> Result<f64> {
        let loss = Mat::dense(self.memory.address + 256, DType::F32, 1, 1);
        let kernel = Kernel::SquaredError(SquaredError {
            input,
            target,
            scale: 1.0,
            loss,
            accumulate: false,
            gradient: None,
        });
        self.run(&self.action(&Work::Kernel(kernel), GemmImpl::Ours)?)?;
        Ok(f64::from(self.read(loss)?[0]).sqrt())
    }

    fn read(&self, mat: Mat) -> Result<Vec<f32>> {
        Ok(decode(mat.dtype, &self.memory.read(self.rank.stream(), mat.address, mat.extent())?))
    }

    /// Fails unless each fused form has the bits of the unfused one and is near cuBLAS's result. With `allclose`, rank
    /// 0 also compares with cuBLAS's result on the host, as `torch.allclose` does.
    pub fn check(&self, allclose: bool) -> Result<Vec<CheckResult>> {
        let [fused, other] = &self.ops;
        let mut compared = self.results.clone();
        // NCCL's own sums round differently. Over it, the unfused form is our pieces on one rank's whole GEMM.
        let in_nccl = self.rank.over_nccl() && other.collective.sums();
        let unfused = if in_nccl {
            let pieces = other.pieces(self.inbox()).into_iter().map(|(work, _)| work).collect::<Vec<_>>();
            self.sequence(&pieces, GemmImpl::OursWithoutSplitK)?
        } else {
            self.apart(GemmImpl::OursWithoutSplitK)?
        };
        // Load the comparison kernel now, while no kernel is waiting for a peer.
        self.norm(self.ops[0].gemm.parts[0].0, None)?;
        self.run_together("the unfused form", &unfused)?;
        match &self.others {
            _ if fused.gathers() => compared.push(self.gemm_inputs),
            OtherRanks::Simulated(simulated) => {
                if self.case.step == FusedStep::Combine {
                    // The simulated peers' rows of the result are not the kernel's work.
                    compared = vec![[fused, other].map(|op| simulated.own_result(op))];
                } else if self.case.set_up == SetUp::Pcie {
                    self.randomize(simulated.inbox())?;
                }
                compared.extend(simulated.deliveries(other));
            }
            OtherRanks::Real { .. } => {}
        }
        let mut same_bits = true;
        let has_pieces = self.case.set_up == SetUp::Ranks && other.routes.is_none();
        for method in has_pieces.then_some(Method::FusedNccl).into_iter().chain([Method::Fused]) {
            compared.iter().try_for_each(|&[ours, _]| self.randomize(ours))?;
            self.time(method, 0, 1)?;
            for &[ours, theirs] in &compared {
                same_bits &= self.norm(ours, Some(theirs))? == 0.0;
            }
        }

        if self.cublas.is_ok() {
            self.run_together("the collective and cuBLAS", &self.apart(GemmImpl::Cublas)?)?;
        }
        let check = |&[ours, theirs]: &[Mat; 2]| {
            let error = self
                .cublas
                .is_ok()
                .then(|| Ok::<_, crate::Error>(self.norm(ours, Some(theirs))? / self.norm(theirs, None)?));
            let mut check = CheckResult::new(same_bits, error.transpose()?)?;
            if let Some(error) = check.error.filter(|_| allclose && self.rank.rank() == 0) {
                let close = |(ours, theirs): (f32, f32)| (ours - theirs).abs() <= 1e-8 + 1e-5 * ours.abs();
                check.allclose =
                    Some(error == 0.0 || self.read(ours)?.into_iter().zip(self.read(theirs)?).all(close));
            }
            Ok(check)
        };
        self.results.iter().map(check).collect()
    }
}
