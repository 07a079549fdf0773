//! NCCL, loaded at run time. Its calls may block for ever, so callers keep a [`super::Watchdog`] on them.

use super::libraries::{Wanted, functions};
use super::stream::Stream;
use crate::error::{error, require};
use crate::program::{Collective, DType, Group, Mat, Operation};
use crate::{Error, Result};
use cudarc::driver::sys::CUstream;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

type RawComm = *mut c_void;

/// NCCL's variable for an address at which it does its own rendezvous.
pub const COMM_ID: &str = "NCCL_COMM_ID";
/// NCCL's variable for the name by which it tells hosts apart.
pub const HOST_ID: &str = "NCCL_HOSTID";
/// NCCL's variable for the file that its log goes to.
pub const LOG_FILE: &str = "NCCL_DEBUG_FILE";
/// NCCL's variable that, at 0, makes its calls return before they have ended. It overrides what a caller asks for.
pub const BLOCKING: &str = "NCCL_COMM_BLOCKING";
/// NCCL's variable that, unless it is 0, has it register the allocations that a captured collective uses.
pub const GRAPH_REGISTER: &str = "NCCL_GRAPH_REGISTER";

/// What all ranks of a new communicator must be given.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as NCCL 2.17 has it. Later releases read its size and version, and take defaults for their new fields.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
}

impl Config {
    /// A configuration that limits NCCL's kernels to `sms` blocks. Each block takes an SM.
    fn within(sms: u32) -> Self {
        const UNDEFINED: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21700,
            blocking: 1,
            // On Hopper, NCCL's default is clusters of four blocks, which need four free SMs in one processing cluster
            // (GPC). Our GEMMs take SMs in pairs, and so leave them free in pairs.
            cga_cluster_size: 2,
            min_ctas: UNDEFINED,
            max_ctas: sms as c_int,
            net_name: null(),
        }
    }
}

/// The SMs that NCCL's kernels take when [`NcclComm::join`] was given `sms`. The user's variables override that number.
pub(super) fn sms_taken(sms: u32) -> u32 {
    let number = |name| std::env::var(name).ok()?.trim().parse().ok().filter(|&number: &u32| number > 0);
    number("NCCL_MAX_CTAS").unwrap_or(sms).max(number("NCCL_MIN_NCHANNELS").unwrap_or(0))
}

const IN_PROGRESS: c_int = 7;
const SUM: c_int = 0;
const NO_COLOUR: c_int = -1;

functions! {
    /// Device pointers are passed as `u64`.
    struct NcclApi {
        fn ncclGetVersion(*mut c_int) -> c_int;
        fn ncclGetErrorString(c_int) -> *const c_char;
        fn ncclGetLastError(RawComm) -> *const c_char;
        fn ncclGetUniqueId(*mut UniqueId) -> c_int;
        fn ncclCommInitRankConfig(*mut RawComm, c_int, UniqueId, c_int, *mut Config) -> c_int;
        fn ncclCommSplit(RawComm, c_int, c_int, *mut RawComm, *mut c_void) -> c_int;
        fn ncclCommGetAsyncError(RawComm, *mut c_int) -> c_int;
        fn ncclCommDestroy(RawComm) -> c_int;
        fn ncclGroupStart() -> c_int;
        fn ncclGroupEnd() -> c_int;
        fn ncclAllReduce(u64, u64, usize, c_int, c_int, RawComm, CUstream) -> c_int;
        fn ncclAllGather(u64, u64, usize, c_int, RawComm, CUstream) -> c_int;
        fn ncclReduceScatter(u64, u64, usize, c_int, c_int, RawComm, CUstream) -> c_int;
        fn ncclReduce(u64, u64, usize, c_int, c_int, c_int, RawComm, CUstream) -> c_int;
        fn ncclSend(u64, usize, c_int, c_int, RawComm, CUstream) -> c_int;
        fn ncclRecv(u64, usize, c_int, c_int, RawComm, CUstream) -> c_int;
    }
}

static API: OnceLock<Result<NcclApi>> = OnceLock::new();

