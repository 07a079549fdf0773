//! Reading and writing .safetensors files.

use super::array::{Encoding, NumberType};
use super::atomic::AtomicFile;
use super::{Array, Folder, listed, map};
use crate::Result;
use crate::error::{error, require};
use crate::program::DType;
use crate::values::encode;
use memmap2::Mmap;
use safetensors::tensor::{Dtype, Metadata};
use serde_json::json;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A quarter of the format's own limit. Parsing a header can take 30 times its size.
const MAX_HEADER: usize = 25_000_000;

/// An open file whose header agrees with its length.
pub struct TensorFile {
    path: PathBuf,
    map: Arc<Mmap>,
    /// Where the header ends.
    start: usize,
    metadata: Metadata,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        Self::parse(map(path)?, path)
    }

    pub(super) fn parse(map: Arc<Mmap>, path: &Path) -> Result<Self> {
        let (start, metadata) = read_header(&map).map_err(|error| error.within(path.display()))?;
        Ok(Self { path: path.into(), map, start, metadata })
    }

    /// The tensors' names, in alphabetical order.
    pub fn names(&self) -> Vec<String> {
        let mut names = self.metadata.offset_keys();
        names.sort();
        names
    }

    /// An entry of the header's `__metadata__`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Result<Array> {
        let path = self.path.display();
        let missing = || error!(Input, "{path} has no tensor {name} among its {}", listed(&self.names()));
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
        Array::new(format!("{path}:{name}"), info.shape.clone(), encoding, self.map.clone(), bytes)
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

/// A .safetensors file of tensors of one type for PyTorch, written as a stream. It replaces the file of its name on commit.
pub struct TensorWriter<'a> {
    name: &'a str,
    dtype: DType,
    file: AtomicFile<'a>,
}

impl<'a> TensorWriter<'a> {
    /// Writes the header for these names and shapes. Their values must follow in the same order.
    pub fn create(
        folder: &'a Folder,
        name: &'a str,
        tensors: &[(String, Vec<usize>)],
        dtype: DType,
        mut metadata: BTreeMap<String, String>,
    ) -> Result<Self> {
        metadata.insert("format".into(), "pt".into());
        let header = header(tensors, dtype, &metadata)?;
        let mut file = AtomicFile::create(folder, name)?;
        file.append(|file| file.write_all(&header))?;
        Ok(Self { name, dtype, file })
    }

    /// The file's name in its folder.
    pub fn name(&self) -> &str {
        self.name
    }

    /// Appends the next values, rounded to the file's type.
    pub fn write(&mut self, values: &[f32]) -> Result<()> {
        let rounded = (self.dtype != DType::F32).then(|| encode(self.dtype, values));
        self.file.append(|file| file.write_all(rounded.as_deref().unwrap_or(bytemuck::cast_slice(values))))
    }

    /// Puts the file in place, and returns its path.
    pub fn commit(self) -> Result<PathBuf> {
        self.file.commit()
    }
}

/// The header for tensors that follow it in this order. Equal arguments give equal bytes.
fn header(
    tensors: &[(String, Vec<usize>)],
    dtype: DType,
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<u8>> {
    let type_name = match dtype {
        DType::F32 => Dtype::F32,
        DType::Bf16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
        DType::U32 => Dtype::U32,
    };
    let mut text = format!("{{\"__metadata__\":{}", json!(metadata));
    let mut end = 0;
    for (name, shape) in tensors {
        let start = end;
        end += dtype.bytes() as usize * shape.iter().product::<usize>();
        text += &format!(
            ",{}:{}",
            json!(name),
            json!({"dtype": type_name, "shape": shape, "data_offsets": [start, end]})
        );
    }
    text += "}";
    text += &" ".repeat(text.len().next_multiple_of(8) - text.len());
    require!(text.len() <= MAX_HEADER, "{} tensors are too many for a .safetensors header", tensors.len());
    Ok([&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat())
}
