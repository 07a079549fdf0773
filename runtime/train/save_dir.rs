//! The folder of `--save`. Each file in it is replaced whole, by one rename, or not at all.

use crate::Result;
use crate::error::error;
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The other ranks wait while rank 0 syncs, so it never leaves much for one sync to do.
const SYNC_BYTES: usize = 256 << 20;

/// A folder that no other run is saving to.
pub(super) struct SaveDir {
    path: PathBuf,
    handle: File,
}

impl SaveDir {
    pub fn lock(path: &Path) -> Result<Self> {
        let name = path.display();
        let handle = File::open(path).map_err(|cause| error!(Input, "{name} cannot be opened: {cause}"))?;
        match handle.try_lock() {
            Err(TryLockError::WouldBlock) => Err(error!(Input, "another run is saving to {name}")),
            // Some network file systems have no locks.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(Self { path: path.into(), handle }),
        }
    }

    /// Its temporary name is always the same, so what a killed run left there does not pile up.
    pub fn draft(&self, name: &str) -> Result<AtomicFile<'_>> {
        let path = self.path.join(name);
        let partial = self.path.join(format!("{name}.partial"));
        let file = File::create(&partial).map_err(|cause| unwritten(&path, cause))?;
        Ok(AtomicFile { save_dir: self, path, partial, file, unsynced: 0 })
    }
}

/// A file on its way. Dropping it removes it.
pub(super) struct AtomicFile<'a> {
    save_dir: &'a SaveDir,
    path: PathBuf,
    partial: PathBuf,
    file: File,
    unsynced: usize,
}

impl AtomicFile<'_> {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|cause| unwritten(&self.path, cause))?;
        self.unsynced += bytes.len();
        if self.unsynced >= SYNC_BYTES {
            self.unsynced = 0;
            self.file.sync_data().map_err(|cause| unwritten(&self.path, cause))?;
        }
        Ok(())
    }

    /// Syncs it, renames it into place, and syncs the rename.
    pub fn commit(self) -> Result<PathBuf> {
        let renamed = self.file.sync_all().and_then(|()| std::fs::rename(&self.partial, &self.path));
        renamed.map_err(|cause| unwritten(&self.path, cause))?;
        match self.save_dir.handle.sync_all() {
            // Some file systems cannot sync a folder.
            Err(cause)
                if !matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) =>
            {
                Err(error!(Failed, "{} cannot be synced: {cause}", self.save_dir.path.display()))
            }
            _ => Ok(self.path.clone()),
        }
    }
}

impl Drop for AtomicFile<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.partial);
    }
}

fn unwritten(path: &Path, cause: io::Error) -> crate::Error {
    error!(Failed, "{} cannot be written, and is as it was: {cause}", path.display())
}
