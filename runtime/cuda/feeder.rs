//! Carries each step's data and stop flag to the device, while the step before it still runs.

use super::CudaRank;
use super::driver::cu;
use super::memory::{DeviceMemory, PinnedMemory};
use super::step_reports::MAX_QUEUED_STEPS;
use super::stream::{Event, Stream};
use crate::Result;
use crate::backend::Driver;
use crate::program::Mat;

pub struct Feeder {
    data: Option<FeedBuffers>,
    stop: Option<Mat>,
}

/// Data goes through pinned memory to a staging copy on the device, and from there into place between two steps.
struct FeedBuffers {
    destination: Mat,
    /// One for each step that may be queued.
    slots: Vec<PinnedMemory>,
    staging: DeviceMemory,
    staged: Event,
    taken: Event,
}

impl Feeder {
    pub fn new(rank: &CudaRank, feed: Option<Mat>, stop: Option<Mat>) -> Result<Self> {
        let data = |destination: Mat| -> Result<FeedBuffers> {
            let gpu = &rank.partition.gpu;
            let words = destination.extent().div_ceil(8).max(1) as usize;
            Ok(FeedBuffers {
                destination,
                slots: (0..MAX_QUEUED_STEPS).map(|_| PinnedMemory::new(gpu, words)).collect::<Result<_>>()?,
                staging: DeviceMemory::filled(gpu, rank.stream(), destination.extent(), 0)?,
                staged: Event::new()?,
                taken: Event::new()?,
            })
        };
        Ok(Self { data: feed.map(data).transpose()?, stop })
    }

    /// Enqueues the copies of a step's data and stop flag. Call it before the step's launch, and only once the step
    /// [`MAX_QUEUED_STEPS`] before it has ended.
    pub fn feed(&self, rank: &CudaRank, step: u64, driver: &mut dyn Driver) -> Result<()> {
        let [compute, communication] = &rank.partition.streams;
        if let Some(data) = &self.data {
            let slot = &data.slots[(step % MAX_QUEUED_STEPS) as usize];
            let bytes = data.destination.extent() as usize;
            // SAFETY: the slot is that long, and the copy that last read it belonged to a step that has ended.
            driver.feed(step, unsafe { std::slice::from_raw_parts_mut(slot.address as *mut u8, bytes) })?;
            let copy = |to: u64, from: u64, stream: &Stream| {
                // SAFETY: all three buffers are that long, and the executor frees them only once its streams are idle.
                unsafe { cu!(cuMemcpyAsync(to, from, bytes, stream.raw())) }
            };
            communication.wait_for(&data.taken)?;
            copy(data.staging.address, slot.address, communication)?;
            compute.follow(communication, &data.staged)?;
            copy(data.destination.address, data.staging.address, compute)?;
            data.taken.record(compute)?;
        }
        if let Some(stop) = self.stop.filter(|_| driver.wants_stop()) {
            // SAFETY: it is one word of the executor's memory.
            unsafe { cu!(cuMemsetD32Async(stop.address, 1f32.to_bits(), 1, compute.raw()))? };
        }
        Ok(())
    }
}
