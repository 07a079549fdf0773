//! Reading UTF-8 text and JSON files, with clear errors for other encodings, and escaping text for CSV files.

use super::map;
use crate::Result;
use crate::error::{error, require};
use std::path::Path;

/// The text of a UTF-8 file, without its byte order mark.
pub fn decode_text<'a>(path: &Path, bytes: &'a [u8]) -> Result<&'a str> {
    let name = path.display();
    let is_utf_16 = matches!(bytes, [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [0, _, ..] | [_, 0, ..]);
    require!(!is_utf_16, "{name} is UTF-16 or binary: save it as UTF-8");
    require!(
        !bytes.starts_with(b"version https://git-lfs"),
        "{name} is a Git LFS pointer: run `git lfs pull`"
    );
    let text = str::from_utf8(bytes).map_err(|cause| {
        let line = 1 + bytes[..cause.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
        let byte = bytes[cause.valid_up_to()];
        error!(Input, "{name}, line {line}: the byte {byte:#04x} is not UTF-8. Save the file as UTF-8")
    })?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

/// The whole of a UTF-8 file of settings, such as a configuration, an index or a template.
pub fn read_text(path: &Path) -> Result<String> {
    const MAX_BYTES: usize = 100_000_000;
    let bytes = map(path)?;
    require!(bytes.len() <= MAX_BYTES, "{} is too large: the limit is {MAX_BYTES} bytes", path.display());
    Ok(decode_text(path, &bytes)?.replace("\r\n", "\n"))
}

/// The value in a JSON file.
pub fn read_json(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|cause| error!(Input, "{} is not JSON: {cause}", path.display()))
}

/// A user's text as a cell of a CSV file. An apostrophe keeps a spreadsheet from running it as a formula.
pub fn csv_text(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{text}", if is_formula { "'" } else { "" })
}
