//! The header of NumPy's .npy format, versions 1 to 3.
//!
//! The header is a Python dict, which is converted to JSON and parsed. The `npyz` crate is not used, because it
//! overflows on a header whose shape is wrong.

use super::Array;
use super::array::{Encoding, NumberType};
use crate::Result;
use crate::error::{error, require};
use memmap2::Mmap;
use serde::Deserialize;
use std::path::Path;
use std::sync::Arc;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
const MAX_HEADER: usize = 1 << 16;

#[derive(Deserialize)]
pub(super) struct NpyHeader {
    pub descr: serde_json::Value,
    pub fortran_order: bool,
    pub shape: Vec<usize>,
}

/// The header of a file that starts with [`MAGIC`], and the offset of the data after it.
pub(super) fn read_header(map: &[u8]) -> Result<(NpyHeader, usize)> {
    let truncated = || error!(Input, "it is truncated: it ends inside its header");
    let (start, length) = match map[MAGIC.len()..] {
        [1, _, a, b, ..] => (10, u16::from_le_bytes([a, b]) as usize),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        [version @ (0 | 4..), ..] => {
            return Err(error!(Input, "it has .npy version {version}, and we read 1 to 3"));
        }
        _ => return Err(truncated()),
    };
    require!(length <= MAX_HEADER, "its header claims {length} bytes, and the limit is {MAX_HEADER}");
    let text = String::from_utf8_lossy(map.get(start..start + length).ok_or_else(truncated)?);
    let header = serde_json::from_str(&as_json(&text))
        .map_err(|cause| error!(Input, "its header is not that of a .npy file: {cause}"))?;
    Ok((header, start + length))
}

pub(super) fn parse(map: Arc<Mmap>, path: &Path) -> Result<Array> {
    let (NpyHeader { descr, fortran_order, shape }, start) = read_header(&map)?;
    let kind = descr.as_str().unwrap_or_default();
    let number = match kind.trim_start_matches(['<', '>', '=', '|']) {
        "f2" => NumberType::F16,
        // NumPy has no bf16 of its own, and saves that of ml_dtypes and JAX as two raw bytes.
        "V2" => NumberType::Bf16,
        "f4" => NumberType::F32,
        "f8" => NumberType::F64,
        _ => return Err(error!(Input, "its type is {descr}, and must be f16, bf16, f32 or f64")),
    };
    let encoding = Encoding { number, big_endian: kind.starts_with('>'), fortran: fortran_order };
    let bytes = start..map.len();
    Array::new(path.display().to_string(), shape, encoding, map, bytes)
}

/// Converts the header's Python literal to JSON. Files from Python 2 have an `L` after each length.
fn as_json(python: &str) -> String {
    let spellings = [
        ("'", "\""),
        ("True", "true"),
        ("False", "false"),
        ("L", ""),
        ("(", "["),
        (")", "]"),
        (",]", "]"),
        (",}", "}"),
    ];
    let text: String = python.split_whitespace().collect();
    spellings.into_iter().fold(text, |text, (from, to)| text.replace(from, to))
}
