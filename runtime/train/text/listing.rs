//! The data files that the paths on a command line stand for.

use crate::Result;
use crate::error::{error, require};
use std::path::{Path, PathBuf};
use walkdir::{DirEntry, WalkDir};

/// A file that holds text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TextFormat {
    Plain,
    JsonLines,
    Parquet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileFormat {
    Text(TextFormat),
    /// What [`crate::files::TokenFile`] opens.
    Tokens,
}

/// The extensions that are taken from a folder. A dataset's folder also has .md and .json files that are not data,
/// so those are read only when they are named.
const IN_FOLDERS: [&str; 6] = ["txt", "jsonl", "ndjson", "parquet", "npy", "bin"];

pub(super) struct DataFile {
    pub path: PathBuf,
    pub format: FileFormat,
    pub bytes: u64,
}

/// Data files, in the order in which they are joined.
pub struct FileListing {
    pub(super) files: Vec<DataFile>,
    /// The files in a given folder that are not data, by their extensions.
    pub skipped: Vec<PathBuf>,
}

impl FileListing {
    /// A folder stands for the data files in and below it, sorted by name. Hidden files and folders are left out.
    pub fn new(paths: &[PathBuf]) -> Result<Self> {
        let mut listing = Self { files: Vec::new(), skipped: Vec::new() };
        for path in paths {
            if path.is_dir() {
                listing.add_folder(path)?;
            } else if !is_index_of(path, |bin| paths.iter().any(|path| path == bin)) {
                listing.add_file(&with_megatron_extension(path))?;
            }
        }
        Ok(listing)
    }

    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let before = self.files.len();
        let is_visible =
            |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        for entry in
            WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_visible)
        {
            let entry =
                entry.map_err(|cause| error!(Input, "{} cannot be listed: {cause}", folder.display()))?;
            if entry.file_type().is_dir() || is_index_of(entry.path(), Path::exists) {
                continue;
            }
            // A saved model's tokenizer has a merges.txt, and the model's folder may lie among the data.
            if IN_FOLDERS.contains(&extension(entry.path()).as_str()) && entry.file_name() != "merges.txt" {
                self.add_file(entry.path())?;
            } else {
                self.skipped.push(entry.into_path());
            }
        }
        require!(
            self.files.len() > before,
            "the folder {} has no data: no file's name ends in .{}",
            folder.display(),
            IN_FOLDERS.join(", .")
        );
        Ok(())
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let name = path.display();
        let metadata = path.metadata().map_err(|cause| error!(Input, "{name} cannot be read: {cause}"))?;
        require!(metadata.is_file(), "{name} is not a regular file");
        let format = match extension(path).as_str() {
            "txt" | "md" => FileFormat::Text(TextFormat::Plain),
            "jsonl" | "ndjson" | "json" => FileFormat::Text(TextFormat::JsonLines),
            "parquet" => FileFormat::Text(TextFormat::Parquet),
            "npy" | "bin" | "idx" => FileFormat::Tokens,
            "gz" | "zst" | "xz" | "bz2" | "zip" => {
                return Err(error!(Input, "{name} is compressed: unpack it first"));
            }
            _ => {
                return Err(error!(
                    Input,
                    "the format of {name} is not known: text is in .txt, .md, .jsonl or .parquet files, and tokens in .npy or .bin files"
                ));
            }
        };
        self.files.push(DataFile { path: path.into(), format, bytes: metadata.len() });
        Ok(())
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Whether this is a Megatron index whose .bin file is listed too. The pair must count once.
fn is_index_of(path: &Path, is_listed: impl Fn(&Path) -> bool) -> bool {
    extension(path) == "idx" && is_listed(&path.with_extension("bin"))
}

/// Megatron's users name a pair of files by its prefix.
fn with_megatron_extension(path: &Path) -> PathBuf {
    let index = path.with_added_extension("idx");
    if !path.exists() && index.exists() { index } else { path.into() }
}
