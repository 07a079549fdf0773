//! Finding the CUDA driver, and turning its status codes into errors.

use crate::error::error;
use crate::{Error, ErrorKind, Result};
use cudarc::driver::{DriverError, sys};
use std::sync::OnceLock;

/// The oldest supported driver, as `cuDriverGetVersion` gives it. Streams on green contexts need CUDA 12.5.
const OLDEST_DRIVER: i32 = 12050;

/// Calls the driver, inside `unsafe`, and names the call if it fails.
macro_rules! cu {
    ($name:ident($($argument:expr),* $(,)?)) => {
        cudarc::driver::sys::$name($($argument),*).result().map_err(|e| $crate::cuda::driver::failure(stringify!($name), e))
    };
}

/// Calls a driver function whose first argument is an out-pointer, and returns the value that it writes there.
macro_rules! cu_get {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let mut value = std::mem::zeroed();
        $crate::cuda::driver::cu!($name(&raw mut value, $($argument),*)).map(|()| value)
    }};
}

pub(crate) use {cu, cu_get};

pub(crate) fn failure(call: &str, error: DriverError) -> Error {
    let text =
        error.error_string().map_or_else(|_| format!("{:?}", error.0), |text| text.to_string_lossy().into());
    match error.0 {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            error!(Input, "this does not fit in the GPU's free memory ({call})")
        }
        code => error!(Failed, "{call} failed: {text} ({code:?})"),
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        failure("a call of the driver", error)
    }
}

/// Starts the driver and counts the GPUs, or says why there are none.
pub fn gpu_count() -> Result<usize> {
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    COUNT
        .get_or_init(|| start().map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string())))
        .clone()
}

fn start() -> Result<usize> {
    // SAFETY: cudarc panics on a missing library or symbol, so both are ruled out before anything else is called.
    unsafe {
        if !sys::is_culib_present() {
            return Err(error!(Unavailable, "no CUDA driver (libcuda.so.1) is installed"));
        }
        let version: i32 = cu_get!(cuDriverGetVersion())?;
        if version < OLDEST_DRIVER {
            let major = version / 1000;
            let minor = version % 1000 / 10;
            return Err(error!(
                Unavailable,
                "the driver is for CUDA {major}.{minor}, and 12.5 or later is needed"
            ));
        }
        cu!(cuInit(0))?;
        match cu_get!(cuDeviceGetCount())? {
            0 => Err(error!(Unavailable, "the CUDA driver finds no GPU")),
            count => Ok(count as usize),
        }
    }
}

/// What can be learnt of a GPU without a context, which takes a while to make.
#[derive(Clone, Debug)]
pub struct Properties {
    pub name: String,
    /// The compute capability.
    pub generation: (u32, u32),
    pub multiprocessors: u32,
    pub memory_bytes: u64,
}

impl Properties {
    /// The properties of a GPU. It fails if the GPU is older than sm_80.
    pub fn of(ordinal: usize) -> Result<Self> {
        use sys::CUdevice_attribute::*;
        gpu_count()?;
        // SAFETY: the driver has started, and every pointer is to a local of the right size.
        let properties = unsafe {
            let device = cu_get!(cuDeviceGet(ordinal as i32))?;
            let attribute =
                |which| cu_get!(cuDeviceGetAttribute(which, device)).map(|value: i32| value as u32);
            let mut name = [0; 256];
            cu!(cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            Self {
                name: std::ffi::CStr::from_ptr(name.as_ptr()).to_string_lossy().into(),
                generation: (
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                ),
                multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                memory_bytes: cu_get!(cuDeviceTotalMem_v2(device))? as u64,
            }
        };
        match properties.generation {
            (major @ ..8, minor) => Err(error!(
                Unavailable,
                "the {} is sm_{major}{minor}, and sm_80 or later is needed", properties.name
            )),
            _ => Ok(properties),
        }
    }
}

/// The major and minor number of the CUDA release that the driver supports.
pub fn cuda_release() -> Result<(i32, i32)> {
    gpu_count()?;
    // SAFETY: the driver has started.
    let version: i32 = unsafe { cu_get!(cuDriverGetVersion()) }?;
    Ok((version / 1000, version % 1000 / 10))
}

/// [`cuda_release`] as text, such as `13.0`.
pub fn cuda_version() -> Result<String> {
    cuda_release().map(|(major, minor)| format!("{major}.{minor}"))
}

/// A GPU's UUID, which is the same in every process, unlike its ordinal.
pub type Uuid = [u8; 16];

pub fn uuid(ordinal: usize) -> Result<Uuid> {
    gpu_count()?;
    // SAFETY: the driver has started.
    let uuid: sys::CUuuid = unsafe { cu_get!(cuDeviceGetUuid_v2(cu_get!(cuDeviceGet(ordinal as i32))?)) }?;
    Ok(uuid.bytes.map(|byte| byte as u8))
}

/// Whether the driver lets one GPU's kernels use another's memory.
pub fn peer_access(from: usize, to: usize) -> Result<bool> {
    gpu_count()?;
    // SAFETY: the driver has started.
    unsafe {
        let from = cu_get!(cuDeviceGet(from as i32))?;
        let to = cu_get!(cuDeviceGet(to as i32))?;
        Ok(from == to || cu_get!(cuDeviceCanAccessPeer(from, to)).map(|can: i32| can != 0)?)
    }
}
