//! The token embedding and its gradient.
//!
//! The gradient adds the rows of equal tokens in the order of their *places*, which are their indices in the batch. It
//! uses no atomics:
//!
//! 1. [`SortRuns`] and [`MergeRuns`] list the batch's `(token, place)` entries in order.
//! 2. The list is cut into chunks. Where a token's entries run on from one chunk into the next, `embedding_carries`
//!    sums those in the later chunk. So a token that fills the batch is still shared among many threads.
//! 3. In `embedding_gradient`, each token's first entry sums its own chunk's rows and then the later chunks' carries.

use crate::matrix::Mat;
use crate::operands;
use crate::operands::{ElementAccess, PerThread};
use crate::sweep::Sweep;

/// Entries that [`SortRuns`] sorts together.
pub const RUN: u64 = 512;

/// Entries in a chunk of the sorted list.
pub const CHUNK: u64 = 64;

/// Vectors that a thread of `embedding` or `zero` takes.
pub const DEPTH: usize = 2;

operands! {
    /// Looks each token up in a table, or in one rank's rows of it.
    Embedding
    reads {
        /// `[rows, width]` in f32 or bf16: the rows of the tokens from `first_token` on. It may have none.
        weight,
        /// `[tokens, 1]` in u32.
        tokens,
    }
    writes {
        /// `[tokens, width]`, of the weight's type. A token that has no row in `weight` gets zeros.
        out,
    }
    with {
        /// The token of the weight's first row.
        first_token: u32,
    }
}

/// The argument of a kernel that sweeps over a matrix.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Swept<A> {
    /// What it works on.
    pub operands: A,
    /// How its threads divide the matrix.
    pub sweep: Sweep,
}

operands! {
    /// The argument of `sort_token_runs`. Each thread counts the entries of its run that come before its own.
    SortRuns
    reads {
        /// `[tokens, 1]` in u32.
        tokens,
    }
    writes {
        /// `[tokens, 2]` in u32: a token and its place, in order within each run.
        runs,
    }
}

impl PerThread for SortRuns {
    fn threads(&self) -> u64 {
        self.tokens.rows
    }

    #[inline(always)]
    fn work<C: ElementAccess>(&self, memory: &mut C, place: u64) {
        let token = memory.word(&self.tokens, place, 0);
        let first = place / RUN * RUN;
        let mut row = first;
        for other in first..self.tokens.rows.min(first + RUN) {
            row += u64::from((memory.word(&self.tokens, other, 0), other) < (token, place));
        }
        memory.set_word(&self.runs, row, 0, token);
        memory.set_word(&self.runs, row, 1, place as u32);
    }
}

operands! {
    /// The argument of `merge_token_runs`. Each thread searches every other run for the entries before its own.
    MergeRuns
    reads {
        /// `[tokens, 2]` in u32, from [`SortRuns`].
        runs,
    }
    writes {
        /// `[tokens, 2]` in u32: the same entries, all in order.
        sorted,
    }
}

impl PerThread for MergeRuns {
    fn threads(&self) -> u64 {
        self.runs.rows
    }

    #[inline(always)]
    fn work<C: ElementAccess>(&self, memory: &mut C, entry: u64) {
        let token = memory.word(&self.runs, entry, 0);
        let mut row = 0;
        for run in 0..self.runs.rows.div_ceil(RUN) {
            let mut low = run * RUN;
            let mut high = self.runs.rows.min(low + RUN);
            while low < high {
                // Equal tokens are already in the order of their places, within a run and between runs.
                let middle = (low + high) / 2;
                if (memory.word(&self.runs, middle, 0), middle) < (token, entry) {
                    low = middle + 1;
                } else {
                    high = middle;
                }
            }
            row += low - run * RUN;
        }
        let place = memory.word(&self.runs, entry, 1);
        memory.set_word(&self.sorted, row, 0, token);
        memory.set_word(&self.sorted, row, 1, place);
    }
}

