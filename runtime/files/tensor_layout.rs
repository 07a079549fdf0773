//! Writing .safetensors files: where each tensor lies, so that any rank can write any part.

use super::tensors::MAX_HEADER;
use super::{Region, checksum};
use crate::Result;
use crate::error::require;
use crate::program::DType;
use crate::values::encode;
use safetensors::tensor::Dtype;
use serde_json::json;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

/// After a contiguous write of at least this size, the kernel is asked to start writeback at once.
const EARLY_WRITEBACK_BYTES: usize = 512 << 10;

pub struct TensorEntry {
    pub name: String,
    shape: Vec<usize>,
    /// The byte offset of its data, from the end of the header.
    offset: u64,
}

impl TensorEntry {
    pub fn cols(&self) -> u64 {
        self.shape.last().map_or(1, |&cols| cols as u64)
    }
}

/// The layout of a .safetensors file whose tensors all have one type and are stored back to back.
pub struct TensorLayout {
    pub dtype: DType,
    pub tensors: Vec<TensorEntry>,
    /// The size of all tensors together, without the header.
    pub bytes: u64,
}

impl TensorLayout {
    pub fn new(dtype: DType, names_and_shapes: impl IntoIterator<Item = (String, Vec<usize>)>) -> Self {
        let mut layout = Self { dtype, tensors: Vec::new(), bytes: 0 };
        for (name, shape) in names_and_shapes {
            let offset = layout.bytes;
            layout.bytes += dtype.bytes() * shape.iter().product::<usize>() as u64;
            layout.tensors.push(TensorEntry { name, shape, offset });
        }
        layout
    }

    /// The file's header. Equal arguments give equal bytes. Its length does not depend on the values of the `checksums`,
    /// which are in the order of the tensors.
    pub fn header(
        &self,
        mut metadata: BTreeMap<String, String>,
        checksums: Option<&[u64]>,
    ) -> Result<Vec<u8>> {
        metadata.insert("format".into(), "pt".into());
        if let Some(checksums) = checksums {
            let names = self.tensors.iter().map(|tensor| tensor.name.as_str());
            checksum::write(&mut metadata, names.zip(checksums.iter().copied()).collect());
        }
        let type_name = json!(match self.dtype {
            DType::F32 => Dtype::F32,
            DType::Bf16 => Dtype::BF16,
            DType::F16 => Dtype::F16,
            DType::Fp8 => Dtype::F8_E4M3,
            DType::U32 => Dtype::U32,
        });
        let mut text = format!("{{\"__metadata__\":{}", json!(metadata));
        let ends = self.tensors.iter().skip(1).map(|next| next.offset).chain([self.bytes]);
        for (TensorEntry { name, shape, offset }, end) in self.tensors.iter().zip(ends) {
            let entry = json!({"dtype": type_name, "shape": shape, "data_offsets": [offset, end]});
            text += &format!(",{}:{entry}", json!(name));
        }
        text += "}";
        text += &" ".repeat(text.len().next_multiple_of(8) - text.len());
        require!(
            text.len() <= MAX_HEADER,
            "{} tensors are too many for a .safetensors header",
            self.tensors.len()
        );
        Ok([&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat())
    }

    /// Writes a region of a tensor at its place in a file whose header has `header_bytes`, rounded to the file's type.
    pub fn write_region(
        &self,
        file: &File,
        header_bytes: u64,
        tensor: usize,
        region: Region,
        values: &[f32],
    ) -> io::Result<()> {
        let entry = &self.tensors[tensor];
        for (first, values) in region.runs(entry.cols(), values) {
            let rounded = (self.dtype != DType::F32).then(|| encode(self.dtype, values));
            let bytes = rounded.as_deref().unwrap_or(bytemuck::cast_slice(values));
            let offset = header_bytes + entry.offset + first * self.dtype.bytes();
            file.write_all_at(bytes, offset)?;
            // Short runs share their pages with other ranks', so they wait for the final sync, which writes each page once.
            if bytes.len() >= EARLY_WRITEBACK_BYTES {
                let flags = libc::SYNC_FILE_RANGE_WRITE;
                // SAFETY: it takes no pointer. It is only a hint, and the final sync reports any failure.
                unsafe { libc::sync_file_range(file.as_raw_fd(), offset as i64, bytes.len() as i64, flags) };
            }
        }
        Ok(())
    }
}
