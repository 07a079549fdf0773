//! From checked operands to a launch: which kernel, on what grid, with what argument.

mod choice;
mod fused;
mod gemm;
mod thin;

pub use choice::Tuning;
pub use fused::{FusedGemm, LinkSpeed};

use super::Gpu;
use super::driver::{cu, cu_get};
use super::memory::DeviceMemory;
use super::stream::Stream;
use crate::Result;
use crate::error::error;
use crate::program::kernels::LaunchList;
use crate::program::{Gemm, Kernel, Mat};
use cudarc::driver::sys;
use gpu_kernels::deadline::{Deadline, TICK_NANOSECONDS, TimedOut};
use gpu_kernels::fp8::Fp8Copies;
use gpu_kernels::gemm::schedule::TileSchedule;
use gpu_kernels::gemm::wgmma::{Multicast, TILE_ROWS, TensorMap};
use gpu_kernels::journal::Sleep;
use gpu_kernels::scratch::Scratch;
use gpu_kernels::table::{self, BlockShape, Entry, KernelInfo, Target};
use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

/// Everything that a launch needs but its stream.
pub struct Launch {
    pub variant: KernelInfo,
    /// For a GEMM, the tiling that was chosen.
    tiling: Option<(Option<Multicast>, TileSchedule)>,
    function: sys::CUfunction,
    blocks: u32,
    /// Blocks in a cluster.
    cluster: u32,
    /// Programmatic dependent launch (PDL): whether it may set itself up while the stream's previous kernel is ending.
    uses_pdl: bool,
    argument: Box<dyn Any>,
}

impl Launch {
    /// The same launch without programmatic dependent launch: it starts only when all that it depends on has ended.
    pub fn without_pdl(self) -> Self {
        Self { uses_pdl: false, ..self }
    }

    pub fn clusters(&self) -> u32 {
        self.blocks / self.cluster
    }

    /// Its kernel's argument, if that is an `A`.
    pub fn argument<A: 'static>(&self) -> Option<&A> {
        self.argument.downcast_ref()
    }

    /// # Safety
    /// The memory that it was prepared for, and its launcher, must stay alive until it has run.
    pub unsafe fn enqueue(&self, stream: &Stream) -> Result<()> {
        use sys::CUlaunchAttributeID::*;
        if self.blocks == 0 {
            return Ok(());
        }
        // SAFETY: attributes are plain data. The argument has the type that the kernel's entry in the table names.
        unsafe {
            let mut attributes: [sys::CUlaunchAttribute; 2] = std::mem::zeroed();
            let mut count = 0;
            if self.cluster > 1 {
                attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
                let size = &mut attributes[count].value.clusterDim;
                size.x = self.cluster;
                size.y = 1;
                size.z = 1;
                count += 1;
            }
            if self.uses_pdl {
                attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
                attributes[count].value.programmaticStreamSerializationAllowed = 1;
                count += 1;
            }
            let config = sys::CUlaunchConfig {
                gridDimX: self.blocks,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: self.variant.block.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: self.variant.block.shared_bytes,
                hStream: stream.raw(),
                attrs: attributes.as_mut_ptr(),
                numAttrs: count as u32,
            };
            let mut arguments = [std::ptr::from_ref(&*self.argument).cast_mut().cast()];
            cu!(cuLaunchKernelEx(
                &raw const config,
                self.function,
                arguments.as_mut_ptr(),
                std::ptr::null_mut()
            ))
            .map_err(|error| error.within(self.variant.name))
        }
    }
}

impl std::fmt::Display for Launch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.variant.name)?;
        let Some((multicast, schedule)) = self.tiling else { return Ok(()) };
        match multicast {
            Some(Multicast::A) => f.write_str(", A multicast")?,
            Some(Multicast::B) => f.write_str(", B multicast")?,
            Some(Multicast::None) | None => {}
        }
        let stacked = if multicast == Some(Multicast::B) { 2 } else { 1 };
        if multicast.is_some() && schedule.tile_rows / stacked < TILE_ROWS {
            f.write_str(", half height")?;
        }
        write!(f, ", band {}", schedule.band)?;
        if schedule.k_splits > 1 {
            write!(f, ", {} tiles split-K by {}", schedule.split_tiles, schedule.k_splits)
        } else {
            Ok(())
        }
    }
}

