//! An array of floating-point numbers in a mapped file, read as a matrix.

use super::{Region, checksum};
use crate::Result;
use crate::error::{error, require};
use crate::program::DType;
use half::{bf16, f16};
use memmap2::Mmap;
use rayon::prelude::*;
use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

/// The elements that one thread converts at a time.
const ELEMENTS_PER_TASK: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NumberType {
    F16,
    Bf16,
    F32,
    F64,
}

impl NumberType {
    fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }
}

/// How an array is stored.
#[derive(Clone, Copy, Debug)]
pub(super) struct Encoding {
    pub number: NumberType,
    pub big_endian: bool,
    /// Whether the first index runs fastest.
    pub fortran: bool,
}

/// An array in a file. Its last dimension is the columns, and the others are flattened into rows, as a reshape in NumPy
/// does.
#[derive(Clone, Debug)]
pub struct Array {
    /// The file, and the tensor in it, for messages.
    pub name: String,
    pub shape: Vec<usize>,
    /// The [`checksum`] that its file records for it, if any.
    pub(super) checksum: Option<u64>,
    encoding: Encoding,
    map: Arc<Mmap>,
    start: usize,
}

impl Array {
    /// Refuses a shape that is not exactly the `bytes` of the file.
    pub(super) fn new(
        name: String,
        shape: Vec<usize>,
        encoding: Encoding,
        map: Arc<Mmap>,
        bytes: Range<usize>,
    ) -> Result<Self> {
        let mut lengths = shape.iter().filter(|&&length| length > 0);
        let size = lengths.try_fold(encoding.number.bytes(), |size, &length| size.checked_mul(length));
        let size = size.ok_or_else(|| error!(Input, "its header gives the impossible shape {shape:?}"))?;
        let size = if shape.contains(&0) { 0 } else { size };
        let there = map.get(bytes.clone()).map_or(0, <[u8]>::len);
        let cause = match there.cmp(&size) {
            Ordering::Less => "it is truncated, or its header is wrong",
            _ => "its header is wrong, or something was appended to it",
        };
        require!(there == size, "{cause}: the shape {shape:?} takes {size} bytes, and there are {there}");
        Ok(Self { name, shape, checksum: None, encoding, map, start: bytes.start })
    }

    /// Some of its rows as an array of their own. Panics if it is in Fortran order, or if the rows are out of range.
    pub fn slice_rows(&self, first: u64, count: u64) -> Self {
        assert!(!self.encoding.fortran && first + count <= self.rows());
        let start = self.start + (first * self.cols()) as usize * self.encoding.number.bytes();
        Self { shape: vec![count as usize, self.cols() as usize], checksum: None, start, ..self.clone() }
    }

    /// Refuses values that do not match their checksum, where the file has one.
    pub fn check_integrity(&self) -> Result<()> {
        let Some(expected) = self.checksum else { return Ok(()) };
        let whole = Region::whole(self.rows(), self.cols());
        let each = (ELEMENTS_PER_TASK as u64 / 4).div_ceil(whole.cols.max(1));
        let of_task = |first: u64| {
            checksum(first * whole.cols, &self.read(whole.slice_rows(first, each.min(whole.rows - first))))
        };
        let firsts = (0..whole.rows.div_ceil(each)).into_par_iter().map(|task| task * each);
        let actual = firsts.map(of_task).reduce(|| 0, u64::wrapping_add);
        require!(actual == expected, "{} is damaged: its values do not match their checksum", self.name);
        Ok(())
    }

    pub fn rows(&self) -> u64 {
        self.leading().iter().product::<usize>() as u64
    }

    pub fn cols(&self) -> u64 {
        self.shape.last().map_or(1, |&cols| cols as u64)
    }

    fn leading(&self) -> &[usize] {
        &self.shape[..self.shape.len().saturating_sub(1)]
    }

    /// The values in a region, row by row. Rows past the end wrap around to the first.
    pub fn read(&self, region: Region) -> Vec<f32> {
        let mut values = vec![0.0; region.elements()];
        self.copy(region.first_row, region.col_range(), DType::F32, bytemuck::cast_slice_mut(&mut values));
        values
    }

