//! A host's ranks find each other before NCCL starts, since it must be told beforehand if they share a GPU.
//!
//! Each writes its [`RankInfo`] to a file of its own and holds a lock on it, so a file that a killed job left counts
//! for nothing. It adds a newline once it has read all the others', and leaves when every file has one or is gone.

use super::RankEnv;
use super::rank_env::{name_ranks, stable_hash};
use crate::Result;
use crate::cuda::topology::{RankInfo, Topology};
use crate::error::error;
use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A folder that all of a host's ranks see. NCCL too needs them to share /dev/shm, and unlike TMPDIR it is never
/// another host's.
pub(super) fn shared_folder() -> PathBuf {
    Some(PathBuf::from("/dev/shm")).filter(|shm| shm.is_dir()).unwrap_or_else(std::env::temp_dir)
}

/// Waits for this host's other ranks, and returns all of its ranks, this one included.
pub fn find_local_ranks(rank_env: &RankEnv, me: &RankInfo, timeout: Duration) -> Result<Topology> {
    if rank_env.local_size == 1 {
        return Ok(Topology(vec![me.clone()]));
    }
    let folder = shared_folder();
    let failed = |cause| error!(Failed, "this host's ranks cannot meet in {}: {cause}", folder.display());
    // Ranks that find they share a GPU restart as child processes, which rendezvous again. The children use other
    // files, because their parents may not have left the first rendezvous yet.
    let key = format!("{} {} {}", rank_env.launcher, rank_env.host_key, rank_env.restarted);
    let prefix = format!("warpweave-{:016x}-", stable_hash(&key));
    let mut own = tempfile::Builder::new().prefix(&prefix).tempfile_in(&folder).map_err(failed)?;
    own.as_file().lock().map_err(failed)?;
    own.write_all(&me.to_json()?).map_err(failed)?;
    let user = own.as_file().metadata().map_err(failed)?.uid();

    let start = Instant::now();
    let mut infos = BTreeMap::new();
    let mut has_all = false;
    loop {
        let mut stalled = Vec::new();
        for (path, text) in live_files(&folder, &prefix, user).map_err(failed)? {
            // One that is half written is read again next time.
            let Ok(info) = serde_json::from_str::<RankInfo>(&text) else { continue };
            stalled.extend((!text.ends_with('\n')).then(|| format!("rank {}", info.rank)));
            infos.insert(path, info);
        }
        if !has_all && infos.len() >= rank_env.local_size {
            own.write_all(b"\n").map_err(failed)?;
            has_all = true;
        } else if has_all && stalled.is_empty() {
            break;
        } else if start.elapsed() > timeout {
            let present: Vec<usize> = infos.values().map(|info| info.rank).collect();
            let absent = if has_all { stalled.join(", ") } else { absent(rank_env, &present) };
            return Err(error!(Timeout, "waited {timeout:?} at start for {absent}"));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let mut infos: Vec<RankInfo> = infos.into_values().collect();
    infos.sort_by_key(|info| info.rank);
    Ok(Topology(infos))
}

/// This user's files of this job whose writers are alive, with their content.
fn live_files(folder: &Path, prefix: &str, user: u32) -> io::Result<Vec<(PathBuf, String)>> {
    let read = |entry: io::Result<std::fs::DirEntry>| {
        let entry = entry.ok().filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))?;
        entry.metadata().ok().filter(|file| file.is_file() && file.uid() == user)?;
        let mut file = File::open(entry.path()).ok()?;
        let mut text = String::new();
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)).then_some(())?;
        file.read_to_string(&mut text).ok().map(|_| (entry.path(), text))
    };
    Ok(std::fs::read_dir(folder)?.filter_map(read).collect())
}

fn absent(rank_env: &RankEnv, present: &[usize]) -> String {
    if rank_env.local_size == rank_env.world {
        return name_ranks((0..rank_env.world).filter(|rank| !present.contains(rank)));
    }
    let count = rank_env.local_size - present.len();
    let present = name_ranks(present.iter().copied());
    format!("{count} of this host's {} ranks (here are {present})", rank_env.local_size)
}
