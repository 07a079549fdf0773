//! Starts this executable again as rank processes, with the variables that they need, and supervises them.

use super::failure::{ERROR_FILE, first_reported};
use super::local_rendezvous::shared_folder;
use super::{HARDWARE_QUEUES, Job, RankEnv, nccl_variables, rank_env, signals};
use crate::cuda::nccl;
use crate::cuda::topology::host_name;
use crate::error::error;
use crate::{Error, ErrorKind, Result};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// A rank whose process is stopped is killed this long after the timeout. By then the ranks that wait for it have
/// reported what they were waiting in.
const GRACE: Duration = Duration::from_secs(4);

/// Starts a process for each rank of a job on `gpus` GPUs of this host. It returns when all have succeeded, or as soon
/// as one fails.
pub(super) fn run(job: &Job, gpus: usize) -> Result<()> {
    // Containers that share /dev/shm may have the same process ids.
    let job_id = format!("{} {:?}", std::process::id(), std::time::SystemTime::now());
    let children = Children::start(job, 0..job.world, |command, rank| {
        command.env(rank_env::RANK, rank.to_string()).env(rank_env::WORLD_SIZE, job.world.to_string());
        command.env(rank_env::PARENT, &job_id).env_remove(HARDWARE_QUEUES).env_remove(nccl::COMM_ID);
        command.stdin(Stdio::null());
        if gpus < job.world {
            set_own_host_id(command, rank);
            keep_to_loopback(command);
        }
    });
    children?.supervise(job.timeout)
}

/// Runs a launcher's rank in a child of its process, which has the variables that NCCL needs.
pub(super) fn restart(job: &Job, rank_env: &RankEnv, needs_host_id: bool) -> Result<()> {
    let children = Children::start(job, [rank_env.rank], |command, rank| {
        command.env(rank_env::RESTARTED, &rank_env.host_key);
        if needs_host_id {
            set_own_host_id(command, rank);
            if rank_env.address.is_none() {
                keep_to_loopback(command);
            }
        }
    });
    children?.supervise(job.timeout)
}

/// NCCL refuses two ranks on one GPU unless it takes them for different hosts.
fn set_own_host_id(command: &mut Command, rank: usize) {
    command.env(nccl::HOST_ID, format!("{}-rank-{rank}", host_name()));
}

/// Keeps ranks of one host, which NCCL takes for several, off the network.
fn keep_to_loopback(command: &mut Command) {
    command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
}

/// Lets a command's process inherit an open file, and sets `variable` to a path that opens it there. A file that has
/// no name cannot be left behind.
fn pass_file(command: &mut Command, variable: &str, file: &File) -> io::Result<()> {
    let file = file.try_clone()?;
    command.env(variable, format!("/proc/self/fd/{}", file.as_raw_fd()));
    // SAFETY: `fcntl` is safe between fork and exec.
    unsafe {
        command.pre_exec(move || match libc::fcntl(file.as_raw_fd(), libc::F_SETFD, 0) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        });
    }
    Ok(())
}

/// Rank processes. Dropping it leaves none running.
struct Children {
    /// Each process with its rank.
    processes: Vec<(usize, Child)>,
    /// Where they write their errors, if the job forwards them.
    errors: Option<File>,
}

impl Children {
    fn start(
        job: &Job,
        ranks: impl IntoIterator<Item = usize>,
        configure: impl Fn(&mut Command, usize),
    ) -> Result<Self> {
        let start = || {
            let errors = job.forwards_errors.then(|| tempfile::tempfile_in(shared_folder())).transpose()?;
            let mut children = Self { processes: Vec::new(), errors };
            for rank in ranks {
                let mut command = Command::new(std::env::current_exe()?);
                configure(command.args(&job.arguments).env_remove(ERROR_FILE).envs(nccl_variables()), rank);
                if let Some(errors) = &children.errors {
                    pass_file(&mut command, ERROR_FILE, errors)?;
                }
                if job.keeps_nccl_log {
                    command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "INIT,NET");
                    pass_file(&mut command, nccl::LOG_FILE, &tempfile::tempfile()?)?;
                }
                signals::hold_requests(end_with_parent(&mut command));
                children.processes.push((rank, command.spawn()?));
            }
            io::Result::Ok(children)
        };
        start().map_err(|cause| error!(Failed, "the rank processes cannot be started: {cause}"))
    }

    /// Waits for them all, passes a request to stop on to them, and gives up at the first that fails.
    fn supervise(mut self, timeout: Duration) -> Result<()> {
        let mut passed_on = false;
        let mut last_seen_running = vec![Instant::now(); self.processes.len()];
        loop {
            let mut running = false;
            let pass_on = !passed_on && signals::stop_requested();
            passed_on |= pass_on;
            for ((rank, child), last_seen_running) in self.processes.iter_mut().zip(&mut last_seen_running) {
                let status = child.try_wait();
                let status =
                    status.map_err(|cause| error!(Failed, "rank {rank} cannot be waited for: {cause}"))?;
                if let Some(status) = status {
                    // A rank's program may handle its error and still exit with 0.
                    if let Some(error) = self.errors.as_ref().and_then(first_reported) {
                        return Err(error);
                    }
                    if status.success() {
                        continue;
                    }
                    let kind = if status.code() == Some(2) { ErrorKind::Input } else { ErrorKind::Failed };
                    return Err(Error::new(kind, format!("rank {rank} ended with {status}")));
                }
                running = true;
                if pass_on {
                    signals::pass_on(child);
                }
                if process_state(child.id()) != ProcessState::Stopped {
                    *last_seen_running = Instant::now();
                } else if last_seen_running.elapsed() > timeout + GRACE {
                    return Err(error!(Timeout, "rank {rank}'s process was stopped for over {timeout:?}"));
                }
            }
            if !running {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.processes.iter_mut().for_each(|(_, child)| drop(child.kill()));
        self.processes.iter_mut().for_each(|(_, child)| drop(child.wait()));
    }
}

/// Has a command's process killed when the thread that starts it ends, however that happens.
pub fn end_with_parent(command: &mut Command) -> &mut Command {
    let parent = std::process::id() as libc::pid_t;
    // SAFETY: all three calls are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            if libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) != 0 {
                return Err(io::Error::last_os_error());
            }
            if libc::getppid() != parent {
                libc::_exit(1);
            }
            Ok(())
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ProcessState {
    Running,
    Stopped,
    Ended,
}

pub(super) fn process_state(pid: u32) -> ProcessState {
    let Ok(stat) = std::fs::read_to_string(format!("/proc/{pid}/stat")) else { return ProcessState::Ended };
    match stat.rsplit_once(") ").and_then(|(_, fields)| fields.chars().next()) {
        Some('T') => ProcessState::Stopped,
        Some('Z' | 'X') => ProcessState::Ended,
        _ => ProcessState::Running,
    }
}
