//! Enough of the CUDA driver and NCCL for ranks to start, meet and leave with no GPU. It runs no kernel.
//! `processes.rs` builds it as a shared library.
//!
//! Its GPUs are those in `CUDA_VISIBLE_DEVICES`, device memory is the heap, and collectives go through files in
//! `STAND_IN_FOLDER`. Each rank leaves there the variables that NCCL would have read. An all-reduce never ends.

#![allow(non_snake_case)]

use std::ffi::c_char;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// The rank, the number of ranks, and the id that it joined with.
static JOINED: OnceLock<(usize, usize, String)> = OnceLock::new();
/// Whether an all-reduce has been started.
static STUCK: AtomicBool = AtomicBool::new(false);
const CUDA_ERROR_NOT_READY: i32 = 600;

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn gpus() -> Vec<u8> {
    variable("CUDA_VISIBLE_DEVICES").split(',').filter_map(|gpu| gpu.parse().ok()).collect()
}

fn file(name: String) -> PathBuf {
    PathBuf::from(variable("STAND_IN_FOLDER")).join(name)
}

/// Like NCCL, it waits for ever for a rank that is silent, or has another id.
fn gather(own: &[u8]) -> Vec<u8> {
    static ROUND: AtomicUsize = AtomicUsize::new(0);
    let &(me, world, ref id) = JOINED.get().unwrap();
    let round = ROUND.fetch_add(1, Ordering::SeqCst);
    let name = |rank: usize| file(format!("{id}-{round}-{rank}"));
    std::fs::write(file(format!("partial-{me}")), own).unwrap();
    std::fs::rename(file(format!("partial-{me}")), name(me)).unwrap();
    let read = |rank| loop {
        match std::fs::read(name(rank)) {
            Ok(bytes) => break bytes,
            Err(_) => std::thread::sleep(std::time::Duration::from_millis(2)),
        }
    };
    (0..world).flat_map(read).collect()
}

/// Functions that succeed.
macro_rules! export {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        $(#[unsafe(no_mangle)]
        #[allow(unused_unsafe, unreachable_code)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            unsafe { $body };
            0
        })*
    };
}

#[repr(C)]
pub struct UniqueId([u8; 128]);

export! {
    cuInit() {}
    cuDriverGetVersion(out: *mut i32) { *out = 13000 }
    cuDeviceGetCount(out: *mut i32) { *out = gpus().len() as i32 }
    cuDeviceGet(out: *mut i32, ordinal: i32) { *out = ordinal }
    cuDeviceGetName(out: *mut u8) { out.copy_from(b"Stand-in\0".as_ptr(), 9) }
    cuDeviceGetAttribute(out: *mut i32, which: i32) { *out = match which { 16 => 8, 75 => 9, _ => 0 } }
    cuDeviceTotalMem_v2(out: *mut usize) { *out = 80 << 30 }
    cuDeviceGetUuid_v2(out: *mut [u8; 16], device: i32) { *out = [gpus()[device as usize]; 16] }
    cuDeviceCanAccessPeer(out: *mut i32) { *out = variable("STAND_IN_NO_PEER_ACCESS").is_empty().into() }
    cuDevicePrimaryCtxRetain(out: *mut usize) { *out = 1 }
    cuDevicePrimaryCtxRelease_v2() {}
    cuCtxGetCurrent(out: *mut usize) { *out = 1 }
    cuCtxSetCurrent() {}
    cuStreamCreateWithPriority(out: *mut usize) { *out = 1 }
    cuStreamDestroy_v2() {}
    cuStreamSynchronize() {}
    cuStreamQuery() { if STUCK.load(Ordering::SeqCst) { return CUDA_ERROR_NOT_READY } }
    cuStreamCreate(out: *mut usize) { *out = 1 }
    cuStreamWaitEvent() {}
    cuCtxSynchronize() {}
    cuEventCreate(out: *mut usize) { *out = 1 }
    cuEventRecord() {}
    cuEventDestroy_v2() {}
    cuModuleLoadData() {}
    cuModuleGetFunction() {}
    cuModuleUnload() {}
    cuFuncSetAttribute() {}
    cuFuncLoad() {}
    cuLaunchKernelEx() {}
    cuDeviceGetDevResource() {}
    cuDevSmResourceSplitByCount() {}
    cuDevResourceGenerateDesc() {}
    cuGreenCtxCreate() {}
    cuGreenCtxStreamCreate(out: *mut usize) { *out = 1 }
    cuGreenCtxDestroy() {}
    cuIpcGetMemHandle() {}
    cuIpcOpenMemHandle_v2() {}
    cuIpcCloseMemHandle() {}
    cuMemsetD8Async(to: *mut u8, byte: u8, count: usize) { to.write_bytes(byte, count) }
    cuMemAlloc_v2(out: *mut *mut u32, bytes: usize) { *out = vec![0u32; bytes / 4].leak().as_mut_ptr() }
    cuMemFree_v2() {}
    cuMemsetD32Async(to: *mut u32, word: u32, count: usize) { std::slice::from_raw_parts_mut(to, count).fill(word) }
    cuMemcpyHtoDAsync_v2(to: *mut u8, from: *const u8, bytes: usize) { to.copy_from(from, bytes) }
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: *const u8, bytes: usize) { to.copy_from(from, bytes) }

    ncclGetVersion(out: *mut i32) { *out = variable("STAND_IN_NCCL").parse().unwrap_or(22809) }
    ncclGetUniqueId(out: *mut UniqueId) {
        std::fs::write(file(format!("made-id-{}", std::process::id())), []).unwrap();
        let name = std::env::var("NCCL_COMM_ID").unwrap_or(std::process::id().to_string());
        *out = UniqueId(format!("{name:_<128}").into_bytes().try_into().unwrap());
    }
    ncclCommInitRank(_out: usize, world: i32, id: UniqueId, rank: i32) {
        let variables = std::env::vars().filter(|(name, _)| name.starts_with("NCCL_"));
        let lines: String = variables.map(|(name, value)| format!("{name}={value}\n")).collect();
        std::fs::write(file(format!("variables-{rank}")), lines).unwrap();
        if variable("NCCL_DEBUG") == "INFO" {
            std::fs::write(variable("NCCL_DEBUG_FILE"), format!("rank {rank}: Using network Stand-in\n")).unwrap();
        }
        JOINED.set((rank as usize, world as usize, String::from_utf8_lossy(&id.0).into())).unwrap();
        gather(&[]);
    }
    ncclCommSplit() { gather(&[]); }
    ncclAllGather(from: *const u8, to: *mut u8, words: usize) {
        let all = gather(std::slice::from_raw_parts(from, 4 * words));
        to.copy_from(all.as_ptr(), all.len());
    }
    ncclCommGetAsyncError(_communicator: usize, out: *mut i32) { *out = 0 }
    ncclCommDestroy() {}
    ncclGroupStart() { std::process::abort() }
    ncclGroupEnd() { std::process::abort() }
    ncclAllReduce() { STUCK.store(true, Ordering::SeqCst) }
    ncclReduceScatter() { std::process::abort() }
    ncclReduce() { std::process::abort() }
    ncclSend() { std::process::abort() }
    ncclRecv() { std::process::abort() }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString() -> *const c_char {
    c"an error".as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError() -> *const c_char {
    c"the stand-in is waiting".as_ptr()
}
