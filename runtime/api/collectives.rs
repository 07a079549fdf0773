//! Asynchronous collectives, for callers.

use super::{Communicator, Element};
use crate::Result;
use crate::cuda::action::PrepareOptions;
use crate::cuda::stream::{Event, Stream};
use crate::error::require;
use crate::program::{Collective, Mat, Operation, StreamKind, Work};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut};
use std::sync::Arc;

/// A collective that has been started. It owns the buffer until it is waited for, so that nothing can read, change
/// or free that too early.
///
/// A collective starts after the work already enqueued on [`Communicator::stream`], and overlaps with what is enqueued
/// there later. A rank's collectives and fused operations run one at a time, in the order of their calls. Every rank
/// must pass the same type and sizes. Over NCCL, the first call of each kind may block while the ranks connect.
///
/// Over peer memory, sums are taken in `f32` and in rank order, and rounded once. NCCL keeps its own order and
/// rounding. `u32` can be gathered, and not summed.
///
/// ```no_run
/// warpweave::Ranks::new(2).run(|rank| {
///     let gradient = rank.stream().clone_htod(&[1f32; 1024])?;
///     let pending = rank.all_reduce(gradient)?;
///     // Kernels that are launched here overlap with the sum.
///     let gradient = pending.wait_on(rank.stream())?;
///     assert_eq!(rank.stream().clone_dtoh(&gradient)?, [2.0; 1024]);
///     Ok(())
/// })?;
/// # Ok::<(), warpweave::Error>(())
/// ```
#[must_use = "the result is in the buffer that a wait gives back"]
pub struct Pending<'c, T> {
    communicator: &'c Communicator<'c>,
    done: Event,
    /// Present until a wait takes it.
    buffer: Option<CudaSlice<T>>,
}

impl Communicator<'_> {
    /// Starts to replace `buffer` with its sum over the ranks.
    pub fn all_reduce<T: Element>(&self, buffer: CudaSlice<T>) -> Result<Pending<'_, T>> {
        self.start(buffer, |all| Ok(Operation::AllReduce { input: all, out: all }))
    }

    /// Starts to fill in the other ranks' parts of `buffer`. The parts lie in rank order, and rank `r`'s has
    /// `counts[r]` elements, which may be 0.
    pub fn all_gather<T: Element>(&self, counts: &[usize], buffer: CudaSlice<T>) -> Result<Pending<'_, T>> {
        self.start(buffer, |out| {
            self.part(out, counts).map(|(input, counts)| Operation::AllGather { input, out, counts })
        })
    }

    /// Starts to replace this rank's part of `buffer` with that part's sum over the ranks. The parts are those of
    /// [`all_gather`](Self::all_gather), and the others stay as they are.
    pub fn reduce_scatter<T: Element>(
        &self,
        counts: &[usize],
        buffer: CudaSlice<T>,
    ) -> Result<Pending<'_, T>> {
        self.start(buffer, |input| {
            self.part(input, counts).map(|(out, counts)| Operation::ReduceScatter { input, out, counts })
        })
    }

    /// This rank's rows of a column, and every rank's count.
    fn part(&self, all: Mat, counts: &[usize]) -> Result<(Mat, Vec<u64>)> {
        let counts = Vec::from_iter(counts.iter().map(|&count| count as u64));
        let me = self.rank();
        let world = self.world_size();
        require!(counts.len() == world, "there are {} counts for {world} ranks", counts.len());
        let total: u128 = counts.iter().map(|&count| u128::from(count)).sum();
        require!(
            total == all.rows.into(),
            "the counts add up to {total}, and the buffer has {} elements",
            all.rows
        );
        Ok((all.slice_rows(counts[..me].iter().sum(), counts[me]), counts))
    }

    /// Checks that `stream` belongs to this rank's context object. cudarc orders a buffer's uses only among the streams
    /// of one such object.
    fn require_same_context(&self, what: &str, stream: &CudaStream) -> Result<()> {
        let same = Arc::ptr_eq(stream.context(), self.stream().context());
        require!(same, "{what} must come from the context of this rank's stream");
        self.rank.partition.gpu.bind()
    }

    fn start<T: Element>(
        &self,
        mut buffer: CudaSlice<T>,
        describe: impl FnOnce(Mat) -> Result<Operation<Mat>>,
    ) -> Result<Pending<'_, T>> {
        self.require_same_context("the buffer", buffer.stream())?;
        let rank = &*self.rank;
        let length = buffer.len() as u64;
        let (address, _) = buffer.device_ptr_mut(self.stream());
        let operation = describe(Mat::dense(address, T::DTYPE, length, 1))?;
        let collective = Collective { group: self.group, operation };
        let name = collective.name();
        let action = rank.prepare(&Work::Collective(collective), PrepareOptions::default())?.without_pdl();

        // The fused operations use this stream too, so at most one collective is in flight.
        let stream = rank.stream();
        let done = Event::new()?;
        stream.follow(&self.kernels().raw, &done)?;
        let pending = Pending { communicator: self, done, buffer: Some(buffer) };
        // SAFETY: the handle keeps the buffer until `done`, which is recorded on every path, and so does leaking it.
        let enqueued = unsafe { rank.enqueue(name, &action, stream) };
        enqueued.and(pending.done.record(stream)).map(|()| pending)
    }
}

impl<T> Pending<'_, T> {
    /// Whether it has ended. This does not block.
    pub fn is_complete(&self) -> Result<bool> {
        self.communicator.rank.partition.gpu.bind()?;
        self.done.has_passed()
    }

    /// Makes the later work of `stream` wait for the collective, and returns the buffer without blocking the host.
    /// Another stream waits only if it uses the buffer. If the collective times out, [`Communicator::synchronize`]
    /// reports that.
    pub fn wait_on(mut self, stream: &CudaStream) -> Result<CudaSlice<T>> {
        self.communicator.require_same_context("the stream", stream)?;
        self.make_stream_wait(stream)?;
        let mut buffer = self.take();
        // This tells cudarc that `stream` writes the buffer here, so it orders other streams' uses, and the buffer's
        // release, after the wait.
        drop(buffer.device_ptr_mut(stream));
        Ok(buffer)
    }

    /// Blocks the host until the collective has ended, and returns the buffer. If a wait for another rank timed out,
    /// the error names that rank.
    pub fn wait(mut self) -> Result<CudaSlice<T>> {
        let Communicator { rank, group, .. } = self.communicator;
        rank.poll("a collective", || self.is_complete())?;
        // Later collectives may be running on the compute stream.
        rank.check_waits_after(&rank.partition.streams[StreamKind::Communication as usize], *group)?;
        Ok(self.take())
    }

    fn take(&mut self) -> CudaSlice<T> {
        self.buffer.take().expect("only a wait takes it, and that ends the handle")
    }

    fn make_stream_wait(&self, stream: &CudaStream) -> Result<()> {
        self.communicator.rank.partition.gpu.bind()?;
        // SAFETY: the stream outlives this call.
        unsafe { Stream::borrowed(stream.cu_stream()) }.wait_for(&self.done)
    }
}

impl<T> Drop for Pending<'_, T> {
    /// Dropping the handle does not cancel the collective. cudarc frees a buffer on the buffer's stream, so that stream
    /// is made to wait for the collective first.
    fn drop(&mut self) {
        if self.buffer.as_ref().is_some_and(|buffer| self.make_stream_wait(buffer.stream()).is_err()) {
            std::mem::forget(self.buffer.take());
        }
    }
}

impl<T> std::fmt::Debug for Pending<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").field("communicator", self.communicator).finish_non_exhaustive()
    }
}
