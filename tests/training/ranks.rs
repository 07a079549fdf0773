//! Starting ranks from a test, in this process or through the `runtime` command.

use std::io::Read;
use std::os::fd::{FromRawFd, OwnedFd};
use std::process::Command;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use warpweave::backend::Rank;
use warpweave::launch::{Backend, Job};
use warpweave::program::DType;
use warpweave::tools::presets::Settings;
use warpweave::tools::presets::{Mode, Preset};

/// Turns each function that takes a `Backend` into three tests: on the CPU, over peer memory and over NCCL.
macro_rules! everywhere {
    ($($name:ident),* $(,)?) => {
        mod cpu { $(#[test] fn $name() { super::$name(warpweave::launch::Backend::Cpu) })* }
        everywhere!(@gpu peer, crate::ranks::PEER, $($name)*);
        everywhere!(@gpu nccl, crate::ranks::NCCL, $($name)*);
    };
    (@gpu $module:ident, $backend:expr, $($name:ident)*) => {
        mod $module { $(#[test] #[ignore = "needs a GPU"] fn $name() { super::$name($backend) })* }
    };
}

pub const PEER: Backend = Backend::SharedGpu;
pub const NCCL: Backend = Backend::Processes { gpus: 1, over_nccl: true };
/// Peer memory between processes.
pub const IPC: Backend = Backend::Processes { gpus: 1, over_nccl: false };

/// Locks the GPU unless the backend is the CPU, so that only one test of this process uses it at a time.
pub fn turn(backend: Backend) -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    (backend != Backend::Cpu).then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner))
}

/// A job whose rank processes run this test again. So a test may run only one such job.
pub fn job(backend: Backend, world: usize) -> Job {
    let test = std::thread::current().name().unwrap().to_owned();
    let arguments = [&test, "--exact", "--include-ignored", "--nocapture", "--quiet"].map(Into::into).into();
    // With `NCCL` the fused operations run in pieces over NCCL. `IPC` covers the single kernel over peer memory.
    Job { arguments, peer_memory: backend != NCCL, ..Job::new(backend, world, Duration::from_secs(40)) }
}

pub fn on_ranks(backend: Backend, world: usize, body: impl Fn(&dyn Rank) -> warpweave::Result<()> + Sync) {
    let _turn = turn(backend);
    job(backend, world).run(body).unwrap();
}

/// The `runtime` command: the one beside this test in a bundle, or else Cargo's.
pub fn runtime(arguments: &str) -> Command {
    let bundled = std::env::current_exe().unwrap().with_file_name("runtime");
    let mut command =
        Command::new(if bundled.exists() { bundled } else { env!("CARGO_BIN_EXE_runtime").into() });
    command.args(arguments.split_whitespace());
    command
}

pub fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn is_refused(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(2) && message.contains(cause),
        "{command:?}: {}: {message}",
        output.status
    );
    assert!(output.stdout.is_empty(), "{command:?} started");
}

/// What a command that succeeds writes to a terminal. `attach` makes the terminal one of its outputs.
pub fn shown_on_a_terminal(
    mut command: Command,
    attach: fn(&mut Command, OwnedFd) -> &mut Command,
) -> String {
    let mut ours = 0;
    let mut theirs = 0;
    // SAFETY: it opens two descriptors, which nothing else owns.
    let [ours, theirs] = unsafe {
        assert_eq!(libc::openpty(&raw mut ours, &raw mut theirs, null_mut(), null(), null()), 0);
        [ours, theirs].map(|raw| OwnedFd::from_raw_fd(raw).try_clone().unwrap())
    };
    succeeds(attach(command.env("TERM", "xterm").env_remove("NO_COLOR"), theirs));
    // This closes the terminal's other end, after which reading ends with an error.
    drop(command);
    let mut shown = Vec::new();
    let _ = std::fs::File::from(ours).read_to_end(&mut shown);
    String::from_utf8_lossy(&shown).into()
}

/// The flags that ask for a backend.
pub fn flags(backend: Backend) -> String {
    if backend == Backend::Cpu {
        "--device cpu".into()
    } else {
        format!("--device cuda --transport {}", backend.transport())
    }
}

/// A preset as the recorded runs had it.
pub fn settings(mode: Mode, batch: u64, microbatches: u64) -> Settings {
    let preset = Preset { mode, batch, d_model: 512, hidden: 1024, microbatches, dtype: DType::F32 };
    Settings { preset, warmup: 3, cycles: 6, profile: false, timeline: false, export: true }
}