/// The operands of `embedding_carries`, which sweeps over `carries`, and of `embedding_gradient`, which sweeps over
/// the shape of `gradient`. In both a thread takes one vector of four elements, or one element.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct TokenSums {
    /// `[tokens, width]` in f32 or bf16: the gradient of the embedding's output.
    pub gradient: Mat,
    /// `[tokens, 2]` in u32, from [`MergeRuns`].
    pub sorted: Mat,
    /// `[chunks, width]` in f32. A row is written only if its chunk starts with the token that ends the one before.
    pub carries: Mat,
    /// `[rows, width]` in f32: the weight's gradient, which is added to.
    pub out: Mat,
    /// The token of its first row.
    pub first_token: u32,
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Bf16, F32, Scalar, add, for_element};
    use crate::matrix::DType;
    use crate::ptx::{self, KernelParam, block, load_u32, thread};

    /// Rows that a thread of the gradient has in flight.
    const IN_FLIGHT: usize = 4;

    /// A token's row in a matrix that starts at `first_token`, if it has one.
    #[inline(always)]
    fn row_of(token: u32, first_token: u32, mat: &Mat) -> Option<u64> {
        token.checked_sub(first_token).map(u64::from).filter(|&row| row < mat.rows)
    }

    #[inline(always)]
    unsafe fn look_up<T: Scalar, const N: usize>(args: &Swept<Embedding>) {
        let Embedding { weight, tokens, out, first_token } = &args.operands;
        args.sweep.visit::<DEPTH, _>(
            block(),
            |row, col| {
                row_of(load_u32(F32::at(tokens, row, 0)), *first_token, weight)
                    .map_or([0; 4], |source| T::fetch::<N>(weight, source, col))
            },
            |row, col, raw| ptx::store(T::at(out, row, col), N * T::BYTES, raw),
        );
    }

    impl TokenSums {
        #[inline(always)]
        unsafe fn token(&self, entry: u64) -> u32 {
            load_u32(F32::at(&self.sorted, entry, 0))
        }

        /// Adds to `sums` a vector for each of the entries `first`, `first + step` and so on below `end`, for as
        /// long as they hold `token`. `row` gives an entry's row of `source`.
        #[inline(always)]
        unsafe fn add_while_equal<T: Scalar, const N: usize>(
            &self,
            mut sums: [f32; N],
            token: u32,
            (mut first, step, end): (u64, u64, u64),
            (source, col): (&Mat, u64),
            row: impl Fn(u64, u32) -> u64,
        ) -> [f32; N] {
            while first < end {
                let entry = |turn: usize| first + turn as u64 * step;
                let mut entries = [[!token, 0, 0, 0]; IN_FLIGHT];
                for turn in 0..IN_FLIGHT {
                    if entry(turn) < end {
                        entries[turn] = F32::fetch::<2>(&self.sorted, entry(turn), 0);
                    }
                }
                let mut fetched = [[0; 4]; IN_FLIGHT];
                for turn in 0..IN_FLIGHT {
                    if entries[turn][0] == token {
                        fetched[turn] = T::fetch::<N>(source, row(entry(turn), entries[turn][1]), col);
                    }
                }
                sums = fetched.iter().fold(sums, |sums, &raw| add(sums, T::widen(raw)));
                if entries[IN_FLIGHT - 1][0] != token {
                    break;
                }
                first += IN_FLIGHT as u64 * step;
            }
            sums
        }

        /// The sum of a token's rows of the gradient, from one of its entries to the end of that entry's chunk.
        #[inline(always)]
        unsafe fn sum_in_chunk<T: Scalar, const N: usize>(
            &self,
            token: u32,
            entry: u64,
            col: u64,
        ) -> [f32; N] {
            let entries = (entry, 1, self.sorted.rows.min((entry / CHUNK + 1) * CHUNK));
            self.add_while_equal::<T, N>([0.0; N], token, entries, (&self.gradient, col), |_, place| {
                place.into()
            })
        }
    }

    #[inline(always)]
    unsafe fn carry<T: Scalar, const N: usize>(Swept { operands: args, sweep }: &Swept<TokenSums>) {
        let Some((chunk, col)) = sweep.place(block(), thread(), 0) else { return };
        let entry = chunk * CHUNK;
        let token = args.token(entry);
        if chunk > 0 && args.token(entry - 1) == token && row_of(token, args.first_token, &args.out).is_some()
        {
            F32::put(&args.carries, chunk, col, args.sum_in_chunk::<T, N>(token, entry, col));
        }
    }

    #[inline(always)]
    unsafe fn total<T: Scalar, const N: usize>(Swept { operands: args, sweep }: &Swept<TokenSums>) {
        let Some((entry, col)) = sweep.place(block(), thread(), 0) else { return };
        let token = args.token(entry);
        let Some(row) = row_of(token, args.first_token, &args.out) else { return };
        if entry > 0 && args.token(entry - 1) == token {
            return;
        }
        let old = F32::fetch::<N>(&args.out, row, col);
        let own = args.sum_in_chunk::<T, N>(token, entry, col);
        let later_chunks = ((entry / CHUNK + 1) * CHUNK, CHUNK, args.sorted.rows);
        let sums =
            args.add_while_equal::<F32, N>(own, token, later_chunks, (&args.carries, col), |entry, _| {
                entry / CHUNK
            });
        F32::put(&args.out, row, col, add(F32::widen(old), sums));
    }

    /// Calls a body with the gradient's type and the sweep's vector width.
    macro_rules! for_gradient {
        ($args:expr, $body:ident) => {{
            let args = $args.read();
            match (args.operands.gradient.dtype, args.sweep.vector_width) {
                (DType::Bf16, 1) => $body::<Bf16, 1>(&args),
                (DType::Bf16, _) => $body::<Bf16, 4>(&args),
                (DType::F32 | DType::F16 | DType::U32 | DType::Fp8, 1) => $body::<F32, 1>(&args),
                (DType::F32 | DType::F16 | DType::U32 | DType::Fp8, _) => $body::<F32, 4>(&args),
            }
        }};
    }

    #[inline(always)]
    pub unsafe fn embedding(args: KernelParam<Swept<Embedding>>) {
        let args = args.read();
        for_element!(args.operands.out.dtype, args.sweep.vector_width, look_up(&args));
    }

    #[inline(always)]
    pub unsafe fn carries(args: KernelParam<Swept<TokenSums>>) {
        for_gradient!(args, carry);
    }

    #[inline(always)]
    pub unsafe fn gradient(args: KernelParam<Swept<TokenSums>>) {
        for_gradient!(args, total);
    }

    /// Fills a matrix of f32 with zeros.
    #[inline(always)]
    pub unsafe fn zero(args: KernelParam<Swept<Mat>>) {
        let Swept { operands: out, sweep } = args.read();
        sweep.visit::<DEPTH, _>(
            block(),
            |_, _| (),
            |row, col, ()| {
                if sweep.vector_width == 1 {
                    F32::put(&out, row, col, [0.0])
                } else {
                    F32::put(&out, row, col, [0.0; 4])
                }
            },
        );
    }
}
