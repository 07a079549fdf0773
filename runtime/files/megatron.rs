//! Megatron-LM's token files. The .bin file holds bare ids, and the .idx file says where sequences and documents lie.
//!
//! The index is little-endian: the magic, a u64 version, a u8 code for the ids' type, the u64 number of sequences and
//! the u64 number of document bounds. Then come each sequence's i32 length, each one's i64 byte offset, and the i64
//! bounds, which count sequences.

use super::atomic::AtomicFile;
use super::tokens::IntegerType;
use super::{Folder, SpoolWriter};
use crate::Result;
use crate::error::{error, require};
use memmap2::Mmap;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

const MAGIC: &[u8] = b"MMIDIDX\0\0";
const VERSION: u64 = 1;
const HEADER_BYTES: usize = 34;
const CODE_I32: u8 = 4;
const CODE_U16: u8 = 8;
/// The ids that are gathered for one write.
const BUFFER_BYTES: usize = 1 << 20;

/// An .idx file whose sequences follow each other without gaps, and whose documents cover them in order.
pub struct MegatronIndex {
    pub(super) integer: IntegerType,
    pub(super) tokens: u64,
    map: Arc<Mmap>,
    sequences: usize,
    bounds: usize,
}

impl MegatronIndex {
    pub(super) fn parse(map: Arc<Mmap>) -> Result<Self> {
        require!(map.starts_with(MAGIC), "it is not a Megatron index: it does not start with MMIDIDX");
        require!(map.len() >= HEADER_BYTES, "it is truncated: it ends inside its header");
        let [version, sequences, bounds] =
            [9, 18, 26].map(|offset| bytemuck::pod_read_unaligned::<u64>(&map[offset..offset + 8]));
        require!(version == VERSION, "it has version {version} of Megatron's format, and we read {VERSION}");
        let integer = match map[17] {
            1 => IntegerType { bytes: 1, ..IntegerType::U16 },
            2 => IntegerType { bytes: 1, ..IntegerType::I32 },
            3 => IntegerType { bytes: 2, ..IntegerType::I32 },
            CODE_I32 => IntegerType::I32,
            5 => IntegerType { bytes: 8, ..IntegerType::I32 },
            CODE_U16 => IntegerType::U16,
            code => {
                return Err(error!(Input, "its type has the code {code}, and token ids must be integers"));
            }
        };
        let size = HEADER_BYTES as u128 + 12 * u128::from(sequences) + 8 * u128::from(bounds);
        require!(
            size == map.len() as u128,
            "it is truncated, or its header is wrong: {sequences} sequences and {bounds} document bounds take {size} bytes, and there are {}",
            map.len()
        );
        let index = Self { integer, tokens: 0, map, sequences: sequences as usize, bounds: bounds as usize };
        Ok(Self { tokens: index.count_tokens()?, ..index })
    }

    /// Checks the three tables, and returns the sum of the lengths.
    fn count_tokens(&self) -> Result<u64> {
        let lengths = &self.map[HEADER_BYTES..].as_chunks().0[..self.sequences];
        let mut tokens: u64 = 0;
        for (sequence, (&length, &offset)) in lengths.iter().zip(self.offsets()).enumerate() {
            let length = i32::from_le_bytes(length);
            let offset = u64::from_le_bytes(offset);
            let expected = tokens.saturating_mul(self.integer.bytes as u64);
            require!(length >= 0, "sequence {sequence} has the length {length}");
            require!(
                offset == expected,
                "sequence {sequence} starts at byte {offset}, and those before it end at byte {expected}"
            );
            tokens = tokens.saturating_add(length as u64);
        }
        let bounds = || self.bounds().iter().map(|&bound| u64::from_le_bytes(bound));
        require!(
            bounds().next() == Some(0)
                && bounds().next_back() == Some(self.sequences as u64)
                && bounds().is_sorted(),
            "its document bounds do not rise from 0 to its {} sequences",
            self.sequences
        );
        Ok(tokens)
    }

