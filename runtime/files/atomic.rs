//! A file that is replaced whole, by one rename, or not at all.

use super::Folder;
use crate::error::error;
use crate::{Error, Result};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// The other ranks wait while rank 0 syncs, so it never leaves more than this for one sync to do.
const SYNC_BYTES: usize = 256 << 20;

/// A file that is being written under a temporary name. Dropping it without a commit removes it.
pub struct AtomicFile<'a> {
    folder: &'a Folder,
    path: PathBuf,
    temporary: NamedTempFile,
    unsynced_bytes: usize,
}

impl<'a> AtomicFile<'a> {
    pub fn create(folder: &'a Folder, name: &str) -> Result<Self> {
        let path = folder.path(name);
        let temporary = folder.temporary(name).map_err(|cause| unwritten(&path, cause))?;
        Ok(Self { folder, path, temporary, unsynced_bytes: 0 })
    }

    /// Has `content` write to it, and names the file in any error.
    pub fn append(&mut self, content: impl FnOnce(&mut Self) -> io::Result<()>) -> Result<()> {
        content(self).map_err(|cause| unwritten(&self.path, cause))
    }

    /// Syncs it and renames it into place. Returns its path.
    pub fn commit(self) -> Result<PathBuf> {
        let Self { folder, path, temporary, .. } = self;
        let synced = temporary.as_file().sync_all();
        synced.and_then(|()| Ok(temporary.persist(&path)?)).map_err(|cause| unwritten(&path, cause))?;
        folder.sync_renames()?;
        Ok(path)
    }
}

impl Write for AtomicFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let file = self.temporary.as_file_mut();
        let written = file.write(bytes)?;
        self.unsynced_bytes += written;
        if self.unsynced_bytes >= SYNC_BYTES {
            self.unsynced_bytes = 0;
            file.sync_data()?;
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn unwritten(path: &Path, cause: io::Error) -> Error {
    error!(Failed, "{} cannot be written, and is as it was: {cause}", path.display())
}
