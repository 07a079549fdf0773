//! A GPU's context, and the kernels that have been loaded into it.

use super::driver::{Properties, cu, cu_get, failure};
use crate::Result;
use crate::error::error;
use cudarc::driver::{CudaContext, sys};
use gpu_kernels::table::{KernelInfo, Target};
use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::sync::{Arc, Mutex, PoisonError};

struct Loaded(sys::CUmodule, sys::CUfunction);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Loaded {}

/// A thread's context and capture mode from before [`Gpu::as_guest`]. Dropping this restores them.
struct ThreadState {
    context: sys::CUcontext,
    capture_mode: Option<sys::CUstreamCaptureMode>,
}

impl Drop for ThreadState {
    fn drop(&mut self) {
        // SAFETY: both values came from the driver, on this thread.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                sys::cuThreadExchangeStreamCaptureMode(mode);
            }
            sys::cuCtxSetCurrent(self.context);
        }
    }
}

pub struct Gpu {
    pub properties: Properties,
    context: Arc<CudaContext>,
    kernels: Mutex<HashMap<(&'static str, &'static str), Loaded>>,
}

impl Gpu {
    /// Takes a GPU's primary context. It can take a second to make, so it is kept until the process ends.
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());
        super::driver::gpu_count()?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = open.get(&ordinal) {
            return gpu.bind().map(|()| gpu.clone());
        }
        let context = CudaContext::new(ordinal).map_err(|error| failure("making a context", error))?;
        Ok(open.entry(ordinal).or_insert(Self::with_context(context)?).clone())
    }

    pub fn with_context(context: Arc<CudaContext>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            properties: Properties::of(context.ordinal())?,
            context,
            kernels: Mutex::default(),
        }))
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Makes the context current on this thread.
    pub fn bind(&self) -> Result<()> {
        self.context.bind_to_thread().map_err(|error| failure("binding the context", error))
    }

    /// Runs `work` with a GPU's primary context, on a thread that belongs to another library such as PyTorch. The
    /// thread's own context is restored afterwards, since that is how such a library knows its current GPU.
    ///
    /// The library may be capturing a graph, during which the driver normally refuses to allocate memory or to wait for
    /// any stream. `work` may do both, with streams that are not being captured.
    pub fn as_guest<T>(ordinal: usize, work: impl FnOnce(&Arc<Self>) -> Result<T>) -> Result<T> {
        super::driver::gpu_count()?;
        // SAFETY: the driver has started.
        let context = unsafe { cu_get!(cuCtxGetCurrent()) }?;
        let mut restore = ThreadState { context, capture_mode: None };
        let gpu = Self::open(ordinal)?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it only exchanges the local with the thread's mode.
        unsafe { cu!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) }?;
        restore.capture_mode = Some(mode);
        work(&gpu)
    }

    pub fn is_hopper(&self) -> bool {
        self.properties.generation == (9, 0)
    }

    /// A kernel, compiled and wholly loaded, so that its first launch waits for nothing.
    pub(super) fn function(&self, kernel: &KernelInfo, target: Target) -> Result<sys::CUfunction> {
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(loaded) = kernels.get(&(kernel.name, target.name())) {
            return Ok(loaded.1);
        }
        let text = |text: Option<String>| text.and_then(|text| CString::new(text).ok());
        let (Some(source), Some(name)) =
            (text(super::ptx::module(kernel, target)), text(Some(kernel.name.into())))
        else {
            return Err(error!(Failed, "the PTX has no kernel {}", kernel.name));
        };
        // SAFETY: both strings end in NUL, and the handles are fresh from the driver.
        let loaded = unsafe {
            let module = cu_get!(cuModuleLoadData(source.as_ptr().cast()))
                .map_err(|error| error.within(kernel.name))?;
            let function = cu_get!(cuModuleGetFunction(module, name.as_ptr()))?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            cu!(cuFuncSetAttribute(function, limit, kernel.block.shared_bytes as i32))?;
            cu!(cuFuncLoad(function))?;
            Loaded(module, function)
        };
        Ok(kernels.entry((kernel.name, target.name())).or_insert(loaded).1)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _ = self.bind();
        for loaded in self.kernels.get_mut().unwrap_or_else(PoisonError::into_inner).values() {
            // SAFETY: every launcher holds the GPU, and waits for its kernels when it frees its scratch memory.
            let _ = unsafe { sys::cuModuleUnload(loaded.0) };
        }
    }
}
