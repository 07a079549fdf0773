//! RoPE, alone or after a norm over each head.

use super::matrix::BufferUses;
use super::norm::expect_epsilon;
use super::{Float, Kernels, Matrix, MatrixMut};
use crate::Result;
use crate::error::error;
use crate::program::Mat;
use crate::program::kernels::{NormRope, NormRopeGradient, Rope, RopeFrequencies, RopeTable, Rotation};

/// An RMSNorm over each head of Q and of K, as Qwen3 has before RoPE.
#[derive(Clone, Copy, Debug)]
pub struct QkNorm<'a, T> {
    /// `[1, head_width]`, for all query heads.
    pub query_gain: Matrix<'a, T>,
    /// `[1, head_width]`, for all key heads.
    pub key_gain: Matrix<'a, T>,
    /// How many of the heads are query heads. They come first.
    pub query_heads: usize,
    /// Added to the mean square.
    pub epsilon: f32,
}

impl<'a, T: Float> QkNorm<'a, T> {
    fn bind(
        self,
        uses: &mut BufferUses<'a>,
        table: Matrix<'a, f32>,
        qk: Matrix<'a, T>,
        out: Mat,
    ) -> Result<NormRope> {
        let Self { query_gain, key_gain, query_heads, epsilon } = self;
        expect_epsilon(epsilon)?;
        Ok(NormRope {
            input: qk.bind(uses)?,
            table: table.bind(uses)?,
            query_gain: query_gain.bind(uses)?,
            key_gain: key_gain.bind(uses)?,
            out,
            query_heads: query_heads
                .try_into()
                .map_err(|_| error!(Input, "{query_heads} query heads are too many"))?,
            epsilon,
        })
    }
}

/// Rotary position embeddings on `[tokens, heads * head_width]`, such as Q's and K's columns of one GEMM's output.
/// Element `i` of a head is paired with element `i + head_width / 2`, as in Hugging Face's models.
impl Kernels {
    /// Fills `table`, which is `[tokens, head_width]`, with the cosines and then the sines of each token's angles.
    /// `positions` is `[tokens, 1]`. One table serves every layer.
    pub fn rope_table<'a>(
        &'a self,
        positions: Matrix<'a, u32>,
        frequencies: &RopeFrequencies,
        table: MatrixMut<'a, f32>,
    ) -> Result<()> {
        self.run(|uses| {
            Ok(RopeTable {
                positions: positions.bind(uses)?,
                out: table.bind(uses)?,
                frequencies: *frequencies,
            }
            .into())
        })
    }

    fn rotate<'a, T: Float>(
        &'a self,
        rotation: Rotation,
        table: Matrix<'a, f32>,
        heads: MatrixMut<'a, T>,
    ) -> Result<()> {
        self.run(|uses| {
            let out = heads.bind(uses)?;
            Ok(Rope { input: out, table: table.bind(uses)?, out, rotation }.into())
        })
    }

    /// Rotates every head in place.
    pub fn rope<'a, T: Float>(&'a self, table: Matrix<'a, f32>, qk: MatrixMut<'a, T>) -> Result<()> {
        self.rotate(Rotation::Forward, table, qk)
    }

    /// Turns the gradient of [`rope`](Self::rope)'s output into that of its input, in place.
    pub fn rope_gradient<'a, T: Float>(
        &'a self,
        table: Matrix<'a, f32>,
        gradient: MatrixMut<'a, T>,
    ) -> Result<()> {
        self.rotate(Rotation::Backward, table, gradient)
    }

    /// The norm and then the rotation, into `y`.
    pub fn qk_norm_rope<'a, T: Float>(
        &'a self,
        norm: QkNorm<'a, T>,
        table: Matrix<'a, f32>,
        qk: Matrix<'a, T>,
        y: MatrixMut<'a, T>,
    ) -> Result<()> {
        self.run(|uses| {
            let out = y.bind(uses)?;
            Ok(norm.bind(uses, table, qk, out)?.into())
        })
    }

    /// Turns the gradient of [`qk_norm_rope`](Self::qk_norm_rope)'s output into that of `qk`, in place. `gain_terms` is
    /// `[tokens, 2 * head_width]`. Its [`column_sums`](Self::column_sums) are the query gain's gradient and then the
    /// key gain's.
    pub fn qk_norm_rope_gradient<'a, T: Float>(
        &'a self,
        norm: QkNorm<'a, T>,
        table: Matrix<'a, f32>,
        qk: Matrix<'a, T>,
        gradient: MatrixMut<'a, T>,
        gain_terms: MatrixMut<'a, f32>,
    ) -> Result<()> {
        self.run(|uses| {
            let gradient = gradient.bind(uses)?;
            let gain_terms = gain_terms.bind(uses)?;
            let NormRope { input, table, query_gain, key_gain, out, query_heads, epsilon } =
                norm.bind(uses, table, qk, gradient)?;
            Ok(NormRopeGradient {
                input,
                table,
                query_gain,
                key_gain,
                gradient,
                out,
                gain_terms,
                query_heads,
                epsilon,
            }
            .into())
        })
    }
}
