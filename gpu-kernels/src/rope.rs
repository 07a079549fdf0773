//! Rotary position embeddings (RoPE), alone or after an RMSNorm over each head.
//!
//! Element `i` of a head is paired with element `i + head_width / 2`, as in Hugging Face's models. One launch covers
//! a token's query heads and its key heads, which lie side by side. The head width is the table's width.

use crate::math::sin_turns;
use crate::matrix::Mat;
use crate::operands;

/// The widest head.
pub const MAX_HEAD_WIDTH: usize = 128;

/// The argument of `rope_table`, in which a thread takes one frequency of one token.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RopeTableArgs {
    /// `[tokens, 1]` in u32.
    pub positions: Mat,
    /// `[tokens, head_width]` in f32: the cosines, then the sines.
    pub out: Mat,
    /// Radians for each position. The first `head_width / 2` are used.
    pub frequencies: [f32; MAX_HEAD_WIDTH / 2],
}

/// The cosine and sine of `position * frequency`, with the same bits on host and device. The angle is rounded to f32,
/// as transformers rounds it, and is then reduced to one turn in f64.
#[inline(always)]
pub fn cos_sin(position: u32, frequency: f32) -> [f32; 2] {
    let turns = f64::from(position as f32 * frequency) * (1.0 / core::f64::consts::TAU);
    let angle = ((turns - turns as u64 as f64) * 4_294_967_296.0) as u32;
    [sin_turns(angle.wrapping_add(1 << 30)), sin_turns(angle)]
}

/// Which way [`Rope`] turns.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rotation {
    /// By each token's angles: the forward pass.
    Forward,
    /// By the opposite angles, which turns the output's gradient into the input's.
    Backward,
}

impl Rotation {
    /// The factor of the table's sines.
    #[inline(always)]
    pub fn sign(self) -> f32 {
        match self {
            Self::Forward => 1.0,
            Self::Backward => -1.0,
        }
    }
}

operands! {
    /// RoPE on every head of a matrix, or its backward pass.
    Rope
    reads {
        /// `[tokens, heads * head_width]` in f32 or bf16: Q's and K's columns, or their gradients.
        input,
        /// `[tokens, head_width]` in f32, from `RopeTable`.
        table,
    }
    writes {
        /// Shaped like the input. It may be the input itself.
        out,
    }
    with {
        /// Whether this is the forward or the backward pass.
        rotation: Rotation,
    }
}

operands! {
    /// RMSNorm over each head and then RoPE, as in Qwen3.
    NormRope
    reads {
        /// `[tokens, heads * head_width]` in f32 or bf16: Q's columns, then K's.
        input,
        /// `[tokens, head_width]` in f32, from `RopeTable`.
        table,
        /// `[1, head_width]`, of the input's type. All query heads share it.
        query_gain,
        /// `[1, head_width]`, of the input's type. All key heads share it.
        key_gain,
    }
    writes {
        /// Shaped like the input. The backward pass reads the input, so in training this is another matrix.
        out,
    }
    with {
        /// How many of the heads are query heads.
        query_heads: u32,
        /// Added to the mean square.
        epsilon: f32,
    }
}

operands! {
    /// The backward pass of [`NormRope`].
    NormRopeGradient
    reads {
        /// `[tokens, heads * head_width]`: the forward pass's input.
        input,
        /// `[tokens, head_width]` in f32, from `RopeTable`.
        table,
        /// `[1, head_width]`, of the input's type.
        query_gain,
        /// `[1, head_width]`, of the input's type.
        key_gain,
        /// The gradient of the forward pass's output.
        gradient,
    }
    writes {
        /// The gradient of the input. It may be `gradient` itself.
        out,
        /// `[tokens, 2 * head_width]` in f32: each token's term of the query gain's gradient, then of the key gain's.
        /// A `Sum` over `EachColumn` of either half gives that gain's gradient.
        gain_terms,
    }
    with {
        /// How many of the heads are query heads.
        query_heads: u32,
        /// Added to the mean square.
        epsilon: f32,
    }
}

/// A warp takes a token. A group of its lanes takes a head, and each lane `N` neighbouring pairs of that head.
#[cfg(target_arch = "nvptx64")]
pub(crate) mod device {
    use super::*;
    use crate::element::{Bf16, F32, Scalar};
    use crate::math::{fma, reciprocal, sqrt};
    use crate::matrix::DType;
    use crate::ptx::{KernelParam, block, lane, load_u32, shuffle, thread};
    use crate::rows::ByRow;
    use crate::rows::device::warp_row;
    use crate::sweep::THREADS;
    use core::array::from_fn;

    /// A lane's pairs: the elements from the first half of the head, and their partners from the second.
    pub type Pairs<const N: usize> = [[f32; N]; 2];

    /// A lane's place in its warp. With `VECTORS`, each half of a head is a whole number of aligned 16-byte vectors.
    #[derive(Clone, Copy)]
    struct Lane<const N: usize, const VECTORS: bool> {
        /// Pairs in a head.
        half: u32,
        /// A group has `1 << group_log2` lanes.
        group_log2: u32,
        /// The lane's group.
        group: u32,
        /// The lane's first pair. It may lie past the head's last.
        pair: u32,
    }