/// What the kernels of one rank share. GEMMs and the others that use its scratch memory must run on one stream.
#[derive(Clone)]
pub struct Launcher {
    pub gpu: Arc<Gpu>,
    /// How many its stream can reach.
    pub multiprocessors: u32,
    /// How long any one wait in a kernel may take.
    pub timeout: Duration,
    pub tuning: Tuning,
    /// The status word, the counters and, unless they are lent, the partial sums.
    memory: Arc<DeviceMemory>,
    /// The address of the partial sums.
    partials: u64,
}

const CLAIMS_OFFSET: u64 = 128;
const COUNTERS_OFFSET: u64 = 256;
const PARTIALS_OFFSET: u64 = COUNTERS_OFFSET + 4 * Scratch::COUNTERS as u64;

impl Launcher {
    pub fn new(gpu: &Arc<Gpu>, stream: &Stream, multiprocessors: u32, timeout: Duration) -> Result<Self> {
        Self::allocating(gpu, stream, multiprocessors, timeout, Scratch::partial_bytes(multiprocessors))
    }

    /// A launcher with no room for partial sums. A kernel that takes any must be prepared through [`Self::lending`].
    pub fn borrowing(
        gpu: &Arc<Gpu>,
        stream: &Stream,
        multiprocessors: u32,
        timeout: Duration,
    ) -> Result<Self> {
        Self::allocating(gpu, stream, multiprocessors, timeout, 0)
    }

    fn allocating(
        gpu: &Arc<Gpu>,
        stream: &Stream,
        multiprocessors: u32,
        timeout: Duration,
        partial_bytes: u64,
    ) -> Result<Self> {
        let memory = Arc::new(DeviceMemory::filled(gpu, stream, PARTIALS_OFFSET + partial_bytes, 0)?);
        let partials = memory.address + PARTIALS_OFFSET;
        let tuning = Tuning::from_environment()?;
        Ok(Self { gpu: gpu.clone(), multiprocessors, timeout, tuning, memory, partials })
    }

    /// The same launcher, with its partial sums in the [`Scratch::partial_bytes`] at this address.
    pub fn lending(&self, partials: u64) -> Self {
        Self { partials, ..self.clone() }
    }

    /// Checks a kernel's operands and prepares its launches. `op` names it if a wait runs out, and a GEMM
    /// takes no more than `budget` multiprocessors.
    pub fn prepare(&self, kernel: &Kernel<Mat>, op: u32, budget: u32) -> Result<Vec<Launch>> {
        self.prepare_with(kernel, op, budget, self.tuning)
    }

    /// [`Self::prepare`] with another choice of tiles.
    pub fn prepare_with(
        &self,
        kernel: &Kernel<Mat>,
        op: u32,
        budget: u32,
        tuning: Tuning,
    ) -> Result<Vec<Launch>> {
        let mut list = KernelLaunches { launcher: self, op, budget, tuning, launches: Vec::new() };
        kernel.launch(&mut list)?;
        Ok(list.launches.into_iter().map(|launch| self.within_budget(launch, budget)).collect())
    }

    /// A kernel that starts early waits on any multiprocessor that it finds, so it would take those that a budget keeps free.
    fn within_budget(&self, launch: Launch, budget: u32) -> Launch {
        if budget < self.multiprocessors { launch.without_pdl() } else { launch }
    }

