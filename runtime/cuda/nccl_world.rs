//! The NCCL communicator of all ranks, which is the [`Bootstrap`] of the processes that `launch` runs.

use super::memory::DeviceMemory;
use super::nccl::{self, NcclComm};
use super::stream::Stream;
use super::wait::poll_until;
use super::{Gpu, SmPartition, Watchdog};
use crate::backend::Bootstrap;
use crate::program::{Axis, Collective, DType, Group, Mat, Operation};
use crate::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::time::Duration;

const WAITING_FOR_RANKS: &str = "meeting the other ranks";

pub struct NcclWorld {
    pub(super) comm: NcclComm,
    pub(super) watchdog: Watchdog,
    group: Group,
    gpu: Arc<Gpu>,
    /// The rank's compute stream, so that an all-gather is never in flight beside another collective.
    stream: Stream,
}

impl NcclWorld {
    /// `comm` has all ranks, and `group` is the world.
    ///
    /// # Safety
    /// The partition must outlive every call of the result, as it does when both go into one [`super::CudaRank`].
    pub unsafe fn new(comm: NcclComm, group: Group, watchdog: Watchdog, partition: &SmPartition) -> Self {
        debug_assert_eq!(group.axis, Axis::World);
        // SAFETY: passed on to the caller.
        let stream = unsafe { Stream::borrowed(partition.streams[0].raw()) };
        Self { comm, watchdog, group, gpu: partition.gpu.clone(), stream }
    }

    /// After a failure, runs `cancel` and waits for the streams to become idle. NCCL's kernels cannot be cancelled,
    /// so if one stays on the GPU, the watchdog reports `error` as stuck and this does not return.
    pub(super) fn drain_after(&self, error: &Error, streams: &[Stream], cancel: impl FnOnce()) {
        // A rank that has timed out, or has lost a connection, has no reason to expect its peers any more.
        let peer_is_lost = error.kind() == ErrorKind::Timeout || nccl::is_from_nccl(error);
        let limit = match peer_is_lost {
            true => Duration::from_millis(500),
            false => (self.watchdog.timeout / 2).min(Duration::from_secs(10)),
        };
        self.watchdog.within(limit, error.clone(), || {
            cancel();
            // A stream that reports a fault runs nothing any more, so it counts as idle.
            while streams.iter().any(|stream| matches!(stream.is_idle(), Ok(false))) {
                std::thread::sleep(Duration::from_millis(1));
            }
        });
    }

    /// All ranks' bytes, each padded to `bytes_each`, which is a multiple of 4.
    fn gather_padded(&self, bytes: &[u8], bytes_each: u64) -> Result<Vec<u8>> {
        let Self { group, stream, watchdog, .. } = self;
        let memory = DeviceMemory::filled(&self.gpu, stream, bytes_each * group.size as u64, 0)?;
        let out = Mat::dense(memory.address, DType::U32, group.size as u64, bytes_each / 4);
        let input = out.slice_rows(group.me as u64, 1);
        memory.write(stream, input.address, bytes)?;
        let operation = Operation::AllGather { input, out, counts: vec![1; group.size] };
        let collective = Collective { group: *group, operation };
        // SAFETY: the memory is freed only once the stream is idle.
        watchdog
            .guard(WAITING_FOR_RANKS, || unsafe { self.comm.enqueue(&collective, stream) })
            .and_then(|()| {
                poll_until(WAITING_FOR_RANKS, watchdog.timeout, || stream.is_idle(), || self.comm.check())
            })
            .inspect_err(|error| self.drain_after(error, std::slice::from_ref(stream), || ()))?;
        memory.read(stream, memory.address, out.extent())
    }
}

impl Bootstrap for NcclWorld {
    fn rank(&self) -> usize {
        self.group.me
    }

    fn size(&self) -> usize {
        self.group.size
    }

    /// NCCL gathers parts of equal size, so the ranks first gather their lengths.
    fn all_gather_bytes(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let lengths = self.gather_padded(&(bytes.len() as u64).to_ne_bytes(), 8)?;
        let lengths: Vec<u64> = bytemuck::pod_collect_to_vec(&lengths);
        let bytes_each = lengths.iter().fold(4, |most, &length| length.max(most)).next_multiple_of(4);
        let all = self.gather_padded(&bytes, bytes_each)?;
        let parts = all.chunks(bytes_each as usize).zip(lengths);
        Ok(parts.map(|(part, length)| part[..length as usize].to_vec()).collect())
    }

    fn barrier(&self) -> Result<()> {
        self.watchdog.guard(WAITING_FOR_RANKS, || self.comm.barrier())
    }

    fn timeout(&self) -> Duration {
        self.watchdog.timeout
    }
}
