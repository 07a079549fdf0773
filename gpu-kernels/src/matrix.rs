//! Element types and strided matrices, as kernels receive them.

/// The type of a matrix's elements.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE single precision.
    #[default]
    F32,
    /// bfloat16.
    Bf16,
    /// IEEE half precision. Only collectives take it.
    F16,
    /// Indices and counters.
    U32,
    /// E4M3. Such a matrix has scales beside it: see [`crate::fp8`].
    Fp8,
}

impl DType {
    /// The size of one element.
    pub const fn bytes(self) -> u64 {
        match self {
            // No kernel asks for FP8's size, so the device build leaves this arm out. With a third size, the compiler
            // would turn the match into a table in global memory.
            Self::Fp8 if cfg!(not(target_arch = "nvptx64")) => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::U32 | Self::Fp8 => 4,
        }
    }

    /// The name that flags and messages use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::U32 => "u32",
            Self::Fp8 => "fp8",
        }
    }
}

/// A row-major matrix. The default, at address 0, stands for an absent operand.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mat {
    /// Where the first element is.
    pub address: u64,
    /// The number of rows.
    pub rows: u64,
    /// The number of columns.
    pub cols: u64,
    /// Elements from the start of one row to the start of the next.
    pub stride: u64,
    /// The element type.
    pub dtype: DType,
}

impl Mat {
    /// A matrix whose rows follow each other with no gap.
    pub const fn dense(address: u64, dtype: DType, rows: u64, cols: u64) -> Self {
        Self { address, rows, cols, stride: cols, dtype }
    }

    /// Whether the operand was given.
    pub const fn is_present(&self) -> bool {
        self.address != 0
    }

    /// Whether it has no elements.
    pub const fn is_empty(&self) -> bool {
        self.rows == 0 || self.cols == 0
    }

    /// Whether its elements are one unbroken run.
    pub const fn is_dense(&self) -> bool {
        self.rows <= 1 || self.stride == self.cols
    }

    /// Bytes from the first element to the end of the last.
    pub const fn extent(&self) -> u64 {
        if self.is_empty() { 0 } else { ((self.rows - 1) * self.stride + self.cols) * self.dtype.bytes() }
    }

    /// The address of an element.
    pub const fn at(&self, row: u64, col: u64) -> u64 {
        self.address + (row * self.stride + col) * self.dtype.bytes()
    }

    /// Whether every row starts on a multiple of `vector_width` elements.
    pub const fn rows_align_to(&self, vector_width: u64) -> bool {
        self.address.is_multiple_of(vector_width * self.dtype.bytes())
            && (self.rows <= 1 || self.stride.is_multiple_of(vector_width))
    }

    /// Whether every row is a whole number of aligned vectors of `vector_width` elements.
    pub const fn splits_into(&self, vector_width: u64) -> bool {
        self.rows_align_to(vector_width) && self.cols.is_multiple_of(vector_width)
    }

    /// `count` rows from `first` on.
    pub const fn slice_rows(self, first: u64, count: u64) -> Self {
        Self { address: self.at(first, 0), rows: count, ..self }
    }

    /// `count` columns from `first` on.
    pub const fn slice_cols(self, first: u64, count: u64) -> Self {
        Self { address: self.at(0, first), cols: count, ..self }
    }

    /// A dense matrix as one row.
    pub const fn flattened(self) -> Self {
        Self::dense(self.address, self.dtype, 1, self.rows * self.cols)
    }
}
