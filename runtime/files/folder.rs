//! A folder that results go to.

use crate::Result;
use crate::error::error;
use serde::Serialize;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// A folder that was writable when it was opened.
pub struct Folder(PathBuf);

impl Folder {
    /// Makes the folder and proves that it takes a file, so that a run does not find out at its end.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_file() {
            return Err(error!(Input, "the folder {} cannot be written to: it is a file", path.display()));
        }
        let folder = Self(path.into());
        let proved = std::fs::create_dir_all(path).and_then(|()| folder.temporary()?.write_all(b"?"));
        proved.map_err(|cause| {
            error!(Input, "the folder {} cannot be written to: {}", path.display(), cause.kind())
        })?;
        Ok(folder)
    }

    /// The folder that a file would be in, and its name there.
    pub fn open_for(file: &Path) -> Result<(Self, &str)> {
        let name = file.file_name().and_then(|name| name.to_str()).filter(|_| !file.is_dir());
        let name = name.ok_or_else(|| error!(Input, "{} does not name a file", file.display()))?;
        let parent = file.parent().filter(|parent| !parent.as_os_str().is_empty());
        Ok((Self::open(parent.unwrap_or(Path::new(".")))?, name))
    }

    /// Where a file or folder inside it is.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Removes a file if it is there, so that an earlier run's result cannot pass for this one's.
    pub fn remove(&self, name: &str) -> Result<()> {
        match std::fs::remove_file(self.path(name)) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(error!(Failed, "{} cannot be removed: {cause}", self.path(name).display()))
            }
            _ => Ok(()),
        }
    }

    fn temporary(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(&self.0)
    }

    /// Writes a file whole or not at all: it is synced, then renamed into place.
    pub fn write(&self, name: &str, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let path = self.path(name);
        let written = self.temporary().and_then(|file| {
            let mut buffered = BufWriter::new(file);
            content(&mut buffered)?;
            let file = buffered.into_inner()?;
            file.as_file().sync_data()?;
            file.persist(&path).map(drop).map_err(io::Error::from)
        });
        written.map_err(|cause| error!(Failed, "{} cannot be written: {cause}", path.display()))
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
