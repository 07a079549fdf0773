//! Starting processes from a test, and watching them end.

use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use tempfile::{NamedTempFile, TempDir};

/// The time limit for something that should take only a moment. It is long because the machine may be busy.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// The port of step 0 of Slurm's job 0. Each later step has the next.
const FIRST_PORT: u16 = 10_000;
const ROLE: &str = "WARPWEAVE_TEST_ROLE";

/// A command that runs the current test again in a new process, where [`role`] returns `role`.
pub fn rerun_as(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(std::thread::current().name().unwrap());
    command.args(["--exact", "--include-ignored", "--nocapture", "--quiet"]).env(ROLE, role);
    command
}

/// Puts a launcher and its arguments in front of a command.
pub fn under(launcher: &[&str], command: &Command) -> Command {
    let mut outer = Command::new(launcher[0]);
    outer.args(&launcher[1..]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => outer.env(name, value),
            None => outer.env_remove(name),
        };
    }
    outer
}

/// The role that [`rerun_as`] gave this process. It is `None` in the original test process.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// A process whose output is kept, and that ends with the test.
pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || File::options().append(true).open(output.path()).unwrap();
        warpweave::launch::end_with_parent(command).stdin(Stdio::null()).stdout(file()).stderr(file());
        Self { child: command.spawn().unwrap_or_else(|cause| panic!("{command:?}: {cause}")), output }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its output so far, joined into one line, because `bundle/test` prints only the first lines of a failure.
    pub fn output(&self) -> String {
        let text = std::fs::read(self.output.path()).unwrap();
        String::from_utf8_lossy(&text).lines().filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" | ")
    }

    #[track_caller]
    pub fn wait_for_output(&self, part: &str) {
        eventually(PATIENCE, || self.output().contains(part) || state(self.id()) == 'Z');
        assert!(self.output().contains(part), "no {part:?} in: {}", self.output());
    }

    #[track_caller]
    pub fn status(&mut self, limit: Duration) -> ExitStatus {
        let ended = eventually(limit, || self.child.try_wait().unwrap().is_some());
        assert!(ended, "it still runs after {limit:?}: {}", self.output());
        self.child.wait().unwrap()
    }

    /// Waits for it to exit, checks its exit code and that its output has all `parts`, and returns the output.
    #[track_caller]
    pub fn ends(&mut self, limit: Duration, code: i32, parts: &[&str]) -> String {
        let status = self.status(limit);
        let output = self.output();
        assert!(
            status.code() == Some(code) && parts.iter().all(|part| output.contains(part)),
            "{status}, and not {code} with {parts:?}: {output}"
        );
        output
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub fn eventually(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

pub fn send(signal: i32, process: u32) {
    // SAFETY: it only sends a signal, to a process that the test started.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

/// A process's state as `ps` gives it, or `Z` if it is gone.
pub fn state(process: u32) -> char {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").and_then(|(_, rest)| rest.chars().next()).unwrap_or('Z')
}

/// A job's own folder and port, and the variables that a launcher would give its ranks.
pub struct JobEnv(pub TempDir, u16);

impl JobEnv {
    /// Picks a port that is free, and that no other `JobEnv` of this process has.
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let next = || (std::process::id() % 190 * 100 + NEXT.fetch_add(1, Ordering::SeqCst)) % 19_000;
        let mut ports = std::iter::repeat_with(|| FIRST_PORT + next() as u16).take(100);
        let port = ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
        Self(tempfile::tempdir().unwrap(), port.expect("no port is free"))
    }

    /// Where rank 0 of [`Self::node`] listens.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.1)
    }

    /// Sets a rank's variables as torchrun would on one host.
    pub fn torchrun<'a>(&self, command: &'a mut Command, rank: usize, world: usize) -> &'a mut Command {
        command.env_remove(warpweave::launch::HARDWARE_QUEUES);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", world.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", self.1.to_string())
    }

    /// Sets a rank's variables as srun would with a task on each node. The nodes are loopback addresses, and rank 0
    /// listens at [`Self::address`].
    pub fn node<'a>(&self, command: &'a mut Command, rank: usize, world: usize) -> &'a mut Command {
        command.env("SLURM_JOB_ID", "0").env("SLURM_STEP_ID", (self.1 - FIRST_PORT).to_string());
        command.env("SLURM_LOCALID", "0");
        command.env("SLURM_PROCID", rank.to_string()).env("SLURM_NODEID", rank.to_string());
        command.env("SLURM_STEP_NUM_TASKS", world.to_string());
        command.env("SLURM_STEP_TASKS_PER_NODE", format!("1(x{world})"));
        command.env("SLURM_STEP_NODELIST", format!("127.0.0.[1-{world}]"))
    }

    /// Gives a command the stand-in for the driver and NCCL, with these GPUs.
    pub fn stand_in(&self, mut command: Command, gpus: &str) -> Command {
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"NCCL_"))
        {
            command.env_remove(name);
        }
        command.env("LD_LIBRARY_PATH", STAND_IN.parent().unwrap()).env("WARPWEAVE_NCCL", &*STAND_IN);
        command.env("CUDA_VISIBLE_DEVICES", gpus).env("STAND_IN_FOLDER", self.0.path());
        command
    }

    /// How many processes asked the stand-in for NCCL to make an id.
    pub fn ids_made(&self) -> usize {
        let files = std::fs::read_dir(self.0.path()).unwrap();
        files
            .filter(|file| file.as_ref().unwrap().file_name().to_string_lossy().starts_with("made-id-"))
            .count()
    }

    /// The variables that the stand-in for NCCL found on a rank.
    pub fn variables(&self, rank: usize) -> String {
        std::fs::read_to_string(self.0.path().join(format!("variables-{rank}"))).unwrap()
    }
}

/// The path of `stand_in.rs`, built as a shared library that mocks the driver and NCCL.
pub static STAND_IN: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
    std::fs::create_dir_all(&folder).unwrap();
    let scratch = tempfile::tempdir_in(&folder).unwrap();
    let built = scratch.path().join("built.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/stand_in.rs");
    let mut rustc = Command::new("rustc");
    crate::ranks::succeeds(rustc.args(["--edition=2024", "--crate-type=cdylib", source, "-o"]).arg(&built));
    std::fs::rename(built, folder.join("libcuda.so")).unwrap();
    folder.join("libcuda.so")
});
