//! Softmax cross-entropy over a chunk of logits, which become their own gradient.
//!
//! A rank with the whole vocabulary runs [`CrossEntropy`]. With a shard of it, a rank runs [`LogitStatistics`], gathers
//! all ranks' statistics, and then runs [`CrossEntropyLoss`] and [`CrossEntropyGradient`]. Evaluation needs only
//! [`LogitStatistics`] and [`CrossEntropyLoss`], on one rank too.
//!
//! A token whose label is [`IGNORED`] has a loss and a gradient of exactly 0, and its logits are not read. Any other
//! label outside the vocabulary gives an infinite loss. Rows may have any stride, and padding is never touched.

use crate::entry::BlockShape;
use crate::math::{exp2, fma, ln};
use crate::matrix::Mat;
use crate::operands;
use crate::operands::{ElementAccess, PerThread};
use core::f32::consts::LOG2_E;

/// The label of a token that has no target.
pub const IGNORED: u32 = u32::MAX;

/// The columns of a token's statistics: its largest logit, its sum of `exp(logit - largest)`, and its label's logit.
pub const STATISTICS: u64 = 3;

/// Threads in a block of every kernel here but `cross_entropy_wide`.
pub(crate) const THREADS: u32 = 512;

/// Shared memory for the warps' maxima and sums.
const REDUCTION_BYTES: u32 = 256;

/// The most of its row that a block keeps in shared memory between its two passes. Every GPU from sm_80 up has room.
pub const CACHE_BYTES: u32 = 96 * 1024;

/// The block shape of the kernels that read a row once.
pub(crate) const ONE_PASS: BlockShape =
    BlockShape { threads: THREADS, shared_bytes: REDUCTION_BYTES, resident: 2, calls_griddep_wait: false };

/// The block shape of `cross_entropy`.
pub(crate) const CACHING: BlockShape = BlockShape { shared_bytes: REDUCTION_BYTES + CACHE_BYTES, ..ONE_PASS };

/// The block shape of `cross_entropy_wide`. An SM holds only one such block, which halves the number of long rows that
/// must stay in L2 between their two passes.
pub(crate) const WIDE: BlockShape = BlockShape { threads: 1024, resident: 1, ..CACHING };

operands! {
    /// Each token's loss, and its logits' gradient in place, where one rank has the whole vocabulary.
    CrossEntropy
    reads {
        /// `[tokens, 1]` in u32: each token's target, or [`IGNORED`].
        labels,
        /// In f32, the gradient of each token's loss: `[1, 1]` for all, such as 1 / targets, or `[tokens, 1]`.
        scale,
    }
    writes {
        /// `[tokens, vocabulary]` in f32 or bf16. They become `scale * (softmax(logits) - one_hot(label))`.
        logits,
        /// `[tokens, 1]` in f32: each token's loss, not scaled.
        losses,
    }
}

operands! {
    /// What the other ranks must know of this rank's shard of the logits.
    LogitStatistics
    reads {
        /// `[tokens, shard]` in f32 or bf16. The shard may be empty.
        logits,
        /// `[tokens, 1]` in u32: each token's target in the whole vocabulary, or [`IGNORED`].
        labels,
    }
    writes {
        /// `[tokens, STATISTICS]` in f32. The label's logit is minus infinity if it lies in another shard.
        out,
    }
    with {
        /// The token of the shard's first column.
        first_token: u32,
    }
}

operands! {
    /// Each token's loss, from all shards' statistics.
    CrossEntropyLoss
    reads {
        /// `[ranks * tokens, STATISTICS]`: each rank's [`LogitStatistics`], stacked in rank order.
        statistics,
        /// `[tokens, 1]` in u32: each token's target, or [`IGNORED`].
        labels,
    }
    writes {
        /// `[tokens, 1]` in f32. Every rank gets the same bits.
        losses,
    }
}

operands! {
    /// Turns one shard of the logits into its gradient, given all shards' statistics.
    CrossEntropyGradient
    reads {
        /// `[ranks * tokens, STATISTICS]`: each rank's [`LogitStatistics`], stacked in rank order.
        statistics,
        /// `[tokens, 1]` in u32: each token's target in the whole vocabulary, or [`IGNORED`].
        labels,
        /// In f32, the gradient of each token's loss: `[1, 1]` for all, such as 1 / targets, or `[tokens, 1]`.
        scale,
    }
    writes {
        /// `[tokens, shard]` in f32 or bf16. They become `scale * (softmax(logits) - one_hot(label))`.
        logits,
    }
    with {
        /// The token of the shard's first column.
        first_token: u32,
    }
}

