//! A list that may be larger than memory. It is written once to a temporary file, and then read through a memory map.

use crate::error::error;
use crate::{Error, Result};
use bytemuck::Pod;
use memmap2::Mmap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::marker::PhantomData;
use std::ops::Deref;

/// A [`Spool`] that is being written. Its file has no name, so it vanishes with the process, however that ends.
pub struct SpoolWriter<T> {
    /// It is made at the first write, so a run that spools nothing needs no temporary folder.
    file: Option<BufWriter<File>>,
    count: u64,
    element: PhantomData<T>,
}

impl<T> Default for SpoolWriter<T> {
    fn default() -> Self {
        Self { file: None, count: 0, element: PhantomData }
    }
}

impl<T: Pod> SpoolWriter<T> {
    /// The elements that have been written.
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn extend(&mut self, values: &[T]) -> Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(BufWriter::new(tempfile::tempfile().map_err(unwritten)?)),
        };
        self.count += values.len() as u64;
        file.write_all(bytemuck::cast_slice(values)).map_err(unwritten)
    }

    pub fn finish(self) -> Result<Spool<T>> {
        let map = |mut file: BufWriter<File>| {
            file.flush()?;
            // SAFETY: the file has no name, and this is its only handle, so nothing can change it.
            unsafe { Mmap::map(file.get_ref()) }
        };
        let map = self.file.filter(|_| self.count > 0).map(map).transpose().map_err(unwritten)?;
        Ok(Spool { map, element: PhantomData })
    }
}

/// A slice that lives in a temporary file.
pub struct Spool<T> {
    map: Option<Mmap>,
    element: PhantomData<T>,
}

impl<T: Pod> Deref for Spool<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.map.as_ref().map_or(&[], |map| bytemuck::cast_slice(map))
    }
}

fn unwritten(cause: io::Error) -> Error {
    let folder = std::env::temp_dir();
    error!(
        Failed,
        "a temporary file in {} cannot be written: {cause}. TMPDIR names another folder",
        folder.display()
    )
}
