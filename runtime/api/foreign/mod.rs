//! The kernels on memory and streams that another framework owns. The PyTorch package is built on it.
//!
//! A matrix here is a bare [`Mat`], so running anything is unsafe. An operation is first described as a list of kernels,
//! which a [`ForeignDevice`] then runs on a GPU's stream or on the CPU.

mod group;
mod operations;

pub use crate::cuda::fused::Omit;
pub use crate::program::kernels::{Fp8Scaling, Fp8Shape, Quantized};
pub use crate::program::{DType, Epilogue, Gemm, Kernel, Layout, Mat};
pub use group::{ForeignGroup, FusedCall};
pub use operations::{
    ForeignAttention, ForeignDocuments, ForeignExperts, ForeignHead, ForeignLinear, Temporaries,
};

use crate::Result;
use crate::cuda::Gpu;
use crate::cuda::launcher::{Launch, Launcher};
use crate::cuda::stream::Stream;
use crate::program::Access;
use crate::program::kernels::HostMemory;
use gpu_kernels::scratch::Scratch;
use std::time::Duration;

/// Where kernels run.
pub enum ForeignDevice {
    Cpu,
    Gpu(ForeignStream),
}

/// A stream of a GPU's primary context, with the counters that its kernels share.
pub struct ForeignStream {
    launcher: Launcher,
    stream: Stream,
}

impl ForeignStream {
    /// Wraps a raw `CUstream` on the GPU `ordinal`. It may be called while `stream` is being captured.
    ///
    /// # Safety
    /// `stream` must be a stream of that GPU's primary context whenever this is used.
    pub unsafe fn new(ordinal: usize, stream: usize) -> Result<Self> {
        Gpu::as_guest(ordinal, |gpu| {
            // These kernels wait for no other rank. Nobody would read a timeout's record, so they must not give up.
            let launcher =
                Launcher::borrowing(gpu, &Stream::new(0)?, gpu.properties.multiprocessors, Duration::MAX)?;
            // SAFETY: passed on to the caller.
            Ok(Self { launcher, stream: unsafe { Stream::borrowed(stream as _) } })
        })
    }

    fn ordinal(&self) -> usize {
        self.launcher.gpu.context().ordinal()
    }

    fn prepare(&self, kernels: &[Kernel<Mat>], partials: PartialSums) -> Result<Vec<Launch>> {
        let launcher = self.launcher.lending(partials.0);
        let mut launches = Vec::new();
        for kernel in kernels {
            launches.extend(launcher.prepare(kernel, 0, launcher.multiprocessors)?);
        }
        Ok(launches)
    }

    /// # Safety
    /// See [`ForeignDevice::run`].
    unsafe fn enqueue(&self, launches: &[Launch]) -> Result<()> {
        // SAFETY: passed on to the caller.
        launches.iter().try_for_each(|launch| unsafe { launch.enqueue(&self.stream) })
    }
}

/// The address of the temporary memory in which an operation's kernels keep partial sums.
#[derive(Clone, Copy)]
pub struct PartialSums(u64);

impl PartialSums {
    /// For kernels that keep none.
    const NONE: Self = Self(0);
}

impl ForeignDevice {
    /// Reserves the memory for partial sums among an operation's temporaries. The CPU needs none.
    pub fn partial_sums(&self, temporaries: &mut Temporaries) -> PartialSums {
        let Self::Gpu(on) = self else { return PartialSums::NONE };
        let bytes = Scratch::partial_bytes(on.launcher.multiprocessors);
        PartialSums(temporaries.matrix(DType::F32, 1, bytes / 4).address)
    }

    /// Checks all the kernels, and then enqueues them on the GPU or runs them on the CPU.
    ///
    /// # Safety
    /// Every matrix and the partial sums must lie in this device's memory, and stay there until the kernels have run.
    /// Nothing else may write to any of them meanwhile, or read those that the kernels write.
    pub unsafe fn run(&self, kernels: &[Kernel<Mat>], partials: PartialSums) -> Result<()> {
        match self {
            Self::Cpu => {
                kernels.iter().try_for_each(Kernel::validate)?;
                // SAFETY: passed on to the caller.
                kernels.iter().try_for_each(|kernel| unsafe { run_on_cpu(kernel) })
            }
            // SAFETY: passed on to the caller.
            Self::Gpu(on) => {
                Gpu::as_guest(on.ordinal(), |_| unsafe { on.enqueue(&on.prepare(kernels, partials)?) })
            }
        }
    }
}

/// A CPU twin works inside one arena. So each matrix is copied into one, and those that the twin writes are copied back.
///
/// # Safety
/// See [`ForeignDevice::run`].
unsafe fn run_on_cpu(kernel: &Kernel<Mat>) -> Result<()> {
    struct Staged {
        outside: Mat,
        inside: Mat,
        written: bool,
    }

    let mut copies: Vec<Staged> = Vec::new();
    // Address 0 would stand for an absent operand.
    let mut arena = Temporaries::at(Temporaries::ALIGNMENT);
    let kernel = kernel.map(|outside, access| {
        let index = copies.iter().position(|copy| copy.outside == outside).unwrap_or_else(|| {
            let inside = arena.matrix(outside.dtype, outside.rows, outside.cols);
            copies.push(Staged { outside, inside, written: false });
            copies.len() - 1
        });
        copies[index].written |= access == Access::Write;
        copies[index].inside
    });
    copies.retain(|copy| !copy.outside.is_empty());

    let mut memory = HostMemory::new(arena.end())?;
    for Staged { outside, inside, .. } in &copies {
        for row in 0..outside.rows {
            let bytes = memory.row_mut(inside, row);
            // SAFETY: the caller promises that the row exists, and it is as long as its copy.
            unsafe { bytes.as_mut_ptr().copy_from(outside.at(row, 0) as *const u8, bytes.len()) };
        }
    }
    kernel.run_on_cpu(&mut memory)?;
    for Staged { outside, inside, .. } in copies.iter().filter(|copy| copy.written) {
        for row in 0..outside.rows {
            let bytes = memory.row(inside, row);
            // SAFETY: the caller promises that the row exists and that nothing else uses it, and it is as long as its
            // copy.
            unsafe { bytes.as_ptr().copy_to(outside.at(row, 0) as *mut u8, bytes.len()) };
        }
    }
    Ok(())
}
