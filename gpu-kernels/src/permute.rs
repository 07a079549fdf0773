//! Packing rows into the order that an all-to-all sends them in, and unpacking what comes back.
//!
//! Both only gather, so neither needs atomics. Each is the other's backward, with the inverse index.

use crate::matrix::Mat;
use crate::sweep::Sweep;

/// Vectors that a thread takes.
pub const DEPTH: usize = 2;

/// The argument of `pack` and `unpack`: `out[r] = sum over j of weights[r, j] * input[index[r, j]]`.
///
/// An index past the input's last row stands for a row of zeros, which is how padding is written.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PermuteArgs {
    /// The rows to choose from.
    pub input: Mat,
    /// A row of `u32` for each row of the output. `pack` takes one column.
    pub index: Mat,
    /// f32, shaped like the index, or absent for 1. Only `unpack` reads it.
    pub weights: Mat,
    /// Absent, or what `unpack` adds to its rounded sums.
    pub addend: Mat,
    /// The chosen rows.
    pub out: Mat,
    /// The address of a `u32` row count, or 0 for no limit. `pack` does not write the output's rows from that count on.
    pub limit: u64,
    /// How the threads divide the output.
    pub sweep: Sweep,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{F32, Scalar, add, for_element};
    use crate::ptx::{self, KernelParam, Raw, block, fma, load_f32, load_u32, thread};

    /// For each of a thread's output vectors, starts loading the source vectors and weights of `C` columns of the
    /// index, from column `first` on.
    #[inline(always)]
    unsafe fn fetch<T: Scalar, const N: usize, const C: usize>(
        args: &PermuteArgs,
        places: &[Option<(u64, u64)>; DEPTH],
        first: u64,
    ) -> [[(Raw, f32); C]; DEPTH] {
        let mut sources = [[(u32::MAX, 1.0); C]; DEPTH];
        for turn in 0..DEPTH {
            for c in 0..C {
                let choice = first + c as u64;
                if let Some((row, _)) = places[turn].filter(|_| c == 0 || choice < args.index.cols) {
                    sources[turn][c].0 = load_u32(F32::at(&args.index, row, choice));
                    if args.weights.is_present() {
                        sources[turn][c].1 = load_f32(F32::at(&args.weights, row, choice));
                    }
                }
            }
        }
        let mut fetched = [[([0; 4], 0.0); C]; DEPTH];
        for turn in 0..DEPTH {
            for c in 0..C {
                let (source, weight) = sources[turn][c];
                if let Some((_, col)) = places[turn].filter(|_| u64::from(source) < args.input.rows) {
                    fetched[turn][c] = (T::fetch::<N>(&args.input, source.into(), col), weight);
                }
            }
        }
        fetched
    }

    #[inline(always)]
    fn places(args: &PermuteArgs) -> [Option<(u64, u64)>; DEPTH] {
        core::array::from_fn(|turn| args.sweep.place(block(), thread(), turn as u32))
    }

    #[inline(always)]
    unsafe fn copy<T: Scalar, const N: usize>(args: &PermuteArgs) {
        let limit = if args.limit == 0 { u64::MAX } else { load_u32(args.limit).into() };
        let places = places(args).map(|place| place.filter(|&(row, _)| row < limit));
        let fetched = fetch::<T, N, 1>(args, &places, 0);
        for turn in 0..DEPTH {
            if let Some((row, col)) = places[turn] {
                ptx::store(T::at(&args.out, row, col), N * T::BYTES, fetched[turn][0].0);
            }
        }
    }

    #[inline(always)]
    unsafe fn combine<T: Scalar, const N: usize>(args: &PermuteArgs) {
        let places = places(args);
        let mut sums = [[0.0; N]; DEPTH];
        for pair in 0..args.index.cols.div_ceil(2) {
            let fetched = fetch::<T, N, 2>(args, &places, 2 * pair);
            for turn in 0..DEPTH {
                for (row, weight) in fetched[turn] {
                    sums[turn] = core::array::from_fn(|i| fma(weight, T::get(&row, i), sums[turn][i]));
                }
            }
        }
        if args.addend.is_present() {
            let fetched =
                places.map(|place| place.map_or([0; 4], |(row, col)| T::fetch::<N>(&args.addend, row, col)));
            sums = core::array::from_fn(|turn| add(T::round(sums[turn]), T::widen(fetched[turn])));
        }
        for turn in 0..DEPTH {
            if let Some((row, col)) = places[turn] {
                T::put(&args.out, row, col, sums[turn]);
            }
        }
    }

    #[inline(always)]
    pub unsafe fn pack(args: KernelParam<PermuteArgs>) {
        let args = PermuteArgs { weights: Mat::default(), ..args.read() };
        for_element!(args.out.dtype, args.sweep.vector_width, copy(&args));
    }

    #[inline(always)]
    pub unsafe fn unpack(args: KernelParam<PermuteArgs>) {
        let args = args.read();
        for_element!(args.out.dtype, args.sweep.vector_width, combine(&args));
    }
}