/// The softmax statistics of a subset of one token's logits.
#[derive(Clone, Copy, Debug)]
pub struct Statistics {
    /// The largest logit. It is never below `f32::MIN`, so that logits of minus infinity do not make a NaN.
    pub max: f32,
    /// The sum of [`Self::exp`] over them.
    pub sum: f32,
    /// The label's logit, or minus infinity if it is not among them.
    pub label_logit: f32,
}

impl Statistics {
    /// The statistics of an empty set of logits.
    pub const EMPTY: Self = Self { max: f32::MIN, sum: 0.0, label_logit: f32::NEG_INFINITY };

    /// `exp(logit - max)`.
    #[inline(always)]
    pub fn exp(&self, logit: f32) -> f32 {
        exp2((logit - self.max) * LOG2_E)
    }

    /// The statistics of the union of both sets of logits.
    #[inline(always)]
    pub fn merge(self, other: Self) -> Self {
        let label_logit = self.label_logit.max(other.label_logit);
        let both = Self { max: self.max.max(other.max), sum: 0.0, label_logit };
        Self { sum: fma(self.sum, both.exp(self.max), other.sum * both.exp(other.max)), ..both }
    }

    /// Merges one token's rows of the ranks' stacked statistics, in rank order.
    #[inline(always)]
    pub fn of_all_ranks(memory: &impl ElementAccess, stacked: &Mat, tokens: u64, mut row: u64) -> Self {
        let mut all = Self::EMPTY;
        while row < stacked.rows {
            let [max, sum, label_logit] = [0, 1, 2].map(|col| memory.number(stacked, row, col));
            all = all.merge(Self { max, sum, label_logit });
            row += tokens;
        }
        all
    }

    /// The loss, where these are the statistics of the whole vocabulary.
    #[inline(always)]
    pub fn loss(&self) -> f32 {
        // `ln` would turn a NaN into a number.
        if self.sum > 0.0 { self.max - self.label_logit + ln(self.sum) } else { f32::NAN }
    }
}

/// A token's scale, from an operand that has one row for all tokens or a row for each.
#[inline(always)]
pub fn scale_of(memory: &impl ElementAccess, scale: &Mat, token: u64) -> f32 {
    memory.number(scale, if scale.rows == 1 { 0 } else { token }, 0)
}

impl PerThread for CrossEntropyLoss {
    fn threads(&self) -> u64 {
        self.labels.rows
    }

    #[inline(always)]
    fn work<C: ElementAccess>(&self, memory: &mut C, token: u64) {
        let loss = match memory.word(&self.labels, token, 0) {
            IGNORED => 0.0,
            _ => Statistics::of_all_ranks(memory, &self.statistics, self.labels.rows, token).loss(),
        };
        memory.set_number(&self.losses, token, 0, loss);
    }
}