    impl<const N: usize, const VECTORS: bool> Lane<N, VECTORS> {
        #[inline(always)]
        fn new(table: &Mat) -> Self {
            let half = table.cols as u32 / 2;
            let group_log2 = 32 - (half.div_ceil(N as u32) - 1).leading_zeros();
            let pair = (lane() & ((1 << group_log2) - 1)) * N as u32;
            Self { half, group_log2, group: lane() >> group_log2, pair }
        }

        /// Calls `work` in every lane with its group's next head below `end`, or `None` once there are no more.
        #[inline(always)]
        fn for_each_head(&self, mut first: u32, end: u32, mut work: impl FnMut(Option<u32>)) {
            while first < end {
                work(Some(first + self.group).filter(|&head| head < end));
                first += 32 >> self.group_log2;
            }
        }

        /// Loads the lane's pairs of a head, with zeros where there are none.
        #[inline(always)]
        unsafe fn load<T: Scalar>(&self, mat: &Mat, row: u64, head: Option<u32>) -> Pairs<N> {
            let mut pairs = [[0.0; N]; 2];
            let Some(head) = head.filter(|_| self.pair < self.half) else { return pairs };
            for side in 0..2 {
                let col = u64::from((2 * head + side as u32) * self.half + self.pair);
                if VECTORS {
                    // Eight elements of f32 are two vectors.
                    let per_vector = 16 / T::BYTES;
                    for vector in 0..N / per_vector {
                        let raw = crate::ptx::load(T::at(mat, row, col) + 16 * vector as u64, 16);
                        for i in 0..per_vector {
                            pairs[side][vector * per_vector + i] = T::get(&raw, i);
                        }
                    }
                } else {
                    for i in 0..N {
                        if self.pair + (i as u32) < self.half {
                            pairs[side][i] = T::get(&T::fetch::<1>(mat, row, col + i as u64), 0);
                        }
                    }
                }
            }
            pairs
        }

        /// Stores the lane's pairs of a head.
        #[inline(always)]
        unsafe fn store<T: Scalar>(&self, mat: &Mat, row: u64, head: Option<u32>, pairs: Pairs<N>) {
            let Some(head) = head.filter(|_| self.pair < self.half) else { return };
            for side in 0..2 {
                let col = u64::from((2 * head + side as u32) * self.half + self.pair);
                if VECTORS {
                    for vector in 0..N * T::BYTES / 16 {
                        let raw = from_fn(|word| T::word(&pairs[side], 4 * vector + word));
                        crate::ptx::store(T::at(mat, row, col) + 16 * vector as u64, 16, raw);
                    }
                } else {
                    for i in 0..N {
                        if self.pair + (i as u32) < self.half {
                            T::put(mat, row, col + i as u64, [pairs[side][i]]);
                        }
                    }
                }
            }
        }

        /// The mean of `a * b` over a head, in every lane of its group. The whole warp calls it.
        #[inline(always)]
        unsafe fn mean_product(&self, a: &Pairs<N>, b: &Pairs<N>) -> f32 {
            let mut sum = (0..N).fold(0.0, |sum, i| fma(a[0][i], b[0][i], fma(a[1][i], b[1][i], sum)));
            for bit in 0..self.group_log2 {
                sum += from_other_lane(bit, sum);
            }
            sum / (2 * self.half) as f32
        }
    }

    /// The value of the lane whose index differs from this one's in one bit. The whole warp calls it.
    #[inline(always)]
    unsafe fn from_other_lane(bit: u32, value: f32) -> f32 {
        f32::from_bits(shuffle(lane() ^ (1 << bit), value.to_bits()))
    }

    #[inline(always)]
    fn each<const N: usize>(element: impl Fn(usize, usize) -> f32) -> Pairs<N> {
        [from_fn(|i| element(0, i)), from_fn(|i| element(1, i))]
    }

    #[inline(always)]
    pub fn rotate<const N: usize>([a, b]: Pairs<N>, [cos, sin]: &Pairs<N>, sign: f32) -> Pairs<N> {
        [
            from_fn(|i| fma(a[i], cos[i], -(b[i] * (sign * sin[i])))),
            from_fn(|i| fma(b[i], cos[i], a[i] * (sign * sin[i]))),
        ]
    }

    #[inline(always)]
    fn heads(input: &Mat, table: &Mat) -> u32 {
        input.cols as u32 / (table.cols as u32).max(1)
    }

    #[inline(always)]
    unsafe fn plain<T: Scalar, const N: usize, const VECTORS: bool>(args: &Rope) {
        let Some(row) = warp_row(args.input.rows) else { return };
        let lane = Lane::<N, VECTORS>::new(&args.table);
        let angles = lane.load::<F32>(&args.table, row, Some(0));
        lane.for_each_head(0, heads(&args.input, &args.table), |head| {
            let x = lane.load::<T>(&args.input, row, head);
            lane.store::<T>(&args.out, row, head, rotate(x, &angles, args.rotation.sign()));
        });
    }