    /// A launch of `blocks` blocks. With none, it does nothing.
    pub fn launch<A: 'static>(&self, entry: Entry<A>, blocks: u32, argument: A) -> Result<Launch> {
        let function = self.gpu.function(&entry.0, self.target())?;
        let uses_pdl = self.target() == Target::Sm90a;
        Ok(Launch {
            variant: entry.0,
            tiling: None,
            function,
            blocks,
            cluster: 1,
            uses_pdl,
            argument: Box::new(argument),
        })
    }

    /// How many of a kernel's blocks the driver fits on one multiprocessor of this GPU.
    fn resident_blocks(&self, kernel: &KernelInfo) -> Result<u32> {
        let function = self.gpu.function(kernel, self.target())?;
        let BlockShape { threads, shared_bytes, .. } = kernel.block;
        // SAFETY: the function is loaded, and the call writes one integer.
        let blocks = unsafe {
            cu_get!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                function,
                threads as i32,
                shared_bytes as usize
            ))
        }?;
        Ok(blocks.max(1) as u32)
    }

    /// Loads every kernel, so that no later launch has to.
    pub fn load_all(&self) -> Result<()> {
        let mut built =
            table::ALL.iter().filter(|variant| self.runs_wgmma() || variant.oldest == Target::Sm80);
        built.try_for_each(|variant| self.gpu.function(variant, self.target()).map(drop))
    }

    /// Gives a new stream its first launch, and waits. Where ranks share a context, the driver may hold that launch
    /// back behind another rank's kernels, so it must not come while one of those waits for this rank.
    pub fn wake(&self, stream: &Stream) -> Result<()> {
        let launch = self.launch(table::sleep, 1, Sleep { cycles: 0, deadline: self.deadline(0) })?;
        // SAFETY: the launcher outlives the wait.
        unsafe { launch.enqueue(stream) }.and_then(|()| stream.synchronize())
    }

    pub fn runs_wgmma(&self) -> bool {
        self.target() == Target::Sm90a
    }

    /// The build that it takes kernels from.
    fn target(&self) -> Target {
        if self.gpu.is_hopper() && !self.tuning.force_mma { Target::Sm90a } else { Target::Sm80 }
    }

    pub fn deadline(&self, op: u32) -> Deadline {
        let ticks = self.timeout.as_nanos().div_ceil(TICK_NANOSECONDS.into());
        Deadline { status: self.memory.address, timeout_ticks: ticks.min(i32::MAX as u128) as u32, op }
    }

    fn scratch(&self) -> Scratch {
        Scratch { counters: self.memory.address + COUNTERS_OFFSET, partials: self.partials }
    }

    /// See [`gpu_kernels::gemm::wgmma::WgmmaArgs::claims`].
    fn claims(&self) -> u64 {
        self.memory.address + CLAIMS_OFFSET
    }

    /// The first wait that ran out, once the stream's work has ended.
    pub fn expired(&self, stream: &Stream) -> Result<Option<TimedOut>> {
        let status = self.memory.read(stream, self.memory.address, 8)?;
        Ok(TimedOut::decode(bytemuck::pod_read_unaligned(&status)))
    }

    /// Makes every wait give up, those in progress included.
    pub fn cancel(&self) -> Result<()> {
        // SAFETY: the null stream always exists. Ours do not wait for it, and a copy engine needs no multiprocessor.
        let aside = unsafe { Stream::borrowed(std::ptr::null_mut()) };
        let status = TimedOut { op: u32::MAX, peer: gpu_kernels::deadline::NO_PEER }.encode();
        self.memory.write(&aside, self.memory.address, &status.to_le_bytes())
    }
}

/// The launches of one kernel of a program, as it describes them.
struct KernelLaunches<'a> {
    launcher: &'a Launcher,
    op: u32,
    budget: u32,
    tuning: Tuning,
    launches: Vec<Launch>,
}

impl LaunchList for KernelLaunches<'_> {
    fn push<A: 'static>(&mut self, entry: Entry<A>, blocks: u64, argument: A) -> Result<()> {
        let blocks = i32::try_from(blocks).map_err(|_| error!(Input, "{blocks} blocks are too many"))?;
        self.launches.push(self.launcher.launch(entry, blocks as u32, argument)?);
        Ok(())
    }

    fn push_gemm(&mut self, gemm: &Gemm<Mat>) -> Result<()> {
        self.launches.extend(gemm::prepare(self.launcher, gemm, self.op, self.budget, self.tuning)?);
        Ok(())
    }

    fn push_quantizing_gemm(&mut self, gemm: &Gemm<Mat>, copies: Fp8Copies) -> Result<()> {
        let Self { launcher, op, budget, tuning, .. } = *self;
        self.launches.push(gemm::prepare_quantizing(launcher, gemm, copies, op, budget, tuning)?);
        Ok(())
    }

    fn multiprocessors(&self) -> u32 {
        self.budget.clamp(1, self.launcher.multiprocessors)
    }

    fn runs_wgmma(&self) -> bool {
        self.launcher.runs_wgmma()
    }

    fn tensor_map(&self, mat: &Mat, groups_and_spacing: [u64; 2], box_rows: u32) -> Result<TensorMap> {
        gemm::tensor_map(mat, groups_and_spacing, box_rows)
    }

    fn scratch(&self) -> Scratch {
        self.launcher.scratch()
    }

    fn deadline(&self) -> Deadline {
        self.launcher.deadline(self.op)
    }
}