/// A block takes a token.
#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Bf16, F32, Scalar};
    use crate::matrix::DType;
    use crate::operands::device::Global;
    use crate::ptx::{self, KernelParam, Raw, block, lane, shared, shuffle, sync_block, thread};
    use core::array::from_fn;
    use core::marker::PhantomData;

    /// Vectors that a thread has in flight.
    const DEPTH: usize = 4;

    /// A block's row of logits: aligned vectors of `N` elements, with a few single elements before and after them. The
    /// vectors are read in batches. The first batches, as many as fit in `CACHED` bytes, stay in shared memory for the
    /// second pass.
    struct Row<T, const N: usize, const THREADS: u32, const CACHED: u32> {
        address: u64,
        /// Elements before the first vector.
        before: u32,
        vectors: u32,
        /// The column of this thread's single element, if it has one.
        single: Option<u32>,
        /// The label's column, or [`IGNORED`] if it has none here.
        label: u32,
        element: PhantomData<T>,
    }

    impl<T: Scalar, const N: usize, const THREADS: u32, const CACHED: u32> Row<T, N, THREADS, CACHED> {
        /// Vectors that the block has in flight.
        const BATCH: u32 = DEPTH as u32 * THREADS;

        #[inline(always)]
        fn new(logits: &Mat, label: u32, first_token: u32) -> Self {
            let address = T::at(logits, block().into(), 0);
            let cols = logits.cols as u32;
            let before = cols.min((address.wrapping_neg() % 16) as u32 / T::BYTES as u32);
            let vectors = (cols - before) / N as u32;
            let single = if thread() < before { thread() } else { thread() + vectors * N as u32 };
            let label = label.checked_sub(first_token).filter(|&col| col < cols).unwrap_or(IGNORED);
            Self {
                address,
                before,
                vectors,
                single: (single < cols).then_some(single),
                label,
                element: PhantomData,
            }
        }

        #[inline(always)]
        fn at(&self, col: u32) -> u64 {
            self.address + u64::from(col) * T::BYTES as u64
        }

        #[inline(always)]
        fn first_col(&self, vector: u32) -> u32 {
            self.before + vector * N as u32
        }

        #[inline(always)]
        unsafe fn logit(&self, col: u32) -> f32 {
            T::get(&ptx::load(self.at(col), T::BYTES), 0)
        }

        /// This thread's vectors in one batch.
        #[inline(always)]
        fn vectors_of(batch: u32) -> [u32; DEPTH] {
            from_fn(|turn| batch * Self::BATCH + turn as u32 * THREADS + thread())
        }

        /// Starts loading vectors. Those past the row's end are minus infinity.
        #[inline(always)]
        unsafe fn fetch(&self, vectors: [u32; DEPTH]) -> [Raw; DEPTH] {
            let mut fetched = [T::narrow([f32::NEG_INFINITY; N]); DEPTH];
            for turn in 0..DEPTH {
                if vectors[turn] < self.vectors {
                    fetched[turn] = ptx::load(self.at(self.first_col(vectors[turn])), 16);
                }
            }
            fetched
        }

        #[inline(always)]
        fn is_cached(batch: u32) -> bool {
            batch < CACHED / (16 * Self::BATCH)
        }

        #[inline(always)]
        fn cache_address(vector: u32) -> u32 {
            shared() + REDUCTION_BYTES + 16 * vector
        }

        /// The first pass. Every thread gets the row's maximum and sum, and thread 0 also gets the label's logit.
        /// The whole block calls it, and no thread returns before all have read their logits.
        #[inline(always)]
        unsafe fn statistics(&self) -> Statistics {
            let mut own = Statistics::EMPTY;
            let has_label = thread() == 0 && self.label != IGNORED;
            let label_logit = if has_label { self.logit(self.label) } else { f32::NEG_INFINITY };
            let single = self.single.map_or(f32::NEG_INFINITY, |col| self.logit(col));
            for batch in 0..self.vectors.div_ceil(Self::BATCH) {
                let vectors = Self::vectors_of(batch);
                let fetched = self.fetch(vectors);
                for turn in 0..DEPTH {
                    if Self::is_cached(batch) {
                        ptx::store_shared(Self::cache_address(vectors[turn]), 16, fetched[turn]);
                    }
                    own = with_logits(own, T::widen::<N>(fetched[turn]));
                }
            }
            own = merge_warp(with_logits(own, [single]));
            if lane() == 0 {
                ptx::store_shared(
                    shared() + thread() / 32 * 8,
                    8,
                    [own.max.to_bits(), own.sum.to_bits(), 0, 0],
                );
            }
            sync_block();
            let mut of_warp = Statistics::EMPTY;
            if lane() < THREADS / 32 {
                [of_warp.max, of_warp.sum] = ptx::load_shared_pair(shared() + lane() * 8).map(f32::from_bits);
            }
            Statistics { label_logit, ..merge_warp(of_warp) }
        }

        /// The second pass. It runs backwards, since the end of the row is the likeliest to be in L2 still.
        #[inline(always)]
        unsafe fn write_gradient(&self, all: Statistics, scale: f32) {
            let factor = scale / all.sum;
            for batch in (0..self.vectors.div_ceil(Self::BATCH)).rev() {
                let vectors = Self::vectors_of(batch);
                let fetched = if Self::is_cached(batch) {
                    vectors.map(|vector| ptx::load_shared(Self::cache_address(vector)))
                } else {
                    self.fetch(vectors)
                };
                for turn in 0..DEPTH {
                    if vectors[turn] < self.vectors {
                        let col = self.first_col(vectors[turn]);
                        let mut gradient = T::widen::<N>(fetched[turn]).map(|logit| all.exp(logit) * factor);
                        let label = self.label.wrapping_sub(col);
                        if label < N as u32 {
                            gradient = from_fn(|i| gradient[i] - if label == i as u32 { scale } else { 0.0 });
                        }
                        ptx::store(self.at(col), 16, T::narrow(gradient));
                    }
                }
            }
            if let Some(col) = self.single {
                let gradient =
                    all.exp(self.logit(col)) * factor - if col == self.label { scale } else { 0.0 };
                ptx::store(self.at(col), T::BYTES, T::narrow([gradient]));
            }
        }

        #[inline(always)]
        unsafe fn write_zeros(&self) {
            let mut vector = thread();
            while vector < self.vectors {
                ptx::store(self.at(self.first_col(vector)), 16, [0; 4]);
                vector += THREADS;
            }
            if let Some(col) = self.single {
                ptx::store(self.at(col), T::BYTES, [0; 4]);
            }
        }
    }

    /// The maximum and the sum after a few more logits.
    #[inline(always)]
    fn with_logits<const N: usize>(old: Statistics, logits: [f32; N]) -> Statistics {
        let new = Statistics { max: logits.iter().fold(old.max, |max, &logit| max.max(logit)), ..old };
        let sum = logits[1..].iter().fold(new.exp(logits[0]), |sum, &logit| sum + new.exp(logit));
        Statistics { sum: fma(old.sum, new.exp(old.max), sum), ..new }
    }

    /// The warp's maximum and sum, with the same bits in every lane. The whole warp calls it.
    #[inline(always)]
    unsafe fn merge_warp(own: Statistics) -> Statistics {
        let mut all = own;
        for distance in [16, 8, 4, 2, 1] {
            all.max = all.max.max(f32::from_bits(shuffle(lane() ^ distance, all.max.to_bits())));
        }
        Statistics { sum: ptx::warp_sum(own.sum * all.exp(own.max)), ..all }
    }

    #[inline(always)]
    unsafe fn both_passes<T: Scalar, const N: usize, const THREADS: u32>(args: &CrossEntropy) {
        let token = u64::from(block());
        let label = Global.word(&args.labels, token, 0);
        let scale = scale_of(&Global, &args.scale, token);
        let row = Row::<T, N, THREADS, CACHE_BYTES>::new(&args.logits, label, 0);
        let mut loss = 0.0;
        if label == IGNORED {
            row.write_zeros();
        } else {
            let all = row.statistics();
            loss = all.loss();
            row.write_gradient(all, scale);
        }
        if thread() == 0 {
            F32::put(&args.losses, token, 0, [loss]);
        }
    }

    #[inline(always)]
    unsafe fn first_pass<T: Scalar, const N: usize>(args: &LogitStatistics) {
        let token = u64::from(block());
        let label = Global.word(&args.labels, token, 0);
        let row = Row::<T, N, THREADS, 0>::new(&args.logits, label, args.first_token);
        let Statistics { max, sum, label_logit } =
            if label == IGNORED { Statistics::EMPTY } else { row.statistics() };
        if thread() == 0 {
            for (col, value) in [(0, max), (1, sum), (2, label_logit)] {
                F32::put(&args.out, token, col, [value]);
            }
        }
    }

    #[inline(always)]
    unsafe fn second_pass<T: Scalar, const N: usize>(args: &CrossEntropyGradient) {
        let token = u64::from(block());
        let label = Global.word(&args.labels, token, 0);
        let row = Row::<T, N, THREADS, 0>::new(&args.logits, label, args.first_token);
        if label == IGNORED {
            row.write_zeros();
        } else {
            let all = Statistics::of_all_ranks(&Global, &args.statistics, args.labels.rows, token);
            row.write_gradient(all, scale_of(&Global, &args.scale, token));
        }
    }

    #[inline(always)]
    pub unsafe fn cross_entropy<const THREADS: u32>(args: KernelParam<CrossEntropy>) {
        let args = args.read();
        match args.logits.dtype {
            DType::Bf16 => both_passes::<Bf16, 8, THREADS>(&args),
            DType::F32 | DType::F16 | DType::U32 | DType::Fp8 => both_passes::<F32, 4, THREADS>(&args),
        }
    }

    #[inline(always)]
    pub unsafe fn statistics(args: KernelParam<LogitStatistics>) {
        let args = args.read();
        match args.logits.dtype {
            DType::Bf16 => first_pass::<Bf16, 8>(&args),
            DType::F32 | DType::F16 | DType::U32 | DType::Fp8 => first_pass::<F32, 4>(&args),
        }
    }

    #[inline(always)]
    pub unsafe fn gradient(args: KernelParam<CrossEntropyGradient>) {
        let args = args.read();
        match args.logits.dtype {
            DType::Bf16 => second_pass::<Bf16, 8>(&args),
            DType::F32 | DType::F16 | DType::U32 | DType::Fp8 => second_pass::<F32, 4>(&args),
        }
    }
}
