//! Where no launcher has started the rank processes, this one starts its executable once for each and watches them.

use super::{Job, rank_env, signals};
use crate::error::error;
use crate::{Error, ErrorKind, Result};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// A stopped rank is ended this long after the timeout, by when those that wait for it have said where they are.
const GRACE: Duration = Duration::from_secs(4);

/// The rank processes. Dropping it leaves none running.
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| drop(child.kill()));
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}

/// Has a command's process killed when the thread that starts it ends, however that happens.
pub fn end_with_parent(command: &mut Command) -> &mut Command {
    let parent = std::process::id() as libc::pid_t;
    // SAFETY: all three calls are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            if libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) != 0 {
                return Err(std::io::Error::last_os_error());
            }
            if libc::getppid() != parent {
                libc::_exit(1);
            }
            Ok(())
        })
    }
}

/// What has become of a process that no longer runs. `None` while it does.
pub(super) fn fate(process: u32) -> Option<Fate> {
    let Ok(stat) = std::fs::read_to_string(format!("/proc/{process}/stat")) else { return Some(Fate::Ended) };
    match stat.rsplit_once(") ")?.1.chars().next()? {
        'T' => Some(Fate::Stopped),
        'Z' | 'X' => Some(Fate::Ended),
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Stopped,
    Ended,
}

/// Returns once all ranks have ended well, or one has not.
pub(super) fn run(job: &Job) -> Result<()> {
    supervise(start(job)?, job.timeout)
}

fn start(job: &Job) -> Result<Children> {
    let failed = |cause| error!(Failed, "the rank processes cannot be started: {cause}");
    // Containers that share /dev/shm may have the same process ids.
    let name = format!("{} {:?}", std::process::id(), std::time::SystemTime::now());
    let mut children = Children(Vec::new());
    for rank in 0..job.world {
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        command.args(&job.arguments).stdin(Stdio::null());
        command.env(rank_env::RANK, rank.to_string()).env(rank_env::WORLD_SIZE, job.world.to_string());
        command.env(rank_env::PARENT, &name).env_remove(super::QUEUES);
        signals::hold_requests(end_with_parent(&mut command));
        children.0.push(command.spawn().map_err(failed)?);
    }
    Ok(children)
}

fn supervise(mut children: Children, timeout: Duration) -> Result<()> {
    let mut passed_on = false;
    let mut last_ran = vec![Instant::now(); children.0.len()];
    loop {
        let mut running = false;
        let pass_on = !passed_on && signals::stop_requested();
        passed_on |= pass_on;
        for (rank, child) in children.0.iter_mut().enumerate() {
            let ended = child.try_wait();
            match ended.map_err(|cause| error!(Failed, "rank {rank} cannot be waited for: {cause}"))? {
                None => running = true,
                Some(status) if status.success() => continue,
                Some(status) => {
                    let kind = if status.code() == Some(2) { ErrorKind::Input } else { ErrorKind::Failed };
                    return Err(Error::new(kind, format!("rank {rank} ended with {status}")));
                }
            }
            if pass_on {
                signals::pass_on(child);
            }
            if fate(child.id()) != Some(Fate::Stopped) {
                last_ran[rank] = Instant::now();
            } else if last_ran[rank].elapsed() > timeout + GRACE {
                return Err(error!(Timeout, "rank {rank}'s process was stopped for over {timeout:?}"));
            }
        }
        if !running {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
