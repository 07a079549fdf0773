//! Dividing a GPU among ranks with green contexts, so that one that spins cannot hold up the others.

use super::Gpu;
use super::driver::{cu, cu_get};
use super::stream::{NON_BLOCKING, Stream};
use crate::Result;
use crate::error::{error, require};
use cudarc::driver::sys;
use std::sync::Arc;

/// Each rank has two streams, and a context has at most 32 hardware queues.
const MAX_RANKS: usize = 16;
/// The priorities of the compute and communication streams.
const PRIORITIES: [i32; 2] = [0, -1];

struct GreenContext(sys::CUgreenCtx);

// SAFETY: it is only ever destroyed, which any thread may do.
unsafe impl Send for GreenContext {}

impl Drop for GreenContext {
    fn drop(&mut self) {
        // SAFETY: its streams are dropped first.
        let _ = unsafe { sys::cuGreenCtxDestroy(self.0) };
    }
}

/// The multiprocessors that one rank has, and its streams on them.
pub struct SmPartition {
    /// The compute and communication streams, indexed by [`crate::program::StreamKind`].
    pub streams: [Stream; 2],
    pub multiprocessors: u32,
    _green: Option<GreenContext>,
    pub gpu: Arc<Gpu>,
}

impl SmPartition {
    /// All of a GPU.
    pub fn whole(gpu: &Arc<Gpu>) -> Result<Self> {
        let streams = [Stream::new(PRIORITIES[0])?, Stream::new(PRIORITIES[1])?];
        Ok(Self { streams, multiprocessors: gpu.properties.multiprocessors, _green: None, gpu: gpu.clone() })
    }

    /// The SMs to leave to a collective that runs beside a GEMM. It is a power of two, since NCCL rounds the blocks of
    /// a send or a receive up to one.
    pub fn sms_for_collectives(&self) -> u32 {
        1 << (self.multiprocessors / 4).clamp(1, 16).ilog2()
    }

    /// Partitions of equal size that do not overlap.
    pub fn divide(gpu: &Arc<Gpu>, ranks: usize) -> Result<Vec<Self>> {
        require!(ranks <= MAX_RANKS, "{ranks} ranks cannot share one GPU: the limit is {MAX_RANKS}");
        if ranks == 1 {
            return Ok(vec![Self::whole(gpu)?]);
        }
        let device = gpu.context().cu_device();
        let partition = |resource: &mut sys::CUdevResource| {
            // SAFETY: the resource is one that the driver split off, and the streams are dropped before the context.
            unsafe {
                let description = cu_get!(cuDevResourceGenerateDesc(resource, 1))?;
                let flags = sys::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as u32;
                let green = GreenContext(cu_get!(cuGreenCtxCreate(description, device, flags))?);
                let [compute, communication] = PRIORITIES.map(|priority| {
                    cu_get!(cuGreenCtxStreamCreate(green.0, NON_BLOCKING, priority))
                        .map(|raw| Stream::owned(raw))
                });
                let multiprocessors = resource.__bindgen_anon_1.sm.smCount;
                Ok(Self {
                    streams: [compute?, communication?],
                    multiprocessors,
                    _green: Some(green),
                    gpu: gpu.clone(),
                })
            }
        };
        split(gpu, ranks as u32)?.iter_mut().map(partition).collect()
    }
}

/// The largest equal groups that the driver will give. It rounds a size up, so sizes are tried downwards.
fn split(gpu: &Gpu, ranks: u32) -> Result<Vec<sys::CUdevResource>> {
    let total = gpu.properties.multiprocessors;
    // SAFETY: the resources are plain data, and `groups` has room for `count` of them.
    unsafe {
        let mut whole = std::mem::zeroed();
        let kind = sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
        cu!(cuDeviceGetDevResource(gpu.context().cu_device(), &raw mut whole, kind))?;
        // By default each group keeps to the GPU's processing clusters (GPCs) and has a multiple of eight SMs, so there
        // may be fewer than 16 groups. If those are too few, this flag lifts the constraint.
        let unclustered =
            sys::CUdevSmResourceSplit_flags::CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING as u32;
        let sizes = |flags| (1..=total / ranks).rev().map(move |size| (flags, size));
        for (flags, size) in sizes(0).chain(sizes(unclustered)) {
            let mut groups = vec![std::mem::zeroed(); ranks as usize];
            let mut count = ranks;
            let remainder = std::ptr::null_mut();
            let split = cu!(cuDevSmResourceSplitByCount(
                groups.as_mut_ptr(),
                &raw mut count,
                &raw const whole,
                remainder,
                flags,
                size
            ));
            if split.is_ok() && count == ranks {
                return Ok(groups);
            }
        }
    }
    Err(error!(Unavailable, "the driver cannot divide {total} multiprocessors among {ranks} ranks"))
}