fn api() -> Result<&'static NcclApi> {
    const NCCL: Wanted = Wanted {
        name: "NCCL",
        setting: "WARPWEAVE_NCCL",
        files: &["libnccl.so.2"],
        wheel_folders: &["nccl/lib"],
        wheel_for_cuda_12: "nvidia-nccl-cu12",
        wheel_for_cuda_13: "nvidia-nccl-cu13",
    };
    API.get_or_init(|| NcclApi::bind(&NCCL)).as_ref().map_err(Clone::clone)
}

/// Calls NCCL, inside `unsafe`, and names the call if it fails.
macro_rules! nccl {
    ($name:ident($($argument:expr),*)) => { api().and_then(|api| api.check(stringify!($name), (api.$name)($($argument),*))) };
}

impl NcclApi {
    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        require!(
            status != IN_PROGRESS,
            "{call} returned before it had ended, because {BLOCKING} is 0 in the environment or in nccl.conf: \
             start this program with {BLOCKING}=1"
        );
        // SAFETY: it returns a static string.
        let text = unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) }.to_string_lossy();
        Err(error!(Failed, "{call} failed: {text}; {}", last_message()))
    }
}

/// How [`last_message`] begins.
const LAST_MESSAGE: &str = "NCCL's last message";

/// Whether an error is one that NCCL gave.
pub(crate) fn is_from_nccl(error: &Error) -> bool {
    error.to_string().contains(LAST_MESSAGE)
}

/// The last warning that NCCL gave in this process, on any thread.
pub(crate) fn last_message() -> String {
    // SAFETY: it returns a static string, which is kept for the process and not for a communicator.
    let read =
        |api: &NcclApi| unsafe { CStr::from_ptr((api.ncclGetLastError)(null_mut())) }.to_string_lossy();
    let text = API.get().and_then(|api| api.as_ref().ok()).map(read).unwrap_or_default();
    format!("{LAST_MESSAGE}: {}", if text.is_empty() { "none" } else { text.trim() })
}

/// The file that NCCL was loaded from.
pub fn path() -> Result<String> {
    let function = api()?.ncclGetVersion as *const c_void;
    // SAFETY: `dladdr` fills plain data, and its name lives as long as the library.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(function, &raw mut found) == 0 {
            return Err(error!(Failed, "the loader does not know NCCL's file"));
        }
        Ok(CStr::from_ptr(found.dli_fname).to_string_lossy().into())
    }
}

/// Loads NCCL and returns its version, such as `2.28.9`.
pub fn version() -> Result<String> {
    let mut code = 0;
    // SAFETY: it writes one integer.
    unsafe { nccl!(ncclGetVersion(&raw mut code))? };
    Ok(format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100))
}

fn datatype(dtype: DType) -> c_int {
    match dtype {
        DType::Fp8 => unreachable!("a collective's checks refuse FP8"),
        DType::U32 => 3,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::Bf16 => 9,
    }
}

fn count(mat: &Mat) -> usize {
    (mat.rows * mat.cols) as usize
}

impl UniqueId {
    /// Makes an id, which holds an address at which NCCL now listens in this process. Where [`COMM_ID`] is set, it
    /// holds that address instead.
    pub fn new() -> Result<Self> {
        let mut id = Self([0; 128]);
        // SAFETY: it writes to a local of the right type.
        unsafe { nccl!(ncclGetUniqueId(&raw mut id))? };
        Ok(id)
    }
}

/// An NCCL communicator. Dropping it does nothing, because destroying one that has failed may hang.
pub struct NcclComm(RawComm);

// SAFETY: it may move between threads, and is used by one at a time.
unsafe impl Send for NcclComm {}

impl NcclComm {
    /// Joins the ranks that have the same id, on this thread's GPU. Its kernels, and those of the communicators that
    /// are split off it, take at most `sms` SMs.
    pub fn join(id: UniqueId, rank: usize, world: usize, sms: u32) -> Result<Self> {
        let mut handle = null_mut();
        let mut config = Config::within(sms);
        // SAFETY: both pointers are to locals of the right types, and NCCL copies the configuration.
        unsafe {
            nccl!(ncclCommInitRankConfig(
                &raw mut handle,
                world as c_int,
                id,
                rank as c_int,
                &raw mut config
            ))?
        };
        Ok(Self(handle))
    }

