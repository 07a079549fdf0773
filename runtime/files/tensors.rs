//! Reading .safetensors files.

use super::array::{Encoding, NumberType};
use super::checksum;
use super::{Array, FileIdentity, listed, map_with_identity};
use crate::Result;
use crate::error::{error, require};
use memmap2::Mmap;
use safetensors::tensor::{Dtype, Metadata};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A quarter of the format's own limit. Parsing a header can take 30 times its size.
pub(super) const MAX_HEADER: usize = 25_000_000;

/// An open file whose header agrees with its length.
pub struct TensorFile {
    path: PathBuf,
    /// Identifies the file that was opened. Another file may have replaced it at `path` since.
    pub identity: FileIdentity,
    map: Arc<Mmap>,
    /// Where the header ends.
    start: usize,
    metadata: Metadata,
    /// In alphabetical order.
    names: Vec<String>,
    /// Each tensor's checksum, by name. It is empty until [`Self::with_checksums`] is called.
    checksums: BTreeMap<String, u64>,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let (map, identity) = map_with_identity(path)?;
        let (start, metadata) = read_header(&map).map_err(|error| error.within(path.display()))?;
        let mut names = metadata.offset_keys();
        names.sort();
        Ok(Self { path: path.into(), identity, map, start, metadata, names, checksums: BTreeMap::new() })
    }

    /// Checks the header's checksum, and loads the tensors' checksums so that each [`Array`] can verify its values. A
    /// file without checksums is accepted.
    pub fn with_checksums(self) -> Result<Self> {
        let metadata = self.metadata.metadata().iter().flatten();
        let metadata = metadata.map(|(key, value)| (key.clone(), value.clone())).collect();
        let checksums = checksum::read(metadata, self.names.clone())
            .map_err(|error| error.within(self.path.display()))?;
        Ok(Self { checksums, ..self })
    }

    /// The tensors' names, in alphabetical order.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// An entry of the header's `__metadata__`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Result<Array> {
        let path = self.path.display();
        let missing = || error!(Input, "{path} has no tensor {name} among its {}", listed(&self.names));
        let info = self.metadata.info(name).ok_or_else(missing)?;
        let number = match info.dtype {
            Dtype::F16 => NumberType::F16,
            Dtype::BF16 => NumberType::Bf16,
            Dtype::F32 => NumberType::F32,
            Dtype::F64 => NumberType::F64,
            other => {
                return Err(error!(
                    Input,
                    "{path}: the type of {name} is {other}, and must be f16, bf16, f32 or f64"
                ));
            }
        };
        let encoding = Encoding { number, big_endian: false, fortran: false };
        let bytes = self.start + info.data_offsets.0..self.start + info.data_offsets.1;
        let mut array =
            Array::new(format!("{path}:{name}"), info.shape.clone(), encoding, self.map.clone(), bytes)?;
        array.checksum = self.checksums.get(name).copied();
        Ok(array)
    }
}

fn read_header(bytes: &[u8]) -> Result<(usize, Metadata)> {
    let Some((length, rest)) = bytes.split_first_chunk().filter(|(_, rest)| rest.starts_with(b"{")) else {
        return Err(error!(Input, "{}", what_else(bytes)));
    };
    let length = u64::from_le_bytes(*length) as usize;
    require!(length <= MAX_HEADER, "its header claims {length} bytes, and the limit is {MAX_HEADER}");
    let truncated = || error!(Input, "it is truncated: it ends inside its header");
    let (text, data) = rest.split_at_checked(length).ok_or_else(truncated)?;
    let metadata: Metadata =
        serde_json::from_slice(text).map_err(|cause| error!(Input, "its header is wrong: {cause}"))?;
    let size = metadata.data_len();
    let there = data.len();
    let cause = if there < size { "it is truncated, or its header is wrong" } else { "its header is wrong" };
    require!(size == there, "{cause}: its tensors take {size} bytes, and there are {there}");
    Ok((8 + length, metadata))
}

/// Says what a file seems to be that is not a .safetensors file.
fn what_else(bytes: &[u8]) -> &'static str {
    match bytes {
        [] => "it is empty",
        [b'P', b'K', 3, 4, ..] => {
            "it is a zip archive, as numpy.savez and torch.save write: use numpy.save or safetensors' save_file"
        }
        _ if bytes.starts_with(b"version https://git-lfs") => "it is a Git LFS pointer: run `git lfs pull`",
        _ if bytes.starts_with(super::npy::MAGIC) => "it is a .npy file, and must be a .safetensors file",
        _ if bytes.len() < 9 => "it is truncated: it is too short for a header",
        _ => "it is neither a .npy nor a .safetensors file",
    }
}
