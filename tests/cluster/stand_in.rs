//! Enough of the CUDA driver and NCCL for ranks to start, meet and leave with no GPU. It runs no kernel.
//! `processes.rs` builds it as a shared library.
//!
//! Its GPUs are those in `CUDA_VISIBLE_DEVICES`, device memory is the heap, and collectives go through files in
//! `STAND_IN_FOLDER`. Each rank leaves there the variables that NCCL would have read. An all-reduce never ends.
//! It keeps CUDA's rule that shared memory is unmapped before it is freed, and NCCL's rule for choosing an interface.

#![allow(non_snake_case)]

#[path = "stand_in_network.rs"]
mod network;

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// The rank, the number of ranks, and the id that it joined with.
static JOINED: OnceLock<(usize, usize, String)> = OnceLock::new();
/// Whether an all-reduce has been started.
static STUCK: AtomicBool = AtomicBool::new(false);
static WARNING: OnceLock<&CStr> = OnceLock::new();
const CUDA_ERROR_NOT_READY: i32 = 600;
const NCCL_SYSTEM_ERROR: i32 = 2;
const NCCL_IN_PROGRESS: i32 = 7;

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn gpus() -> Vec<u8> {
    variable("CUDA_VISIBLE_DEVICES").split(',').filter_map(|gpu| gpu.parse().ok()).collect()
}

fn file(name: String) -> PathBuf {
    PathBuf::from(variable("STAND_IN_FOLDER")).join(name)
}

/// A UUID made of the GPU's number and the last byte of the host's name, so that two hosts' GPUs differ.
fn uuid(gpu: u8) -> [u8; 16] {
    let mut uuid = [gpu; 16];
    uuid[15] = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim().bytes().last().unwrap_or(0);
    uuid
}

/// The IPC handle of an allocation of this process. It names a folder that has a file for each mapping.
fn handle(address: usize) -> String {
    format!("{:_<64}", format!("mappings-{}-{address}", std::process::id()))
}

fn fail(warning: &'static CStr) -> i32 {
    WARNING.get_or_init(|| warning);
    NCCL_SYSTEM_ERROR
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

/// Exports C functions that return 0 for success, unless their body returns an error code.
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

#[repr(C)]
pub struct IpcHandle([u8; 64]);

export! {
    cuInit() {}
    cuDriverGetVersion(out: *mut i32) { *out = variable("STAND_IN_CUDA").parse().unwrap_or(13000) }
    cuDeviceGetCount(out: *mut i32) { *out = gpus().len() as i32 }
    cuDeviceGet(out: *mut i32, ordinal: i32) { *out = ordinal }
    cuDeviceGetName(out: *mut u8) { out.copy_from(b"Stand-in\0".as_ptr(), 9) }
    cuDeviceGetAttribute(out: *mut i32, which: i32) { *out = match which { 16 => variable("STAND_IN_SMS").parse().unwrap_or(8), 75 => 9, _ => 0 } }
    cuDeviceTotalMem_v2(out: *mut usize) { *out = 80 << 30 }
    cuDeviceGetUuid_v2(out: *mut [u8; 16], device: i32) { *out = uuid(gpus()[device as usize]) }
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
    cuStreamBeginCapture_v2() {}
    cuStreamEndCapture() {}
    cuGraphInstantiateWithFlags(_out: usize, _graph: usize, flags: u64) { println!("a graph with flags {flags}") }
    cuGraphUpload() {}
    cuGraphExecDestroy() {}
    cuIpcGetMemHandle(out: *mut IpcHandle, address: usize) {
        std::fs::create_dir(file(handle(address))).unwrap();
        *out = IpcHandle(handle(address).into_bytes().try_into().unwrap());
    }
    cuIpcOpenMemHandle_v2(out: *mut *mut PathBuf, handle: IpcHandle) {
        let mapping = file(String::from_utf8_lossy(&handle.0).into()).join(std::process::id().to_string());
        std::fs::write(&mapping, []).unwrap();
        *out = Box::into_raw(Box::new(mapping));
    }
    cuIpcCloseMemHandle(mapping: *mut PathBuf) {
        std::thread::sleep(std::time::Duration::from_millis(variable("STAND_IN_UNMAP_MS").parse().unwrap_or(0)));
        std::fs::remove_file(&*mapping).unwrap();
    }
    cuMemHostAlloc(out: *mut *mut u64, bytes: usize) { *out = vec![0u64; bytes / 8].leak().as_mut_ptr() }
    cuMemFreeHost() {}
    cuMemsetD8Async(to: *mut u8, byte: u8, count: usize) { to.write_bytes(byte, count) }
    cuMemAlloc_v2(out: *mut *mut u32, bytes: usize) { *out = vec![0u32; bytes / 4].leak().as_mut_ptr() }
    cuMemFree_v2(address: usize) {
        if let Ok(mappings) = std::fs::read_dir(file(handle(address))) {
            println!("freed a window with {} mappings", mappings.count());
        }
    }
    cuMemsetD32Async(to: *mut u32, word: u32, count: usize) { std::slice::from_raw_parts_mut(to, count).fill(word) }
    cuMemcpyHtoDAsync_v2(to: *mut u8, from: *const u8, bytes: usize) { to.copy_from(from, bytes) }
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: *const u8, bytes: usize) { to.copy_from(from, bytes) }

    ncclGetVersion(out: *mut i32) { *out = variable("STAND_IN_NCCL").parse().unwrap_or(22809) }
    ncclGetUniqueId(out: *mut UniqueId) {
        std::fs::write(file(format!("made-id-{}", std::process::id())), []).unwrap();
        let name = match network::new_id() { Ok(name) => name, Err(warning) => return fail(warning) };
        *out = UniqueId(format!("{name:_<128}").into_bytes().try_into().unwrap());
    }
    ncclCommInitRankConfig(_out: usize, world: i32, id: UniqueId, rank: i32, config: *const [u32; 8]) {
        // The first words of `ncclConfig_t`. NCCL ignores the last three if the version is before 2.17.
        let [size, 0, 0xcafe_beef, 21700..=u32::MAX, 1, _cluster_size, _min_ctas, max_ctas] = *config else {
            return fail(c"ncclConfig_t argument not initialized via NCCL_CONFIG_INITIALIZER");
        };
        assert!(size >= 40);
        if variable("NCCL_COMM_BLOCKING") == "0" {
            return NCCL_IN_PROGRESS;
        }
        std::fs::write(file(format!("max-ctas-{rank}")), max_ctas.to_string()).unwrap();
        let id = String::from_utf8_lossy(&id.0);
        if let Err(warning) = network::reach_root(id.trim_end_matches('_')) {
            return fail(warning);
        }
        let variables = std::env::vars().filter(|(name, _)| name.starts_with("NCCL_"));
        let lines: String = variables.map(|(name, value)| format!("{name}={value}\n")).collect();
        std::fs::write(file(format!("variables-{rank}")), lines).unwrap();
        if variable("NCCL_DEBUG") == "INFO" {
            std::fs::write(variable("NCCL_DEBUG_FILE"), format!("rank {rank}: Using network Stand-in\n")).unwrap();
        }
        JOINED.set((rank as usize, world as usize, id.into())).unwrap();
        gather(&[]);
    }
    ncclCommSplit(_parent: usize, _colour: i32, _key: i32, _out: usize, config: usize) {
        assert_eq!(config, 0, "only a null configuration inherits the parent's");
        gather(&[]);
    }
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
    WARNING.get().unwrap_or(&c"the stand-in is waiting").as_ptr()
}
