//! Conversions between a matrix's bytes and f32 values, on the host.

use float8::F8E4M3;
use gpu_kernels::matrix::DType;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};
use rayon::prelude::*;
use std::sync::LazyLock;

/// The number that each byte stands for in E4M3.
static FP8_VALUES: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|byte| F8E4M3::from_bits(byte as u8).to_f32()));

/// Copies between equally long slices on all cores. One core alone is several times slower than a GPU's link.
pub fn copy_in_parallel(to: &mut [u8], from: &[u8]) {
    const TASK_BYTES: usize = 1 << 20;
    assert_eq!(to.len(), from.len());
    if from.len() <= TASK_BYTES {
        return to.copy_from_slice(from);
    }
    to.par_chunks_mut(TASK_BYTES)
        .zip(from.par_chunks(TASK_BYTES))
        .for_each(|(to, from)| to.copy_from_slice(from));
}

/// Appends the numbers that little-endian `bytes` hold.
pub fn decode_into(values: &mut Vec<f32>, dtype: DType, bytes: &[u8]) {
    let halves = bytes.as_chunks().0.iter();
    let words = bytes.as_chunks().0.iter();
    match dtype {
        DType::F32 => values.extend(words.map(|&word| f32::from_le_bytes(word))),
        DType::U32 => values.extend(words.map(|&word| u32::from_le_bytes(word) as f32)),
        DType::Bf16 => values.extend(halves.map(|&half| bf16::from_le_bytes(half).to_f32())),
        DType::Fp8 => values.extend(bytes.iter().map(|&byte| FP8_VALUES[usize::from(byte)])),
        // Whole slices of f16 convert a vector at a time.
        DType::F16 => {
            values.extend(halves.map(|&half| f16::from_le_bytes(half)).collect::<Vec<_>>().to_f32_vec())
        }
    }
}

/// The numbers that `bytes` hold.
pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = Vec::new();
    decode_into(&mut values, dtype, bytes);
    values
}

/// Fills `bytes` with the numbers, rounded to nearest.
pub fn encode_into(bytes: &mut [u8], dtype: DType, values: &[f32]) {
    fn fill<T: Copy, const N: usize>(bytes: &mut [u8], values: &[T], encode: impl Fn(T) -> [u8; N]) {
        bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(to, &value)| *to = encode(value));
    }
    match dtype {
        DType::F32 => fill(bytes, values, f32::to_le_bytes),
        DType::U32 => fill(bytes, values, |value| (value as u32).to_le_bytes()),
        DType::Bf16 => fill(bytes, values, |value| bf16::from_f32(value).to_le_bytes()),
        DType::F16 => fill(bytes, &Vec::from_f32_slice(values), f16::to_le_bytes),
        DType::Fp8 => fill(bytes, values, |value| [F8E4M3::from_f32(value).to_bits()]),
    }
}

/// The numbers as bytes, rounded to nearest.
pub fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.bytes() as usize];
    encode_into(&mut bytes, dtype, values);
    bytes
}

/// A number as it would be after a store and a load.
pub fn round(dtype: DType, value: f32) -> f32 {
    match dtype {
        DType::F32 | DType::U32 => value,
        DType::Bf16 => bf16::from_f32(value).to_f32(),
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::Fp8 => F8E4M3::from_f32(value).to_f32(),
    }
}

/// Returns the larger of two errors. NaN counts as the largest, so that it fails every tolerance.
pub fn worse(a: f64, b: f64) -> f64 {
    if a.is_nan() || b.is_nan() { f64::NAN } else { a.max(b) }
}
