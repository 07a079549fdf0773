//! Files: .npy, .safetensors and token files read through a memory map and written as a stream, and the atomic file
//! that every result goes through. Nothing here knows a model.

mod array;
mod atomic;
mod checksum;
mod folder;
mod megatron;
mod npy;
mod region;
mod spool;
mod staged;
mod tensor_layout;
mod tensors;
mod text;
mod tokens;

pub use array::Array;
pub use checksum::checksum;
pub use folder::{Folder, has_content};
pub use megatron::MegatronWriter;
pub use region::Region;
pub use spool::{Spool, SpoolWriter};
pub use staged::StagedFile;
pub use tensor_layout::TensorLayout;
pub use tensors::TensorFile;
pub use text::{csv_text, decode_text, read_json, read_text};
pub use tokens::{DocumentBounds, TokenFile};

use crate::Result;
use crate::error::{error, require};
use memmap2::Mmap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

/// The array in a .npy file, the only one in a .safetensors file, or the one that `FILE:TENSOR` names.
pub fn open_array(spelled: &Path) -> Result<Array> {
    let (path, name) = split_name(spelled);
    let bytes = map(path)?;
    if bytes.starts_with(npy::MAGIC) {
        require!(name.is_none(), "{} is a .npy file, whose one array has no name", path.display());
        return npy::parse(bytes, path).map_err(|error| error.within(path.display()));
    }
    let tensors = TensorFile::open(path)?;
    match (name, tensors.names()) {
        (Some(name), _) => tensors.get(name),
        (None, [only]) => tensors.get(only),
        (None, names) => {
            let path = path.display();
            Err(error!(Input, "{path} holds {}: name one as {path}:TENSOR", listed(names)))
        }
    }
}

/// Splits `FILE:TENSOR`. A path that exists is taken whole, even with a colon in it.
fn split_name(spelled: &Path) -> (&Path, Option<&str>) {
    let bytes = spelled.as_os_str().as_bytes();
    let split = |colon: usize| {
        let path = Path::new(OsStr::from_bytes(&bytes[..colon]));
        let name = &bytes[colon + 1..];
        path.is_file().then_some((path, Some(str::from_utf8(name).ok()?)))
    };
    let mut colons = (0..bytes.len()).filter(|&at| bytes[at] == b':' && !spelled.exists());
    colons.find_map(split).unwrap_or((spelled, None))
}

/// A file's device and inode, which identify it under any name. No other file gets them while it is open or mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileIdentity {
    device: u64,
    inode: u64,
}

impl FileIdentity {
    /// The identity of the file or folder at a path, if there is one.
    pub fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::from_metadata)
    }

    fn from_metadata(metadata: &std::fs::Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

pub(crate) fn map(path: &Path) -> Result<Arc<Mmap>> {
    map_with_identity(path).map(|(map, _)| map)
}

fn map_with_identity(path: &Path) -> Result<(Arc<Mmap>, FileIdentity)> {
    let unreadable = |cause: std::io::Error| error!(Input, "{} cannot be read: {cause}", path.display());
    // Opening a pipe would wait for a writer.
    require!(path.metadata().map_err(unreadable)?.is_file(), "{} is not a regular file", path.display());
    let file = std::fs::File::open(path).map_err(unreadable)?;
    // SAFETY: the bytes are only ever read as numbers or parsed. Our own files are replaced by a rename, which leaves a map
    // as it was. If someone shortens the file, a read raises SIGBUS, which the command reports.
    let map = unsafe { Mmap::map(&file) }.map_err(unreadable)?;
    Ok((Arc::new(map), FileIdentity::from_metadata(&file.metadata().map_err(unreadable)?)))
}

/// How many tensors there are, and the first few names.
pub(crate) fn listed(names: &[String]) -> String {
    const SHOWN: usize = 6;
    let more = if names.len() > SHOWN { ", ..." } else { "" };
    format!("{} tensors ({}{more})", names.len(), names[..names.len().min(SHOWN)].join(", "))
}
