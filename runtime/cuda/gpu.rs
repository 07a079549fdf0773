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

    /// Makes the context this thread's.
    pub fn bind(&self) -> Result<()> {
        self.context.bind_to_thread().map_err(|error| failure("binding the context", error))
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
