//! How a rank's process reports its failure: to the caller, to the process that started it, and, where a call is
//! stuck, by exiting.

use super::processes::{ProcessState, process_state};
use crate::cuda::nccl;
use crate::cuda::topology::Topology;
use crate::{Error, ErrorKind};
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};
use std::sync::OnceLock;

/// The variable that names a file to which a rank appends its error, so that its parent can return it too.
pub(super) const ERROR_FILE: &str = "WARPWEAVE_ERROR_FILE";

const KINDS: [ErrorKind; 5] =
    [ErrorKind::Input, ErrorKind::Unavailable, ErrorKind::Timeout, ErrorKind::Cancelled, ErrorKind::Failed];

pub(super) struct FailureReporter {
    rank: usize,
    /// The ranks on this host, and their pids.
    neighbours: OnceLock<Vec<(usize, u32)>>,
}

impl FailureReporter {
    pub fn new(rank: usize) -> Self {
        Self { rank, neighbours: OnceLock::new() }
    }

    /// Lets later messages say which of this host's ranks have ended or are stopped.
    pub fn watch(&self, neighbours: &Topology) {
        // A process in another container cannot be seen, and must not pass for ended.
        let visible = neighbours.0.iter().filter(|info| process_state(info.pid) != ProcessState::Ended);
        let _ = self.neighbours.set(visible.map(|info| (info.rank, info.pid)).collect());
    }

    /// Adds the rank and what is known of the other ranks to an error, and passes it on to the parent process.
    pub fn report(&self, error: &Error) -> Error {
        let timed_out = error.kind() == ErrorKind::Timeout;
        let mut message = format!("rank {}: {error}", self.rank);
        if timed_out || nccl::is_from_nccl(error) {
            for &(rank, pid) in self.neighbours.get().into_iter().flatten() {
                match process_state(pid) {
                    ProcessState::Stopped => message += &format!("; rank {rank}'s process is stopped"),
                    ProcessState::Ended => message += &format!("; rank {rank}'s process has ended"),
                    ProcessState::Running => {}
                }
            }
        }
        if timed_out {
            message += &format!("; {}", nccl::last_message());
        }
        if let Some(path) = std::env::var_os(ERROR_FILE) {
            let kind = KINDS.iter().position(|&kind| kind == error.kind());
            let line = format!("{}\n", serde_json::json!([kind, message]));
            // If this fails, the parent still sees the exit status.
            let _ =
                File::options().append(true).open(path).and_then(|mut file| file.write_all(line.as_bytes()));
        }
        Error::new(error.kind(), message)
    }

    /// Prints the error and ends the process, because a call or a kernel is stuck where nothing can interrupt it.
    pub fn exit(&self, error: &Error) -> ! {
        const REASON: &str =
            "the process exits, because NCCL or the driver is stuck and cannot be interrupted";
        let message = format!("error: {}; {REASON}\n", self.report(error));
        let _ = std::io::stderr().write_all(message.as_bytes());
        // SAFETY: it skips the exit handlers, in which CUDA and NCCL would wait for kernels that never end.
        unsafe { libc::_exit(error.exit_code().into()) }
    }
}

/// The first error that any rank has written to an [`ERROR_FILE`]. Later ones are usually its consequences.
pub(super) fn first_reported(mut file: &File) -> Option<Error> {
    file.rewind().ok()?;
    let line = BufReader::new(file).lines().next()?.ok()?;
    let (kind, message): (usize, String) = serde_json::from_str(&line).ok()?;
    Some(Error::new(*KINDS.get(kind)?, message))
}
