//! A CSV file whose first column is a step's number, and that gets its rows as the run goes.

use crate::Result;
use crate::error::error;
use crate::files::{Folder, map};
use csv::{ByteRecord, ReaderBuilder};
use memmap2::Mmap;
use serde::Serialize;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A table's name and its columns.
#[derive(Clone, Copy)]
pub(super) struct TableFormat {
    pub name: &'static str,
    pub columns: &'static [&'static str],
}

/// The file that an earlier run left, as it is or as a spreadsheet has saved it again.
pub(super) struct EarlierTable {
    format: TableFormat,
    /// None if there is no file.
    bytes: Option<Arc<Mmap>>,
}

impl EarlierTable {
    pub fn open(folder: &Folder, format: TableFormat) -> Result<Self> {
        let path = folder.path(format.name);
        Ok(Self { format, bytes: path.exists().then(|| map(&path)).transpose()? })
    }

    /// Each record after the header. One that is a whole row of this table comes with its step.
    fn records(&self) -> impl Iterator<Item = (Option<u64>, ByteRecord)> {
        let bytes = self.bytes.as_deref().map_or(&[][..], |bytes| bytes);
        let mut reader = ReaderBuilder::new().flexible(true).from_reader(bytes);
        let is_ours = reader.byte_headers().is_ok_and(|header| header == self.format.columns);
        reader.into_byte_records().map_while(Result::ok).map(move |record| {
            let is_whole = is_ours && record.len() == self.format.columns.len();
            (number(&record, 0).filter(|_| is_whole), record)
        })
    }

    /// The rows up to a step.
    pub fn rows_up_to(&self, last: Option<u64>) -> impl Iterator<Item = (u64, ByteRecord)> {
        self.records().filter_map(move |(step, record)| Some((step.filter(|_| step <= last)?, record)))
    }

    /// Starts the new file with the rows up to the step `last`. If that loses anything, the earlier file is moved aside
    /// first. With `repeats_later_steps`, rows after `last` do not count as lost, because the run writes them again.
    pub fn continue_after(
        self,
        folder: &Folder,
        last: Option<u64>,
        repeats_later_steps: bool,
    ) -> Result<Table> {
        let TableFormat { name, columns } = self.format;
        let has_header = self.bytes.as_ref().is_none_or(|bytes| {
            ReaderBuilder::new().from_reader(&bytes[..]).byte_headers().is_ok_and(|header| header == columns)
        });
        let loses_nothing = has_header
            && self.records().all(|(step, _)| step.is_some() && (step <= last || repeats_later_steps));
        let content = |file: &mut dyn io::Write| {
            let mut writer = csv::Writer::from_writer(file);
            writer.write_record(columns)?;
            self.rows_up_to(last).try_for_each(|(_, record)| writer.write_byte_record(&record))?;
            writer.flush()
        };
        if loses_nothing { folder.overwrite(name, content) } else { folder.write(name, content) }?;
        let path = folder.path(name);
        let file = File::options().append(true).open(&path).map_err(|cause| unwritten(&path, cause))?;
        Ok(Table { writer: csv::Writer::from_writer(file), path })
    }
}

/// The number in a record's column.
pub(super) fn number<T: std::str::FromStr>(record: &ByteRecord, column: usize) -> Option<T> {
    str::from_utf8(record.get(column)?).ok()?.parse().ok()
}

pub(super) struct Table {
    path: PathBuf,
    writer: csv::Writer<File>,
}

impl Table {
    pub fn write(&mut self, row: impl Serialize) -> Result<()> {
        let written = self.writer.serialize(row).map_err(io::Error::from).and_then(|()| self.writer.flush());
        written.map_err(|cause| unwritten(&self.path, cause))
    }
}

pub(super) fn unwritten(path: &Path, cause: io::Error) -> crate::Error {
    error!(Failed, "{} cannot be written: {cause}", path.display())
}
