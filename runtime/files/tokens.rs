//! Token ids in a mapped file: llm.c's .bin, Megatron's .bin and .idx, and integer .npy.

use super::map;
use super::megatron::MegatronIndex;
use super::npy::{self, NpyHeader};
use crate::Result;
use crate::error::{error, require};
use memmap2::Mmap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// llm.c's header is 256 int32: a magic number, a version and the number of tokens.
const LLM_C_HEADER_BYTES: usize = 1024;
const LLM_C_MAGIC_U16: u32 = 20240520;
const LLM_C_MAGIC_U32: u32 = 20240801;

/// How a file stores one id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct IntegerType {
    /// 1, 2, 4 or 8.
    pub bytes: usize,
    pub signed: bool,
    pub big_endian: bool,
}

impl IntegerType {
    pub const U16: Self = Self { bytes: 2, signed: false, big_endian: false };
    pub const U32: Self = Self { bytes: 4, ..Self::U16 };
    pub const I32: Self = Self { signed: true, ..Self::U32 };

    #[inline]
    fn decode<const N: usize>(self, mut number: [u8; N]) -> i128 {
        if self.big_endian {
            number.reverse();
        }
        let is_negative = self.signed && number[N - 1] >= 0x80;
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(&number);
        i128::from(u64::from_le_bytes(wide)) - (i128::from(is_negative) << (8 * N))
    }
}

/// Where a token file's documents begin.
pub enum DocumentBounds {
    /// Every so many tokens: at each row of a .npy file. One with a single dimension has a single row.
    Rows(u64),
    /// The file does not say. Its tokenizer's end-of-text token lies between them.
    Delimited,
    /// Where Megatron's .idx file says.
    Indexed(MegatronIndex),
}

/// An open token file whose header agrees with its length.
pub struct TokenFile {
    /// The file that holds the ids, for messages.
    pub name: String,
    pub tokens: u64,
    pub bounds: DocumentBounds,
    map: Arc<Mmap>,
    /// The offset of the first id.
    start: usize,
    integer: IntegerType,
    /// Whether it is a matrix that is stored column by column.
    fortran: bool,
}

impl TokenFile {
    /// Opens a .npy file, an llm.c file, or either of Megatron's two files.
    pub fn open(given: &Path) -> Result<Self> {
        let is_index = given.extension().is_some_and(|extension| extension == "idx");
        let path = if is_index { &given.with_extension("bin") } else { given };
        let index = path.with_extension("idx");
        let name = path.display().to_string();
        let bytes = map(path)?;
        if bytes.starts_with(npy::MAGIC) {
            return Self::from_npy(name, bytes).map_err(|error| error.within(path.display()));
        }
        if !is_index && !index.exists() {
            return Self::from_llm_c(name, bytes).map_err(|error| error.within(path.display()));
        }
        let index = MegatronIndex::parse(map(&index)?).map_err(|error| error.within(index.display()))?;
        let tokens = index.tokens;
        let integer = index.integer;
        let bounds = DocumentBounds::Indexed(index);
        let file = Self { name, tokens, bounds, map: bytes, start: 0, integer, fortran: false };
        file.checked("its .idx file").map_err(|error| error.within(path.display()))
    }

    fn from_npy(name: String, map: Arc<Mmap>) -> Result<Self> {
        let (NpyHeader { descr, fortran_order, shape }, start) = npy::read_header(&map)?;
        let kind = descr.as_str().unwrap_or_default();
        let integer = match kind.trim_start_matches(['<', '>', '=', '|']).as_bytes() {
            &[sign @ (b'i' | b'u'), digit @ (b'1' | b'2' | b'4' | b'8')] => IntegerType {
                bytes: usize::from(digit - b'0'),
                signed: sign == b'i',
                big_endian: kind.starts_with('>'),
            },
            _ => return Err(error!(Input, "its type is {descr}, and token ids must be integers")),
        };
        let (rows, cols) = match shape[..] {
            [cols] => (1, cols as u64),
            [rows, cols] => (rows as u64, cols as u64),
            _ => {
                return Err(error!(
                    Input,
                    "its shape is {shape:?}, and token ids have one or two dimensions"
                ));
            }
        };
        let tokens = rows.saturating_mul(cols);
        let bounds = DocumentBounds::Rows(cols);
        Self { name, tokens, bounds, map, start, integer, fortran: fortran_order }.checked("its header")
    }

    fn from_llm_c(name: String, map: Arc<Mmap>) -> Result<Self> {
        let header = map.get(..LLM_C_HEADER_BYTES).unwrap_or(&[0; 12]).as_chunks().0;
        let [magic, version, tokens] = [0, 1, 2].map(|word| u32::from_le_bytes(header[word]));
        let integer = match (magic, version) {
            (LLM_C_MAGIC_U16, 1) => IntegerType::U16,
            (LLM_C_MAGIC_U32, 7) => IntegerType::U32,
            (LLM_C_MAGIC_U16 | LLM_C_MAGIC_U32, _) => {
                return Err(error!(Input, "it has version {version} of llm.c's format, and we read 1 and 7"));
            }
            _ => {
                return Err(error!(
                    Input,
                    "it has no .npy or llm.c header, and no Megatron .idx file beside it. Save bare token ids with numpy.save"
                ));
            }
        };
        let bounds = DocumentBounds::Delimited;
        Self { name, tokens: tokens.into(), bounds, map, start: LLM_C_HEADER_BYTES, integer, fortran: false }
            .checked("its header")
    }

    /// Refuses a file whose length does not match its token count. `counter` names the source of that count in the
    /// error.
    fn checked(self, counter: &str) -> Result<Self> {
        let size = self.tokens.saturating_mul(self.integer.bytes as u64);
        let there = (self.map.len() - self.start) as u64;
        let cause = if there < size { "it is truncated" } else { "it is too long" };
        require!(
            there == size,
            "{cause}: {counter} counts {} tokens, which take {size} bytes, and there are {there}",
            self.tokens
        );
        Ok(self)
    }

    /// Gives `take` the ids in a range. One that is not under `vocabulary` is an error that names its place.
    pub fn read(&self, range: Range<u64>, vocabulary: u32, take: impl FnMut(u32)) -> Result<()> {
        match self.integer.bytes {
            1 => self.read_as::<1>(range, vocabulary, take),
            2 => self.read_as::<2>(range, vocabulary, take),
            4 => self.read_as::<4>(range, vocabulary, take),
            _ => self.read_as::<8>(range, vocabulary, take),
        }
    }

    fn read_as<const N: usize>(
        &self,
        range: Range<u64>,
        vocabulary: u32,
        mut take: impl FnMut(u32),
    ) -> Result<()> {
        let numbers = self.map[self.start..].as_chunks::<N>().0;
        for index in range {
            let stored_at = match self.bounds {
                DocumentBounds::Rows(cols) if self.fortran => {
                    index % cols * (self.tokens / cols) + index / cols
                }
                _ => index,
            };
            let id = self.integer.decode(numbers[stored_at as usize]);
            require!(
                (0..i128::from(vocabulary)).contains(&id),
                "{}, {}: the token {id} is outside the model's vocabulary of {vocabulary}",
                self.name,
                self.place(index)
            );
            take(id as u32);
        }
        Ok(())
    }

    /// A token's place, as NumPy would index it.
    fn place(&self, index: u64) -> String {
        match self.bounds {
            DocumentBounds::Rows(cols) if cols < self.tokens => {
                format!("index [{}, {}]", index / cols, index % cols)
            }
            _ => format!("index {index}"),
        }
    }
}
