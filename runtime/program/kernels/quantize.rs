//! Rounding a matrix to FP8, and how such a matrix lies in memory.

use super::checks::expect;
use super::host_rows::SharedMemory;
use super::{HostMemory, KernelOp, LaunchList};
use crate::Result;
use crate::error::require;
use crate::program::Access::{self, Read, Write};
use crate::program::{DType, Mat};
use gpu_kernels::fp8::{self, Fp8Copies, QuantizeArgs, Quantized, Scale, magnitude};
use gpu_kernels::table;

const BLOCK: u64 = fp8::BLOCK as u64;
/// Widths are multiples of this.
pub const FP8_ALIGNMENT: u64 = fp8::PATCH as u64;
/// A line of L2, on which a row's values and its scales both start.
const LINE_BYTES: u64 = 128;
/// The longest side of a matrix: the kernel counts rows and columns in 32 bits.
const MAX_SIDE: u64 = 1 << 31;

/// Which elements of an FP8 matrix share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fp8Scaling {
    /// 128 columns of one row. This suits activations, because no token then affects another's rounding.
    Rows,
    /// 128 columns of 128 rows. The second operand of a GEMM must be scaled this way.
    Blocks,
}

/// An FP8 matrix in one piece of memory, its *storage*. Each row of that has a row's values and then its scales, so
/// whatever moves whole rows moves their scales too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fp8Shape {
    pub rows: u64,
    pub cols: u64,
    pub scaling: Fp8Scaling,
}

impl Fp8Shape {
    /// The shape of [`Quantize::transposed`], for an input with these sides.
    pub fn of_transpose(rows: u64, cols: u64) -> Self {
        Self { rows: cols, cols: rows.next_multiple_of(FP8_ALIGNMENT), scaling: Fp8Scaling::Blocks }
    }

    fn scale_rows(self) -> u64 {
        if self.scaling == Fp8Scaling::Rows { self.rows } else { self.rows.div_ceil(BLOCK) }
    }

    fn scale_cols(self) -> u64 {
        self.cols.div_ceil(BLOCK)
    }

    /// The storage at an address. Its type is f32, whose bits collectives and copies leave alone.
    pub fn storage(self, address: u64) -> Mat {
        let bytes = [self.cols, 4 * self.scale_cols()].map(|bytes| bytes.next_multiple_of(LINE_BYTES));
        Mat::dense(address, DType::F32, self.rows, (bytes[0] + bytes[1]) / 4)
    }

    /// The matrix whose storage is at an address.
    pub fn at(self, address: u64) -> Quantized {
        let storage = self.storage(address);
        let values = Mat { cols: self.cols, stride: 4 * storage.stride, dtype: DType::Fp8, ..storage };
        let of_rows = storage.slice_cols(self.cols.next_multiple_of(LINE_BYTES) / 4, self.scale_cols());
        let apart = if self.scaling == Fp8Scaling::Rows { 1 } else { BLOCK };
        Quantized {
            values,
            scales: Mat { rows: self.scale_rows(), stride: apart * storage.stride, ..of_rows },
        }
    }

    /// Checks that a matrix has this shape, wherever its values and scales lie.
    fn expect(self, name: &str, Quantized { values, scales }: &Quantized) -> Result<()> {
        expect(name, values, DType::Fp8, self.rows, self.cols)?;
        require!(
            values.rows_align_to(FP8_ALIGNMENT),
            "the {name}'s rows must be aligned to {FP8_ALIGNMENT} bytes"
        );
        expect(
            &format!("{name}'s matrix of scales"),
            scales,
            DType::F32,
            self.scale_rows(),
            self.scale_cols(),
        )
    }
}

/// Rounds a matrix to FP8, as it is or transposed or both, in one pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantize<M = Mat> {
    /// A bf16 matrix or, if `input_scales` is given, an FP8 matrix with [`Fp8Scaling::Rows`].
    pub input: M,
    pub input_scales: Option<M>,
    /// The shape of its scales says which [`Fp8Scaling`] it gets.
    pub out: Option<Quantized<M>>,
    /// The transposed copy, in the shape [`Fp8Shape::of_transpose`]. The columns past the input's last row get zeros.
    pub transposed: Option<Quantized<M>>,
}

impl<M: Copy> Quantize<M> {
    pub(super) fn map<N>(&self, mut f: impl FnMut(M, Access) -> N) -> Quantize<N> {
        Quantize {
            input: f(self.input, Read),
            input_scales: self.input_scales.map(|scales| f(scales, Read)),
            out: map_copy(self.out, &mut f),
            transposed: map_copy(self.transposed, &mut f),
        }
    }
}

/// Passes the matrices of a copy that a kernel writes through `f`.
pub(super) fn map_copy<M, N>(
    copy: Option<Quantized<M>>,
    f: &mut impl FnMut(M, Access) -> N,
) -> Option<Quantized<N>> {
    copy.map(|copy| Quantized { values: f(copy.values, Write), scales: f(copy.scales, Write) })
}