    /// Fills `out` with these columns of consecutive rows, as f32 or bf16. Rows past the end wrap around to the first.
    pub fn copy(&self, first_row: u64, cols: Range<u64>, dtype: DType, out: &mut [u8]) {
        let cols = cols.start as usize..cols.end as usize;
        let rows_per_task = ELEMENTS_PER_TASK.div_ceil(cols.len().max(1));
        let row_bytes = cols.len() * dtype.bytes() as usize;
        let task = |(task, out): (usize, &mut [u8])| {
            let first = first_row as usize + task * rows_per_task;
            let count = out.len() / row_bytes;
            let all = self.rows();
            let rows: Vec<usize> =
                (first..first + count).map(|row| self.row_offset(row % all as usize)).collect();
            match (dtype, self.encoding.number) {
                (DType::Bf16, NumberType::Bf16) => self.convert(&rows, &cols, out, |half: [u8; 2]| half),
                (DType::Bf16, _) => {
                    self.through_f32(&rows, &cols, out, |value| bf16::from_f32(value).to_le_bytes())
                }
                (DType::F32, _) => self.through_f32(&rows, &cols, out, f32::to_le_bytes),
                (DType::F16 | DType::U32 | DType::Fp8, _) => {
                    unreachable!("a model's inputs and weights are f32 or bf16")
                }
            }
        };
        if out.len() > rows_per_task * row_bytes {
            out.par_chunks_mut(rows_per_task * row_bytes).enumerate().for_each(task);
        } else if !out.is_empty() {
            task((0, out));
        }
    }

    /// The index in the file of a row's first element.
    fn row_offset(&self, mut row: usize) -> usize {
        if !self.encoding.fortran {
            return row * self.cols() as usize;
        }
        self.leading().iter().rfold(0, |place, &length| {
            let index = row % length;
            row /= length;
            place * length + index
        })
    }

    fn through_f32<const N: usize>(
        &self,
        rows: &[usize],
        cols: &Range<usize>,
        out: &mut [u8],
        to: impl Fn(f32) -> [u8; N],
    ) {
        match self.encoding.number {
            NumberType::F16 => self.convert(rows, cols, out, |bytes| to(f16::from_le_bytes(bytes).to_f32())),
            NumberType::Bf16 => {
                self.convert(rows, cols, out, |bytes| to(bf16::from_le_bytes(bytes).to_f32()))
            }
            NumberType::F32 => self.convert(rows, cols, out, |bytes| to(f32::from_le_bytes(bytes))),
            NumberType::F64 => self.convert(rows, cols, out, |bytes| to(f64::from_le_bytes(bytes) as f32)),
        }
    }

    /// Fills `out` with the columns `cols` of the rows whose first elements are at the indices `rows`. `each` converts
    /// one little-endian number to the output type.
    fn convert<const M: usize, const N: usize>(
        &self,
        rows: &[usize],
        cols: &Range<usize>,
        out: &mut [u8],
        each: impl Fn([u8; M]) -> [u8; N],
    ) {
        /// In Fortran order, this many columns are read side by side: their pages stay in the TLB.
        const BAND: usize = 32;
        let Encoding { big_endian, fortran, .. } = self.encoding;
        let numbers = self.map[self.start..].as_chunks::<M>().0;
        let out = out.as_chunks_mut::<N>().0;
        let swapped = |mut number: [u8; M]| {
            number.reverse();
            each(number)
        };
        let (band, step) = if fortran { (BAND, self.rows() as usize) } else { (cols.len(), 1) };
        for first in (0..cols.len()).step_by(band) {
            for (row, out) in rows.iter().zip(out.chunks_mut(cols.len())) {
                let from = &numbers[row + (cols.start + first) * step..];
                let to = &mut out[first..];
                if fortran || big_endian {
                    for (to, &from) in to.iter_mut().take(band).zip(from.iter().step_by(step)) {
                        *to = if big_endian { swapped(from) } else { each(from) };
                    }
                } else {
                    to.iter_mut().zip(from).for_each(|(to, &from)| *to = each(from));
                }
            }
        }
    }
}
