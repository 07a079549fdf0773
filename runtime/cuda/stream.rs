//! Streams, events and graphs. The thread that uses them must have bound their context.

use super::driver::{cu, cu_get, failure};
use crate::Result;
use cudarc::driver::sys;

/// The driver's flag for a stream that does not wait for the default stream.
pub(super) const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;

pub struct Stream {
    raw: sys::CUstream,
    owned: bool,
}

pub struct Event(sys::CUevent);

pub struct Graph(sys::CUgraphExec);

// SAFETY: the driver's handles may be used from any thread. Only graphs need one user at a time.
unsafe impl Send for Stream {}
unsafe impl Sync for Stream {}
unsafe impl Send for Event {}
unsafe impl Sync for Event {}
unsafe impl Send for Graph {}

// In all the blocks below, the handles are live for as long as their owners are.
impl Stream {
    /// A stream on the whole GPU. Lower numbers have priority.
    pub fn new(priority: i32) -> Result<Self> {
        // SAFETY: see above.
        Ok(Self { raw: unsafe { cu_get!(cuStreamCreateWithPriority(NON_BLOCKING, priority)) }?, owned: true })
    }

    /// A stream that something else owns.
    ///
    /// # Safety
    /// `raw` must be a stream that outlives the result.
    pub unsafe fn borrowed(raw: sys::CUstream) -> Self {
        Self { raw, owned: false }
    }

    /// Takes over a stream, and destroys it when dropped.
    ///
    /// # Safety
    /// `raw` must be a live stream that nothing else destroys.
    pub unsafe fn owned(raw: sys::CUstream) -> Self {
        Self { raw, owned: true }
    }

    pub fn raw(&self) -> sys::CUstream {
        self.raw
    }

    /// Blocks with no deadline, so it is only for work that waits for no peer or has deadlines of its own.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: see above.
        unsafe { cu!(cuStreamSynchronize(self.raw)) }
    }

    /// Whether all its work has ended.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: see above.
        is_done("a kernel", unsafe { sys::cuStreamQuery(self.raw) })
    }

    /// Whether its work is being recorded in a graph, and so does not run.
    pub fn is_capturing(&self) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: see above.
        unsafe { cu!(cuStreamIsCapturing(self.raw, &raw mut status)) }.map(|()| status != none)
    }

    /// Makes this stream's later work wait for all that is enqueued on `other` so far, like PyTorch's `wait_stream`. It
    /// records `event` to do so.
    pub fn follow(&self, other: &Stream, event: &Event) -> Result<()> {
        event.record(other)?;
        self.wait_for(event)
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: see above.
        unsafe { cu!(cuStreamWaitEvent(self.raw, event.0, 0)) }
    }

    /// Captures as a graph what `enqueue` puts on this stream, and on the streams that it forks and joins. Each kernel
    /// keeps the priority of its own stream, where by default all would have that of the stream that replays the graph.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0.into();
        // SAFETY: see above. The capture is ended on every path.
        unsafe {
            cu!(cuStreamBeginCapture_v2(
                self.raw,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            ))?;
            let enqueued = enqueue();
            let mut recorded = std::ptr::null_mut();
            let ended = cu!(cuStreamEndCapture(self.raw, &raw mut recorded));
            let graph = enqueued
                .and(ended)
                .and_then(|()| cu_get!(cuGraphInstantiateWithFlags(recorded, flags)))
                .map(Graph);
            if !recorded.is_null() {
                sys::cuGraphDestroy(recorded);
            }
            let graph = graph?;
            cu!(cuGraphUpload(graph.0, self.raw))?;
            Ok(graph)
        }
    }
}

fn is_done(what: &str, status: sys::CUresult) -> Result<bool> {
    if status == sys::CUresult::CUDA_ERROR_NOT_READY {
        return Ok(false);
    }
    status.result().map(|()| true).map_err(|error| failure(what, error))
}

impl Event {
    /// An event that only orders work.
    pub fn new() -> Result<Self> {
        // SAFETY: see above.
        unsafe { cu_get!(cuEventCreate(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }.map(Self)
    }

    /// An event that also keeps the time.
    pub fn timed() -> Result<Self> {
        // SAFETY: see above.
        unsafe { cu_get!(cuEventCreate(0)) }.map(Self)
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: see above.
        unsafe { cu!(cuEventRecord(self.0, stream.raw)) }
    }

    /// Whether the work before it has ended.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: see above.
        is_done("a kernel", unsafe { sys::cuEventQuery(self.0) })
    }

    /// The time since an earlier timed event. Both must have passed.
    pub fn microseconds_since(&self, start: &Event) -> Result<f64> {
        // SAFETY: see above.
        unsafe { cu_get!(cuEventElapsedTime(start.0, self.0)) }.map(|ms: f32| f64::from(ms) * 1e3)
    }
}

impl Graph {
    /// # Safety
    /// The memory and kernels that were captured must stay alive until the replay ends.
    pub unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { cu!(cuGraphLaunch(self.0, stream.raw)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the driver defers this until the stream's work has ended.
            let _ = unsafe { sys::cuStreamDestroy_v2(self.raw) };
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the driver defers this until the event has passed.
        let _ = unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver defers this until the replays in flight have ended.
        let _ = unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}