impl Quantize {
    /// Its results as device code takes them.
    pub(super) fn copies(&self) -> Fp8Copies {
        Fp8Copies { out: self.out.unwrap_or_default(), transposed: self.transposed.unwrap_or_default() }
    }
}

impl KernelOp for Quantize {
    fn name(&self) -> &'static str {
        "quantize"
    }

    fn validate(&self) -> Result<()> {
        let Mat { rows, cols, .. } = self.input;
        require!(
            cols > 0 && self.input.splits_into(FP8_ALIGNMENT),
            "the input is {rows} x {cols}, and each row must be a multiple of {FP8_ALIGNMENT} elements, aligned to as many"
        );
        require!(rows.max(cols) <= MAX_SIDE, "{rows} x {cols} has a side over {MAX_SIDE}");
        let shape = |scaling| Fp8Shape { rows, cols, scaling };
        match self.input_scales {
            None => expect("input", &self.input, DType::Bf16, rows, cols)?,
            Some(scales) => {
                shape(Fp8Scaling::Rows).expect("input", &Quantized { values: self.input, scales })?
            }
        }
        if let Some(out) = &self.out {
            shape(if out.scales.rows == rows { Fp8Scaling::Rows } else { Fp8Scaling::Blocks })
                .expect("output", out)?;
        }
        self.transposed
            .map_or(Ok(()), |out| Fp8Shape::of_transpose(rows, cols).expect("transposed output", &out))
    }

    fn run_on_cpu(&self, memory: &mut HostMemory) {
        let Mat { rows, cols, .. } = self.input;
        let mut elements = Vec::new();
        // SAFETY: no other core has the memory.
        unsafe {
            read_scaled(&SharedMemory::new(memory), &self.input, self.input_scales, 0..rows, &mut elements)
        };
        let element =
            |row: u64, col: u64| if row < rows { elements[(row * cols + col) as usize] } else { 0.0 };
        if let Some(out) = &self.out {
            round_into(memory, out, element);
        }
        if let Some(out) = &self.transposed {
            round_into(memory, out, |row, col| element(col, row));
        }
    }

    fn launch(&self, launches: &mut impl LaunchList) -> Result<()> {
        require_fp8_kernels(launches.runs_wgmma())?;
        let args = QuantizeArgs {
            input: Quantized { values: self.input, scales: self.input_scales.unwrap_or_default() },
            copies: self.copies(),
        };
        let entry = if self.input_scales.is_some() { table::quantize_from_fp8 } else { table::quantize };
        launches.push(entry, self.input.rows.div_ceil(BLOCK) * self.input.cols.div_ceil(BLOCK), args)
    }
}

/// Refuses a GPU that cannot run the FP8 kernels.
pub fn require_fp8_kernels(runs_wgmma: bool) -> Result<()> {
    require!(
        runs_wgmma,
        "FP8 needs a Hopper GPU, such as an H100, on which the mma.sync loop is not forced: use bf16"
    );
    Ok(())
}

/// Replaces `elements` with some rows of a matrix, times their scales if it has any.
///
/// # Safety
/// No other core may be writing either matrix.
pub(super) unsafe fn read_scaled(
    memory: &SharedMemory,
    values: &Mat,
    scales: Option<Mat>,
    rows: std::ops::Range<u64>,
    elements: &mut Vec<f32>,
) {
    // SAFETY: passed on to the caller.
    unsafe { memory.read(&values.slice_rows(rows.start, rows.end - rows.start), elements) };
    let Some(scales) = scales else { return };
    let operand = Quantized { values: *values, scales };
    let mut of_row = Vec::new();
    for (row, elements) in rows.zip(elements.chunks_mut(values.cols as usize)) {
        // SAFETY: passed on to the caller.
        unsafe { memory.read(&scales.slice_rows(operand.scale_row(row), 1), &mut of_row) };
        for (block, scale) in elements.chunks_mut(BLOCK as usize).zip(of_row.iter().cycle()) {
            block.iter_mut().for_each(|element| *element *= scale);
        }
    }
}

/// Quantizes the values `element(row, col)` into `out`, choosing a scale for each block.
fn round_into(memory: &mut HostMemory, out: &Quantized, element: impl Fn(u64, u64) -> f32) {
    let Quantized { values, scales } = out;
    let height = 1 << out.shared_rows_log2();
    for down in 0..scales.rows {
        let rows = down * height..values.rows.min((down + 1) * height);
        for across in 0..scales.cols {
            let cols = across * BLOCK..values.cols.min((across + 1) * BLOCK);
            let mut block = Vec::new();
            rows.clone().for_each(|row| block.extend(cols.clone().map(|col| element(row, col))));
            let Scale { scale, reciprocal } =
                Scale::covering(block.iter().copied().map(magnitude).fold(0, u32::max));
            block.iter_mut().for_each(|element| *element *= reciprocal);
            let part = values
                .slice_rows(rows.start, rows.end - rows.start)
                .slice_cols(cols.start, cols.end - cols.start);
            memory.write(&part, &block);
            memory.write(&scales.slice_rows(down, 1).slice_cols(across, 1), &[scale]);
        }
    }
}