    fn offsets(&self) -> &[[u8; 8]] {
        &self.map[HEADER_BYTES + 4 * self.sequences..].as_chunks().0[..self.sequences]
    }

    fn bounds(&self) -> &[[u8; 8]] {
        &self.map[HEADER_BYTES + 12 * self.sequences..].as_chunks().0[..self.bounds]
    }

    /// The tokens in a range that are the first of a document.
    pub fn document_starts(&self, range: Range<u64>) -> impl Iterator<Item = u64> {
        let first_token = |bound: &[u8; 8]| {
            let offset = self.offsets().get(u64::from_le_bytes(*bound) as usize);
            offset.map_or(self.tokens, |&offset| u64::from_le_bytes(offset) / self.integer.bytes as u64)
        };
        let earlier = self.bounds().partition_point(|bound| first_token(bound) < range.start);
        self.bounds()[earlier..].iter().map(first_token).take_while(move |&token| token < range.end)
    }
}

/// Writes `PREFIX.bin` and `PREFIX.idx` as a stream, with one sequence for each document.
pub struct MegatronWriter<'a> {
    ids: AtomicFile<'a>,
    index: AtomicFile<'a>,
    integer: IntegerType,
    buffer: Vec<u8>,
    /// The lengths of the documents that have ended.
    lengths: SpoolWriter<i32>,
    /// The length so far of the one that has not.
    length: i32,
}

impl<'a> MegatronWriter<'a> {
    /// The ids take 16 bits if all those under `vocabulary` fit, and otherwise 32.
    pub fn create(folder: &'a Folder, prefix: &str, vocabulary: u32) -> Result<Self> {
        Ok(Self {
            ids: AtomicFile::create(folder, &format!("{prefix}.bin"))?,
            index: AtomicFile::create(folder, &format!("{prefix}.idx"))?,
            integer: if vocabulary <= 1 << 16 { IntegerType::U16 } else { IntegerType::I32 },
            buffer: Vec::new(),
            lengths: SpoolWriter::default(),
            length: 0,
        })
    }

    /// Appends an id to the current document.
    pub fn push(&mut self, id: u32) -> Result<()> {
        require!(
            self.length < i32::MAX,
            "a document has more than the {} tokens that the format allows",
            i32::MAX
        );
        self.length += 1;
        self.buffer.extend_from_slice(&id.to_le_bytes()[..self.integer.bytes]);
        if self.buffer.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    /// Ends the current document, if it has any token.
    pub fn end_document(&mut self) -> Result<()> {
        match std::mem::take(&mut self.length) {
            0 => Ok(()),
            length => self.lengths.extend(&[length]),
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.ids.append(|file| file.write_all(&self.buffer))?;
        self.buffer.clear();
        Ok(())
    }

    /// Puts both files in place, and returns the number of documents.
    pub fn commit(mut self) -> Result<u64> {
        self.end_document()?;
        self.flush()?;
        let lengths = self.lengths.finish()?;
        let documents = lengths.len() as u64;
        self.index.append(|file| {
            let mut file = std::io::BufWriter::new(file);
            file.write_all(MAGIC)?;
            file.write_all(&VERSION.to_le_bytes())?;
            file.write_all(&[if self.integer == IntegerType::U16 { CODE_U16 } else { CODE_I32 }])?;
            file.write_all(bytemuck::bytes_of(&[documents, documents + 1]))?;
            file.write_all(bytemuck::cast_slice(&lengths))?;
            let mut offset: u64 = 0;
            for &length in lengths.iter() {
                file.write_all(&offset.to_le_bytes())?;
                offset += length as u64 * self.integer.bytes as u64;
            }
            (0..=documents).try_for_each(|bound| file.write_all(&bound.to_le_bytes()))?;
            file.flush()
        })?;
        self.ids.commit()?;
        self.index.commit()?;
        Ok(documents)
    }
}
