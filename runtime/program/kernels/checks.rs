//! Checks of a matrix's shape and type, whose errors name the operand.

use crate::Result;
use crate::error::require;
use crate::program::{DType, Mat};

pub fn expect(name: &str, mat: &Mat, dtype: DType, rows: u64, cols: u64) -> Result<()> {
    require!(
        (mat.rows, mat.cols) == (rows, cols),
        "the {name} is {} x {}, but must be {rows} x {cols}",
        mat.rows,
        mat.cols
    );
    require!(mat.dtype == dtype, "the {name} is {}, but must be {}", mat.dtype.name(), dtype.name());
    Ok(())
}

/// Checks that an operand, if it is present, has the type and shape of `like`.
pub fn expect_like<'a>(name: &str, mat: impl Into<Option<&'a Mat>>, like: &Mat) -> Result<()> {
    mat.into().map_or(Ok(()), |mat| expect(name, mat, like.dtype, like.rows, like.cols))
}

pub fn expect_float(name: &str, mat: &Mat) -> Result<()> {
    require!(
        matches!(mat.dtype, DType::F32 | DType::Bf16),
        "the {name} is {}, not f32 or bf16",
        mat.dtype.name()
    );
    Ok(())
}

/// Checks for a dense matrix of `count` elements, in any shape.
pub fn expect_list(name: &str, mat: &Mat, dtype: DType, count: u64) -> Result<()> {
    require!(mat.is_dense(), "the {name} must have no gaps between its rows");
    expect(name, &mat.flattened(), dtype, 1, count)
}

/// Checks for a dense matrix of one column.
pub fn expect_column(name: &str, mat: &Mat, dtype: DType, rows: u64) -> Result<()> {
    expect(name, mat, dtype, rows, 1).and(expect_list(name, mat, dtype, rows))
}