    fn split_by(&self, colour: c_int, key: c_int) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the handle is live, and a null configuration inherits the parent's.
        unsafe { nccl!(ncclCommSplit(self.0, colour, key, &raw mut handle, null_mut()))? };
        Ok(Self(handle))
    }

    /// Splits off a group's communicator. Every rank of the world calls it, each for its own group.
    pub fn split(&self, group: Group) -> Result<Self> {
        self.split_by(group.index() as c_int, group.me as c_int)
    }

    /// Returns once every rank has called it. A split that nobody joins is one exchange over sockets, and no kernel.
    pub fn barrier(&self) -> Result<()> {
        self.split_by(NO_COLOUR, 0).map(drop)
    }

    /// Reports an error that NCCL's own threads have met.
    pub fn check(&self) -> Result<()> {
        let mut status = 0;
        // SAFETY: the handle is live.
        unsafe { nccl!(ncclCommGetAsyncError(self.0, &raw mut status))? };
        api()?.check("a collective", status)
    }

    /// Destroys the communicator. Any graphs that captured its collectives must have been destroyed first.
    pub fn destroy(self) -> Result<()> {
        // SAFETY: the handle is live, and is not used again.
        unsafe { nccl!(ncclCommDestroy(self.0)) }
    }

    /// Enqueues a collective of this communicator's group.
    ///
    /// # Safety
    /// Its matrices must be device memory that stays alive until it has run.
    pub unsafe fn enqueue(&self, collective: &Collective<Mat>, stream: &Stream) -> Result<()> {
        let handle = self.0;
        let stream = stream.raw();
        let equal = |counts: &[u64]| counts.iter().all(|&count| count == counts[0]);
        // SAFETY: passed on to the caller. A group that is started is ended on every path.
        unsafe {
            match &collective.operation {
                Operation::AllReduce { input: i, out } => {
                    nccl!(ncclAllReduce(
                        i.address,
                        out.address,
                        count(i),
                        datatype(i.dtype),
                        SUM,
                        handle,
                        stream
                    ))
                }
                Operation::AllGather { input: i, out, counts } if equal(counts) => {
                    nccl!(ncclAllGather(i.address, out.address, count(i), datatype(i.dtype), handle, stream))
                }
                Operation::ReduceScatter { input: i, out, counts } if equal(counts) => {
                    nccl!(ncclReduceScatter(
                        i.address,
                        out.address,
                        count(out),
                        datatype(i.dtype),
                        SUM,
                        handle,
                        stream
                    ))
                }
                _ => {
                    nccl!(ncclGroupStart())?;
                    let enqueued = self.enqueue_messages(collective, stream);
                    enqueued.and(nccl!(ncclGroupEnd()))
                }
            }
        }
    }

    /// Enqueues what NCCL has no single call for (exchanges, and uneven gathers and scatters) as sends, receives and
    /// reduces. The caller has started an NCCL group.
    unsafe fn enqueue_messages(&self, collective: &Collective<Mat>, stream: CUstream) -> Result<()> {
        let (sends, receives) = collective.messages();
        let sides =
            sends.iter().map(|send| (send, true)).chain(receives.iter().map(|receive| (receive, false)));
        for (transfer, sending) in sides.filter(|(transfer, _)| transfer.bytes() > 0) {
            require!(transfer.rows.is_none(), "NCCL cannot pick rows by an index");
            let data = transfer.data;
            let peer = transfer.member as c_int;
            let address = data.address;
            let count = count(&data);
            let dtype = datatype(data.dtype);
            // SAFETY: the caller of `enqueue` keeps the matrices alive on the device.
            unsafe {
                match (collective.sums(), sending) {
                    (true, true) => nccl!(ncclReduce(
                        address,
                        receives[0].data.address,
                        count,
                        dtype,
                        SUM,
                        peer,
                        self.0,
                        stream
                    ))?,
                    // In a sum, the `ncclReduce` whose root is this rank already receives the result.
                    (true, false) => {}
                    (false, true) => nccl!(ncclSend(address, count, dtype, peer, self.0, stream))?,
                    (false, false) => nccl!(ncclRecv(address, count, dtype, peer, self.0, stream))?,
                }
            }
        }
        Ok(())
    }
}
