//! A file that several ranks write together, each its own parts, and that one rename then puts in place.

use super::Folder;
use super::atomic::unwritten;
use crate::Result;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// One rank's paths to a file that is being written. It lies in the folder `NAME.partial`, beside a receipt from each
/// rank that has synced its parts.
#[derive(Clone)]
pub struct StagedFile {
    destination: PathBuf,
    staging: PathBuf,
    temporary: PathBuf,
}

impl StagedFile {
    /// All ranks give the same `token`, and never give it again. A network file system's client may remember a name,
    /// and would then open the file that has been published since.
    pub fn new(folder: &Path, name: &str, token: &str) -> Self {
        let staging = folder.join(format!("{name}.partial"));
        Self { destination: folder.join(name), temporary: staging.join(token), staging }
    }

    /// The file's path once it is committed.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// Names the file in an error.
    pub fn check<T>(&self, result: io::Result<T>) -> Result<T> {
        result.map_err(|cause| unwritten(&self.destination, cause))
    }

    /// Makes the file at its full length, in place of whatever a killed run left. Only one rank calls it.
    pub fn create(&self, bytes: u64) -> Result<()> {
        self.discard();
        let create = || {
            fs::create_dir(&self.staging)?;
            let file = File::create_new(&self.temporary)?;
            // Copy the permissions of the file that it will replace, so that a private file is never readable by
            // others.
            if let Ok(replaced) = self.destination.metadata() {
                file.set_permissions(PermissionsExt::from_mode(replaced.permissions().mode() | 0o200))?;
            }
            file.set_len(bytes)
        };
        self.check(create()).inspect_err(|_| self.discard())
    }

    /// Opens it for writing alone, so that an NFS client sends only the bytes of a page that it wrote itself.
    pub fn open(&self) -> Result<File> {
        self.check(File::options().write(true).open(&self.temporary))
    }

    pub fn write_receipt(&self, rank: usize, content: &[u8]) -> Result<()> {
        let draft = self.receipt(rank).with_added_extension("draft");
        self.check(fs::write(&draft, content).and_then(|()| fs::rename(&draft, self.receipt(rank))))
    }

    /// A rank's receipt, if it has written one.
    pub fn read_receipt(&self, rank: usize) -> Result<Option<Vec<u8>>> {
        // Opening the folder makes an NFS client forget which names were missing from it.
        match File::open(&self.staging).and_then(|_| fs::read(self.receipt(rank))) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && self.staging.exists() => Ok(None),
            read => self.check(read).map(Some),
        }
    }

    fn receipt(&self, rank: usize) -> PathBuf {
        self.temporary.with_added_extension(rank.to_string())
    }

    /// Puts the file, which must have been synced, in place in its folder.
    pub fn commit(&self, folder: &Folder) -> Result<()> {
        self.check(folder.replace(&self.temporary, &self.destination))?;
        self.discard();
        Ok(())
    }

    /// Removes all that is staged under this name. If that fails, [`Self::create`] reports it.
    pub fn discard(&self) {
        let _ = fs::remove_dir_all(&self.staging).or_else(|_| fs::remove_file(&self.staging));
    }
}