    #[inline(always)]
    unsafe fn normed<T: Scalar, const N: usize, const VECTORS: bool>(args: &NormRope) {
        let Some(row) = warp_row(args.input.rows) else { return };
        let lane = Lane::<N, VECTORS>::new(&args.table);
        let angles = lane.load::<F32>(&args.table, row, Some(0));
        let bounds = [0, args.query_heads, heads(&args.input, &args.table)];
        for (kind, gain) in [(0, args.query_gain), (1, args.key_gain)] {
            let gain = lane.load::<T>(&gain, 0, Some(0));
            lane.for_each_head(bounds[kind], bounds[kind + 1], |head| {
                let x = lane.load::<T>(&args.input, row, head);
                let scale = reciprocal(sqrt(lane.mean_product(&x, &x) + args.epsilon));
                let y = each(|side, i| x[side][i] * scale * gain[side][i]);
                lane.store::<T>(&args.out, row, head, rotate(y, &angles, 1.0));
            });
        }
    }

    #[inline(always)]
    unsafe fn normed_gradient<T: Scalar, const N: usize, const VECTORS: bool>(args: &NormRopeGradient) {
        let Some(row) = warp_row(args.input.rows) else { return };
        let lane = Lane::<N, VECTORS>::new(&args.table);
        let angles = lane.load::<F32>(&args.table, row, Some(0));
        let bounds = [0, args.query_heads, heads(&args.input, &args.table)];
        for (kind, gain) in [(0, args.query_gain), (1, args.key_gain)] {
            let mut terms = [[0.0; N]; 2];
            lane.for_each_head(bounds[kind], bounds[kind + 1], |head| {
                let x = lane.load::<T>(&args.input, row, head);
                let dy = rotate(lane.load::<T>(&args.gradient, row, head), &angles, -1.0);
                let scale = reciprocal(sqrt(lane.mean_product(&x, &x) + args.epsilon));
                // An idle group has only zeros, whose scale is infinite if epsilon is 0.
                let scale = if head.is_some() { scale } else { 0.0 };
                let unit = each(|side, i| x[side][i] * scale);
                terms = each(|side, i| fma(unit[side][i], dy[side][i], terms[side][i]));
                // Keeping the gain in registers from one head to the next would spill.
                let gain = lane.load::<T>(&gain, 0, Some(0));
                let d_unit = each(|side, i| dy[side][i] * gain[side][i]);
                let along = lane.mean_product(&d_unit, &unit);
                let dx = each(|side, i| scale * fma(-along, unit[side][i], d_unit[side][i]));
                lane.store::<T>(&args.out, row, head, dx);
            });
            for bit in lane.group_log2..5 {
                terms = each(|side, i| terms[side][i] + from_other_lane(bit, terms[side][i]));
            }
            lane.store::<F32>(&args.gain_terms, row, (lane.group == 0).then_some(kind as u32), terms);
        }
    }

    /// Calls a body with a vector from each half of a head for each lane. If vectors do not fit, a lane takes two
    /// single elements from each half, so that 32 lanes still cover the widest head.
    macro_rules! for_heads {
        ($args:expr, $body:ident) => {{
            let ByRow { operands, vector_width } = $args.read();
            match (operands.input.dtype, vector_width) {
                (DType::Bf16, 1) => $body::<Bf16, 2, false>(&operands),
                (DType::Bf16, _) => $body::<Bf16, 8, true>(&operands),
                (DType::F32 | DType::F16 | DType::U32 | DType::Fp8, 1) => $body::<F32, 2, false>(&operands),
                (DType::F32 | DType::F16 | DType::U32 | DType::Fp8, _) => $body::<F32, 4, true>(&operands),
            }
        }};
    }

    #[inline(always)]
    pub unsafe fn rope(args: KernelParam<ByRow<Rope>>) {
        for_heads!(args, plain);
    }

    #[inline(always)]
    pub unsafe fn norm_rope(args: KernelParam<ByRow<NormRope>>) {
        for_heads!(args, normed);
    }

    #[inline(always)]
    pub unsafe fn norm_rope_gradient(args: KernelParam<ByRow<NormRopeGradient>>) {
        for_heads!(args, normed_gradient);
    }

    #[inline(always)]
    pub unsafe fn table(param: KernelParam<RopeTableArgs>) {
        let RopeTableArgs { positions, out, .. } = param.read();
        let half = (out.cols / 2).max(1);
        let index = u64::from(block()) * u64::from(THREADS) + u64::from(thread());
        let row = index / half;
        let pair = index % half;
        if row < out.rows {
            // Parameters are read eight bytes at a time.
            let offset = core::mem::offset_of!(RopeTableArgs, frequencies);
            let two = param.element::<u64>(offset, pair as u32 / 2).read();
            let frequency = f32::from_bits((two >> (pair % 2 * 32)) as u32);
            let [cos, sin] = cos_sin(load_u32(F32::at(&positions, row, 0)), frequency);
            F32::put(&out, row, pair, [cos]);
            F32::put(&out, row, half + pair, [sin]);
        }
    }
}
