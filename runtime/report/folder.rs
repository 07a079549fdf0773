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
        let folder = Self(path.into());
        let proved = std::fs::create_dir_all(path).and_then(|()| folder.temporary()?.write_all(b"?"));
        proved.map_err(|cause| {
            error!(Input, "the folder {} cannot be written to: {}", path.display(), cause.kind())
        })?;
        Ok(folder)
    }

    fn temporary(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(&self.0)
    }

    /// Writes a file whole or not at all: it is synced, then renamed into place.
    pub fn write(&self, name: &str, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let path = self.0.join(name);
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
