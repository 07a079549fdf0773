//! A GPU's context, and the kernels that have been loaded into it.

use super::driver::{Properties, cu, cu_get, failure};
use crate::Result;
use crate::error::error;
use cudarc::driver::{CudaContext, sys};
use gpu_kernels::table::{Target, Variant};
use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::sync::{Arc, Mutex, PoisonError};

const ENTRY: &str = ".visible .entry ";

/// A target's PTX. Its first line holds the hash of its sources.
pub fn ptx(target: Target) -> &'static str {
    match target {
        Target::Sm80 => include_str!(concat!(env!("OUT_DIR"), "/sm_80.ptx")),
        Target::Sm90a => include_str!(concat!(env!("OUT_DIR"), "/sm_90a.ptx")),
    }
}

/// A module with one kernel, so that the driver compiles only those that are used.
fn module_source(variant: &Variant, target: Target) -> Option<String> {
    let mut entries = ptx(target).split(ENTRY);
    let preamble = entries.next()?;
    let entry =
        entries.find(|entry| entry.strip_prefix(variant.name).is_some_and(|rest| rest.starts_with('(')))?;
    Some([preamble, ENTRY, entry].concat())
}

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
    pub(super) fn function(&self, variant: &Variant, target: Target) -> Result<sys::CUfunction> {
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(loaded) = kernels.get(&(variant.name, target.name())) {
            return Ok(loaded.1);
        }
        let text = |text: Option<String>| text.and_then(|text| CString::new(text).ok());
        let (Some(source), Some(name)) =
            (text(module_source(variant, target)), text(Some(variant.name.into())))
        else {
            return Err(error!(Failed, "the PTX has no kernel {}", variant.name));
        };
        // SAFETY: both strings end in NUL, and the handles are fresh from the driver.
        let loaded = unsafe {
            let module = cu_get!(cuModuleLoadData(source.as_ptr().cast()))
                .map_err(|error| error.within(variant.name))?;
            let function = cu_get!(cuModuleGetFunction(module, name.as_ptr()))?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            cu!(cuFuncSetAttribute(function, limit, variant.block.shared_bytes as i32))?;
            cu!(cuFuncLoad(function))?;
            Loaded(module, function)
        };
        Ok(kernels.entry((variant.name, target.name())).or_insert(loaded).1)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_in_the_table_makes_a_module_of_its_own() {
        for (variant, target) in
            gpu_kernels::table::ALL.iter().flat_map(|v| [(v, v.oldest), (v, Target::Sm90a)])
        {
            let source = module_source(variant, target).unwrap();
            assert_eq!(source.matches(ENTRY).count(), 1, "{}", variant.name);
            assert!(source.contains(&format!(".maxntid {},", variant.block.threads)), "{}", variant.name);
            assert!(
                !source.contains(".func") && !source.contains(".global .align"),
                "{} is not whole",
                variant.name
            );
        }
    }
}
