//! cuBLAS, loaded at run time as the baseline that benchmarks race. No operation of ours calls it.

use crate::Result;
use crate::cuda::Gpu;
use crate::cuda::libraries::{Wanted, functions};
use crate::cuda::memory::DeviceMemory;
use crate::cuda::stream::Stream;
use crate::error::error;
use crate::program::{DType, Layout, Mat};
use cudarc::driver::sys::CUstream;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

type Handle = *mut c_void;

/// What NVIDIA recommends for Hopper, and what PyTorch gives it.
const WORKSPACE_BYTES: u64 = 32 << 20;

functions! {
    /// Device pointers are passed as `u64`.
    struct Api {
        fn cublasCreate_v2(*mut Handle) -> c_int;
        fn cublasDestroy_v2(Handle) -> c_int;
        fn cublasGetVersion_v2(Handle, *mut c_int) -> c_int;
        fn cublasSetStream_v2(Handle, CUstream) -> c_int;
        fn cublasSetWorkspace_v2(Handle, u64, usize) -> c_int;
        fn cublasSetSmCountTarget(Handle, c_int) -> c_int;
        fn cublasGemmEx(Handle, c_int, c_int, c_int, c_int, c_int, *const f32, u64, c_int, c_int, u64, c_int, c_int,
            *const f32, u64, c_int, c_int, c_int, c_int) -> c_int;
    }
}

fn check(call: &str, status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(error!(Failed, "{call} failed with status {status}")) }
}

/// A handle on one stream.
pub struct Cublas {
    api: &'static Api,
    handle: Handle,
    workspace: DeviceMemory,
}

impl Cublas {
    /// `multiprocessors` is how many the stream can reach.
    pub fn new(gpu: &Arc<Gpu>, stream: &Stream, multiprocessors: u32) -> Result<Self> {
        const CUBLAS: Wanted = Wanted {
            name: "cuBLAS",
            setting: "WARPWEAVE_CUBLAS",
            files: &["libcublas.so.13", "libcublas.so.12"],
            wheel_folders: &["cu13/lib", "cublas/lib"],
            wheel: "nvidia-cublas",
        };
        static API: OnceLock<Result<Api>> = OnceLock::new();
        let api = API.get_or_init(|| Api::bind(&CUBLAS)).as_ref().map_err(Clone::clone)?;
        let workspace = DeviceMemory::filled(gpu, stream, WORKSPACE_BYTES, 0)?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the handle is live from its creation, and the workspace lives as long.
        unsafe {
            check("cublasCreate", (api.cublasCreate_v2)(&raw mut handle))?;
            let this = Self { api, handle, workspace };
            check("cublasSetStream", (api.cublasSetStream_v2)(handle, stream.raw()))?;
            check(
                "cublasSetWorkspace",
                (api.cublasSetWorkspace_v2)(handle, this.workspace.address, WORKSPACE_BYTES as usize),
            )?;
            if multiprocessors < gpu.properties.multiprocessors {
                check(
                    "cublasSetSmCountTarget",
                    (api.cublasSetSmCountTarget)(handle, multiprocessors as c_int),
                )?;
            }
            Ok(this)
        }
    }

    /// Such as `13.1.0`.
    pub fn version(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: it writes one integer.
        check("cublasGetVersion", unsafe { (self.api.cublasGetVersion_v2)(self.handle, &raw mut code) })?;
        Ok(format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100))
    }

    /// Enqueues a GEMM, summed in f32 and with TF32 off.
    ///
    /// # Safety
    /// The matrices must fit each other, and be device memory that stays alive until it has run.
    pub unsafe fn gemm(&self, layout: Layout, a: &Mat, b: &Mat, out: &Mat) -> Result<()> {
        const COMPUTE_F32: c_int = 68;
        const DEFAULT_ALGORITHM: c_int = -1;
        let kind = |mat: &Mat| if mat.dtype == DType::Bf16 { 14 } else { 0 };
        let k = if layout.a_transposed() { a.rows } else { a.cols };
        // cuBLAS is column-major, so it is asked for the transpose: B's by A's.
        // SAFETY: passed on to the caller.
        #[rustfmt::skip]
        let status = unsafe {
            (self.api.cublasGemmEx)(
                self.handle, (!layout.b_transposed()).into(), layout.a_transposed().into(),
                out.cols as c_int, out.rows as c_int, k as c_int,
                &1.0, b.address, kind(b), b.stride as c_int, a.address, kind(a), a.stride as c_int,
                &0.0, out.address, kind(out), out.stride as c_int, COMPUTE_F32, DEFAULT_ALGORITHM,
            )
        };
        check("cublasGemmEx", status)
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { (self.api.cublasDestroy_v2)(self.handle) };
    }
}
