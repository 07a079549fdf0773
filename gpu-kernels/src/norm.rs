//! RMSNorm, `y = x * scale * gain` with `scale = 1 / sqrt(mean(x^2) + epsilon)` for each row, and its backward.
//!
//! A *team* of one to eight warps holds a row in its registers, so each element is read once. A row that is wider than
//! a block can hold is cut into *chunks*, and the block of each chunk reads the whole row for the row's sum.

use crate::matrix::Mat;
use crate::operands;
use crate::sweep::THREADS;

/// Vectors of a row that a thread holds.
const HELD: usize = 4;

/// Shared memory: a vector of eight sums for each thread, and two sets of a sum for each warp.
pub const SHARED_BYTES: u32 = THREADS * 32 + 2 * 4 * THREADS / 32;

operands! {
    /// The operands of `rms_norm`.
    Norm
    reads {
        /// `x`, `[tokens, width]`.
        input,
        /// One row, of the input's type.
        gain,
    }
    writes {
        /// `y`, shaped like `x`.
        out,
        /// `[tokens, 1]` in f32: each token's reciprocal RMS, which the backward pass reads.
        scales,
    }
    with {
        /// Added to the mean square.
        epsilon: f32,
    }
}

/// The matrices of `rms_norm_dgrad`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NormGradientArgs {
    /// `x`, `[tokens, width]`.
    pub input: Mat,
    /// `[1, width]`.
    pub gain: Mat,
    /// `[tokens, 1]` in f32, from the forward pass.
    pub scales: Mat,
    /// The gradient of `y`.
    pub gradient: Mat,
    /// Absent, or added to the gradient of `x`.
    pub residual: Mat,
    /// The gradient of `x`.
    pub out: Mat,
    /// `[runs, width]` in f32: the gain's gradient, summed over each run of tokens. A block takes a run.
    pub gain_terms: Mat,
    /// Tokens in a run.
    pub run_tokens: u64,
}

/// The argument of `rms_norm` and `rms_norm_dgrad`: their operands, and how their threads divide a row.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ByTeam<A> {
    /// The matrices.
    pub operands: A,
    /// Elements in a vector.
    pub vector_width: u32,
    /// A team has `1 << team_log2` threads.
    team_log2: u32,
    /// Blocks across a row.
    pub chunks: u32,
}

impl<A> ByTeam<A> {
    /// The smallest teams that hold rows of `width` elements.
    pub fn new(operands: A, width: u64, vector_width: u32) -> Self {
        let threads = width.div_ceil(u64::from(vector_width) * HELD as u64);
        let team = threads.next_power_of_two().clamp(32, THREADS.into());
        Self { operands, vector_width, team_log2: team.ilog2(), chunks: threads.div_ceil(team).max(1) as u32 }
    }

    /// Teams in a block.
    #[inline(always)]
    pub fn teams(&self) -> u32 {
        THREADS >> self.team_log2
    }
}

