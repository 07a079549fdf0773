//! A folder that results go to.

use super::atomic::{AtomicFile, unwritten};
use crate::Result;
use crate::error::{error, note, require};
use serde::Serialize;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use tempfile::NamedTempFile;

/// A folder that was writable when it was opened.
pub struct Folder {
    path: PathBuf,
    /// The open folder, if this process has locked it.
    lock: Option<File>,
    /// The subfolder `earlier-N` that [`Self::set_aside`] moves files to. It is created at first use.
    earlier: OnceLock<PathBuf>,
}

impl Folder {
    /// Creates the folder and writes a test file to it, so that an unwritable folder fails a run at its start.
    pub fn open(path: &Path) -> Result<Self> {
        require!(!path.is_file(), "the folder {} cannot be written to: it is a file", path.display());
        let folder = Self { path: path.into(), lock: None, earlier: OnceLock::new() };
        let proved = fs::create_dir_all(path).and_then(|()| folder.temporary("")?.write_all(b"?"));
        proved.map_err(|cause| {
            error!(Input, "the folder {} cannot be written to: {}", path.display(), cause.kind())
        })?;
        Ok(folder)
    }

    /// Takes a folder for one run, unless another run has it. The lock lasts as long as the value.
    pub fn lock(path: &Path) -> Result<Self> {
        let name = path.display();
        let handle = File::open(path).map_err(|cause| error!(Input, "{name} cannot be opened: {cause}"))?;
        match handle.try_lock() {
            Err(TryLockError::WouldBlock) => Err(error!(Input, "another run is saving to {name}")),
            // Some network file systems have no locks.
            Ok(()) | Err(TryLockError::Error(_)) => {
                Ok(Self { path: path.into(), lock: Some(handle), earlier: OnceLock::new() })
            }
        }
    }

    /// The folder that a file would be in, and its name there.
    pub fn open_for(file: &Path) -> Result<(Self, &str)> {
        let name =
            file.file_name().and_then(|name| name.to_str()).filter(|_| file.is_file() || !file.exists());
        let name = name.ok_or_else(|| error!(Input, "{} does not name a file", file.display()))?;
        let parent = file.parent().filter(|parent| !parent.as_os_str().is_empty());
        Ok((Self::open(parent.unwrap_or(Path::new(".")))?, name))
    }

    /// Where a file or folder inside it is.
    pub fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// The names of its entries, without those that are not UTF-8.
    pub fn names(&self) -> Result<Vec<String>> {
        let entries = self.path.read_dir().and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
        let entries =
            entries.map_err(|cause| error!(Failed, "{} cannot be listed: {cause}", self.path.display()))?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    /// Removes a file if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        match fs::remove_file(self.path(name)) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(error!(Failed, "{} cannot be removed: {cause}", self.path(name).display()))
            }
            _ => Ok(()),
        }
    }

    /// Moves a file or folder, if it is there, to a new folder `earlier-N` inside this one, and says so.
    pub fn set_aside(&self, name: &str) -> Result<()> {
        let path = self.path(name);
        if !path.exists() {
            return Ok(());
        }
        let failed = |cause| error!(Failed, "{} cannot be moved aside: {cause}", path.display());
        let earlier = match self.earlier.get() {
            Some(earlier) => earlier,
            None => {
                let earlier = self.new_folder_for_earlier().map_err(failed)?;
                self.earlier.get_or_init(|| earlier)
            }
        };
        fs::rename(&path, earlier.join(name)).map_err(failed)?;
        note(format_args!("the earlier {} is now in {}", path.display(), earlier.display()));
        Ok(())
    }

    fn new_folder_for_earlier(&self) -> io::Result<PathBuf> {
        let mut number = 1;
        loop {
            let path = self.path(&format!("earlier-{number}"));
            match fs::create_dir(&path) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => number += 1,
                made => return made.map(|()| path),
            }
        }
    }

    /// A new file that is to be renamed to `name`, with the permissions of any file of that name. In a locked folder it is
    /// always `name.partial`, so what a killed run left does not pile up. Elsewhere its name is random, because another
    /// process may be writing the same file.
    pub(super) fn temporary(&self, name: &str) -> io::Result<NamedTempFile> {
        let mut builder = tempfile::Builder::new();
        if self.lock.is_some() {
            // If a stale one cannot be removed, creating the new one reports it.
            let _ = fs::remove_file(self.path(&format!("{name}.partial")));
            builder.prefix(name).rand_bytes(0).suffix(".partial");
        }
        let file = builder.permissions(PermissionsExt::from_mode(0o666)).tempfile_in(&self.path)?;
        pass_on_permissions(&self.path(name), file.path()).map(|()| file)
    }

    /// Renames a synced file to a path in this folder. A file that it replaces passes on its permissions. In a locked
    /// folder the rename survives a power cut.
    pub(super) fn replace(&self, temporary: &Path, path: &Path) -> io::Result<()> {
        pass_on_permissions(path, temporary)?;
        fs::rename(temporary, path)?;
        match self.lock.as_ref().map_or(Ok(()), File::sync_all) {
            // Some file systems cannot sync a folder.
            Err(cause) if matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
            synced => synced,
        }
    }

    /// Writes a file whole or not at all. One that has that name is set aside.
    pub fn write(&self, name: &str, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let file = self.prepare(name, content)?;
        self.set_aside(name)?;
        file.commit()
    }

    /// [`Self::write`], unless the file already has these bytes.
    pub fn write_if_changed(&self, name: &str, bytes: &[u8]) -> Result<()> {
        if has_content(&self.path(name), bytes) {
            Ok(())
        } else {
            self.write(name, |file| file.write_all(bytes))
        }
    }

    /// Writes a file atomically. Unlike [`Self::write`], it does not keep a file that it replaces.
    pub fn overwrite(
        &self,
        name: &str,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        self.prepare(name, content)?.commit()
    }

    fn prepare(
        &self,
        name: &str,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<AtomicFile<'_>> {
        let mut file = AtomicFile::create(self, name)?;
        let mut buffered = BufWriter::new(&mut file);
        let written = content(&mut buffered).and_then(|()| buffered.flush());
        drop(buffered);
        written.map(|()| file).map_err(|cause| unwritten(&self.path(name), cause))
    }

    /// Writes rows under their fields' names.
    pub fn write_csv<T: Serialize>(&self, name: &str, rows: impl IntoIterator<Item = T>) -> Result<()> {
        self.write(name, |file| {
            let mut writer = csv::Writer::from_writer(file);
            rows.into_iter().try_for_each(|row| writer.serialize(row))?;
            writer.flush()
        })
    }
}

/// Whether there is a file with exactly these bytes.
pub fn has_content(path: &Path, bytes: &[u8]) -> bool {
    super::map(path).is_ok_and(|content| content[..] == *bytes)
}

fn pass_on_permissions(from: &Path, to: &Path) -> io::Result<()> {
    let file = from.metadata().ok().filter(fs::Metadata::is_file);
    file.map_or(Ok(()), |file| fs::set_permissions(to, file.permissions()))
}