#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{F32, Scalar, for_element};
    use crate::ptx::*;
    use crate::rows::device::block_from_last;
    use core::array::from_fn;

    const WARP_SUMS_OFFSET: u32 = THREADS * 32;

    /// A thread's place in its team, for vectors of `N` elements.
    #[derive(Clone, Copy)]
    struct Member<const N: usize> {
        team_log2: u32,
        chunks: u32,
        /// The block's chunk of a row.
        chunk: u32,
        /// The block's index down the matrix.
        down: u32,
        width: u64,
    }

    impl<const N: usize> Member<N> {
        /// Columns in a vector from each lane of a warp.
        const STEP: u64 = 32 * N as u64;

        #[inline(always)]
        fn new<A>(args: &ByTeam<A>, width: u64) -> Self {
            let chunks = args.chunks.max(1);
            let block = block_from_last();
            Self { team_log2: args.team_log2, chunks, chunk: block % chunks, down: block / chunks, width }
        }

        #[inline(always)]
        fn team(&self) -> u32 {
            thread() >> self.team_log2
        }

        #[inline(always)]
        fn place(&self) -> u32 {
            thread() - (self.team() << self.team_log2)
        }

        /// The column of the first vector that thread `place` of a team holds of a chunk. A warp's vectors are
        /// contiguous, so each of a thread's vectors starts [`Self::STEP`] columns after the one before.
        #[inline(always)]
        fn first_col(&self, chunk: u32, place: u32) -> u64 {
            let warp = (u64::from(chunk) << (self.team_log2 - 5)) + u64::from(place / 32);
            warp * HELD as u64 * Self::STEP + u64::from(place % 32) * N as u64
        }

        /// The thread's part of a chunk of a row. It is empty unless the row `exists`.
        #[inline(always)]
        fn part(&self, row: u64, exists: bool, chunk: u32) -> RowPart<N> {
            let col = self.first_col(chunk, self.place());
            let vectors = self.width.saturating_sub(col).div_ceil(Self::STEP).min(HELD as u64) as u32;
            RowPart { row, col, vectors: if exists { vectors } else { 0 } }
        }

        /// The thread's partial sum over all chunks of a row, or `None` if the row has only one chunk. `add` adds one
        /// vector's term.
        #[inline(always)]
        fn term_of_all_chunks(
            &self,
            row: u64,
            exists: bool,
            add: impl Fn(f32, RowPart<N>, usize) -> f32,
        ) -> Option<f32> {
            if self.chunks == 1 {
                return None;
            }
            let mut term = 0.0;
            for chunk in 0..self.chunks {
                let part = self.part(row, exists, chunk);
                for nth in opaque(0)..part.vectors {
                    term = add(term, part, nth as usize);
                }
            }
            Some(term)
        }

        /// The sum of the team's terms. The whole block calls it, with a `call` that rises by one each time.
        #[inline(always)]
        unsafe fn team_sum(&self, call: u32, term: f32) -> f32 {
            let sum = warp_sum(term);
            let warps = 1 << (self.team_log2 - 5);
            if warps == 1 {
                return sum;
            }
            // Calls take the two sets in turn, so no warp overwrites what a slower one has still to read.
            let set = shared() + WARP_SUMS_OFFSET + call % 2 * 4 * THREADS / 32;
            store_shared(set + thread() / 32 * 4, 4, [sum.to_bits(); 4]);
            sync_block();
            let of_warp = load_shared_u32(set + 4 * (self.team() * warps + lane() % warps));
            warp_sum(if lane() < warps { f32::from_bits(of_warp) } else { 0.0 })
        }
    }

    /// The vectors that one thread has of a row.
    #[derive(Clone, Copy)]
    struct RowPart<const N: usize> {
        row: u64,
        col: u64,
        vectors: u32,
    }

    impl<const N: usize> RowPart<N> {
        #[inline(always)]
        fn has(&self, nth: usize) -> bool {
            (nth as u32) < self.vectors
        }

        #[inline(always)]
        fn address<T: Scalar>(&self, mat: &Mat, nth: usize) -> u64 {
            T::at(mat, self.row, self.col) + nth as u64 * Member::<N>::STEP * T::BYTES as u64
        }

        /// The same columns of the gain.
        #[inline(always)]
        fn of_gain(self) -> Self {
            Self { row: 0, ..self }
        }

        #[inline(always)]
        unsafe fn load<T: Scalar>(&self, mat: &Mat, nth: usize) -> Raw {
            load(self.address::<T>(mat, nth), N * T::BYTES)
        }

        /// Loads all of the thread's vectors, with zeros past the row's end.
        #[inline(always)]
        unsafe fn fetch<T: Scalar>(&self, mat: &Mat) -> [Raw; HELD] {
            let mut vectors = [[0; 4]; HELD];
            for nth in 0..HELD {
                if self.has(nth) {
                    vectors[nth] = self.load::<T>(mat, nth);
                }
            }
            vectors
        }

        #[inline(always)]
        unsafe fn put<T: Scalar>(&self, mat: &Mat, nth: usize, values: [f32; N]) {
            store(self.address::<T>(mat, nth), N * T::BYTES, T::narrow(values));
        }
    }

    /// Widens a vector again at each use. Kept between the two passes over a row, it would take twice the registers.
    #[inline(always)]
    fn widen_here<T: Scalar, const N: usize>(raw: Raw) -> [f32; N] {
        T::widen(raw.map(computed_here))
    }

    #[inline(always)]
    fn add_squares<T: Scalar, const N: usize>(sum: f32, x: Raw) -> f32 {
        add_dot::<T, N>(sum, T::widen(x), x)
    }

    #[inline(always)]
    unsafe fn forward<T: Scalar, const N: usize>(args: &ByTeam<Norm>) {
        let Norm { input, gain, out, scales, epsilon } = &args.operands;
        let member = Member::<N>::new(args, input.cols);
        let row = u64::from(member.down) * u64::from(args.teams()) + u64::from(member.team());
        let exists = row < input.rows;
        let own = member.part(row, exists, member.chunk);
        let of_all_chunks = member.term_of_all_chunks(row, exists, |sum, part, nth| {
            add_squares::<T, N>(sum, part.load::<T>(input, nth))
        });
        let x = own.fetch::<T>(input);
        let sum = member.team_sum(
            0,
            of_all_chunks.unwrap_or((0..HELD).fold(0.0, |sum, nth| add_squares::<T, N>(sum, x[nth]))),
        );
        let gain = own.of_gain().fetch::<T>(gain);
        let scale = reciprocal(sqrt(sum / input.cols as f32 + epsilon));
        if exists && member.place() == 0 && member.chunk == 0 {
            F32::put(scales, row, 0, [scale]);
        }
        for nth in 0..HELD {
            if own.has(nth) {
                let x = widen_here::<T, N>(x[nth]);
                own.put::<T>(out, nth, from_fn(|i| x[i] * scale * T::get(&gain[nth], i)));
            }
        }
    }

    /// The elementwise products of two vectors.
    #[inline(always)]
    fn products<T: Scalar, const N: usize>(a: Raw, b: Raw) -> [f32; N] {
        let [a, b] = [a, b].map(widen_here::<T, N>);
        from_fn(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn add_dot<T: Scalar, const N: usize>(sum: f32, a: [f32; N], b: Raw) -> f32 {
        (0..N).fold(sum, |sum, i| fma(a[i], T::get(&b, i), sum))
    }

    #[inline(always)]
    unsafe fn backward<T: Scalar, const N: usize>(args: &ByTeam<NormGradientArgs>) {
        let NormGradientArgs { input, gain, scales, gradient, residual, out, run_tokens, .. } =
            &args.operands;
        let member = Member::<N>::new(args, input.cols);
        let mut first = u64::from(member.down) * run_tokens;
        let end = input.rows.min(first + run_tokens);
        let per_element = 1.0 / input.cols as f32;
        let mut gain_terms = [[0.0; N]; HELD];
        let mut call = 0;
        while first < end {
            let row = first + u64::from(member.team());
            let exists = row < end;
            let own = member.part(row, exists, member.chunk);
            let of_all_chunks = member.term_of_all_chunks(
                row,
                exists,
                #[inline(always)]
                |dot, part, nth| {
                    let products =
                        products::<T, N>(part.load::<T>(input, nth), part.load::<T>(gradient, nth));
                    add_dot::<T, N>(dot, products, part.of_gain().load::<T>(gain, nth))
                },
            );
            let own_gain = |nth| own.of_gain().load::<T>(gain, nth);
            let x = own.fetch::<T>(input);
            let dy = own.fetch::<T>(gradient);
            let d_residual =
                member.part(row, exists && residual.is_present(), member.chunk).fetch::<T>(residual);
            let scale = load_f32(F32::at(scales, row.min(end - 1), 0));
            let mut dot = 0.0;
            for nth in 0..HELD {
                if own.has(nth) {
                    let products = products::<T, N>(x[nth], dy[nth]);
                    dot = add_dot::<T, N>(dot, products, own_gain(nth));
                    gain_terms[nth] = from_fn(|i| fma(products[i], scale, gain_terms[nth][i]));
                }
            }
            let dot = member.team_sum(call, of_all_chunks.unwrap_or(dot));
            let along_x = dot * scale * scale * per_element;
            for nth in 0..HELD {
                if own.has(nth) {
                    let [x, dy, d_residual, gain] =
                        [x[nth], dy[nth], d_residual[nth], own_gain(nth)].map(widen_here::<T, N>);
                    let across = |i: usize| fma(x[i], -along_x, dy[i] * gain[i]);
                    own.put::<T>(out, nth, from_fn(|i| fma(scale, across(i), d_residual[i])));
                }
            }
            first += u64::from(args.teams());
            call += 1;
        }
        for nth in 0..HELD {
            store_sum_of_teams(args, &member, nth, gain_terms[nth]);
        }
    }

    /// Adds up the teams' terms for their `nth` vectors, and stores them in the block's row. The whole block calls it.
    #[inline(always)]
    unsafe fn store_sum_of_teams<const N: usize>(
        args: &ByTeam<NormGradientArgs>,
        member: &Member<N>,
        nth: usize,
        terms: [f32; N],
    ) {
        for i in 0..N {
            store_shared(shared() + 4 * (thread() * N as u32 + i as u32), 4, [terms[i].to_bits(); 4]);
        }
        sync_block();
        let of_a_team = (N as u32) << member.team_log2;
        let mut index = thread();
        while index < of_a_team {
            let of_team = |team| f32::from_bits(load_shared_u32(shared() + 4 * (team * of_a_team + index)));
            let sum = (0..args.teams()).map(of_team).sum();
            let vector = member.first_col(member.chunk, index / N as u32) + nth as u64 * Member::<N>::STEP;
            if vector < member.width {
                F32::put(
                    &args.operands.gain_terms,
                    member.down.into(),
                    vector + u64::from(index % N as u32),
                    [sum],
                );
            }
            index += THREADS;
        }
        sync_block();
    }

    #[inline(always)]
    pub unsafe fn norm(args: KernelParam<ByTeam<Norm>>) {
        let args = args.read();
        for_element!(args.operands.input.dtype, args.vector_width, forward(&args));
    }

    #[inline(always)]
    pub unsafe fn dgrad(args: KernelParam<ByTeam<NormGradientArgs>>) {
        let args = args.read();
        for_element!(args.operands.input.dtype, args.vector_width, backward(&args));
    }
}
