//! A decoder in float64, as transformers defines it.

use super::experts::ReferenceExperts;
use super::{Applied, BackwardFn, NamedMatrices, PROJECTIONS, ReferenceModel, ReferenceStep};
use crate::model::{Decoder, Family, IGNORED_LABEL};
use crate::tools::verify::matrix::{MatrixF64, add_scaled, dot};

const EMBEDDING: &str = "model.embed_tokens.weight";

impl<'a> ReferenceModel<'a> {
    pub(super) fn decoder_step(
        self,
        decoder: Decoder,
        inputs: &MatrixF64,
        labels: &MatrixF64,
        step: &mut ReferenceStep,
    ) {
        let column = |col| Vec::from_iter((0..inputs.rows).map(|row| inputs.at(row, col) as usize));
        let tokens = column(0);
        let positions = column(1);
        let embedding = &self.weights[EMBEDDING];
        let mut x =
            MatrixF64::from_fn(tokens.len(), embedding.cols, |row, col| embedding.at(tokens[row], col));
        let mut backwards = Vec::new();
        for layer in 0..decoder.layers {
            let prefix = format!("model.layers.{layer}.");
            let attend = |x| self.self_attention(decoder, &format!("{prefix}self_attn."), &positions, x);
            let (attended, through_attention) =
                self.residual(format!("{prefix}input_layernorm.weight"), x, attend);
            let feed_forward = |x| self.feed_forward(decoder, layer, x, step);
            let (y, through_feed_forward) =
                self.residual(format!("{prefix}post_attention_layernorm.weight"), attended, feed_forward);
            backwards.extend([through_attention, through_feed_forward]);
            x = y;
        }
        step.output = x.clone();
        let (normed, through_norm) = self.norm("model.norm.weight".into(), x);
        let head = if decoder.tied { "model.embed_tokens" } else { "lm_head" };
        let (logits, through_head) = self.without_fp8().linear(head.into(), normed);
        backwards.extend([through_norm, through_head]);

        let (loss, d_logits) = cross_entropy(&logits, &labels.values);
        step.loss = loss;
        let dx = backwards
            .into_iter()
            .rfold(d_logits.map(self.store), |dy, backward| backward(&dy, &mut step.gradients));
        let gradient = step.gradients.entry(EMBEDDING.into()).or_insert_with(|| embedding.like(|_, _| 0.0));
        for (row, &token) in tokens.iter().enumerate() {
            if decoder.padding_token != Some(token as u32) {
                add_scaled(gradient.row_mut(token), 1.0, dx.row(row));
            }
        }
    }

    fn feed_forward(
        self,
        decoder: Decoder,
        layer: usize,
        x: MatrixF64,
        step: &mut ReferenceStep,
    ) -> Applied<'a> {
        let (block, projections) = match decoder.family {
            Family::Mixtral => ("block_sparse_moe", ["w1", "w3", "w2"]),
            _ => ("mlp", PROJECTIONS),
        };
        let prefix = &format!("model.layers.{layer}.{block}.");
        let Some(experts) = decoder.experts_of(layer) else { return self.swiglu(prefix, projections, x) };
        let settings = ReferenceExperts {
            prefix,
            router: "gate",
            projections,
            top_k: experts.top_k,
            renormalize: experts.renormalize,
            balance: f64::from(experts.balance) * experts.top_k as f64 / self.expert_load.rows as f64,
        };
        self.experts(settings, x, step)
    }

    fn self_attention(
        self,
        decoder: Decoder,
        prefix: &str,
        positions: &[usize],
        x: MatrixF64,
    ) -> Applied<'a> {
        let [(q, through_q), (k, through_k)] = ["q", "k"].map(|name| {
            let (mut y, through_projection) = self.linear(format!("{prefix}{name}_proj"), x.clone());
            let mut backwards = vec![through_projection];
            if decoder.qk_norm {
                let (normed, through_norm) = self.norm_of_heads(format!("{prefix}{name}_norm.weight"), y);
                backwards.push(through_norm);
                y = normed;
            }
            let angles = angles(decoder, positions);
            let y = rotated(&y, &angles, 1.0).map(self.store);
            let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
                let dy = rotated(dy, &angles, -1.0).map(self.store);
                backwards.into_iter().rfold(dy, |dy, backward| backward(&dy, gradients))
            };
            (y, Box::new(backward) as BackwardFn)
        });
        let (v, through_v) = self.linear(format!("{prefix}v_proj"), x);
        let heads = Heads {
            q,
            k,
            v,
            width: decoder.head_width as usize,
            positions: positions.into(),
            store: self.store,
        };
        let (y, through_output) = self.linear(format!("{prefix}o_proj"), heads.forward());
        let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
            let [dq, dk, dv] = heads.backward(&through_output(dy, gradients));
            let from_q_and_k = self.sum(&through_q(&dq, gradients), &through_k(&dk, gradients));
            self.sum(&from_q_and_k, &through_v(&dv, gradients))
        };
        (y, Box::new(backward))
    }

    /// A norm whose gain is as wide as a head, on each head of each token.
    fn norm_of_heads(self, name: String, x: MatrixF64) -> Applied<'a> {
        let reshaped =
            |x: MatrixF64, cols: usize| MatrixF64 { rows: x.values.len() / cols, cols, values: x.values };
        let cols = x.cols;
        let width = self.weights[&name].cols;
        let (y, through_norm) = self.norm(name, reshaped(x, width));
        let backward = move |dy: &MatrixF64, gradients: &mut NamedMatrices| {
            reshaped(through_norm(&reshaped(dy.clone(), width), gradients), cols)
        };
        (reshaped(y, cols), Box::new(backward))
    }
}

/// `[tokens, head width / 2]`. The model is defined with its frequencies and their multiples in f32. The frequencies
/// are data here, as the weights are.
fn angles(decoder: Decoder, positions: &[usize]) -> MatrixF64 {
    let frequencies = decoder.rope.frequencies(decoder.head_width).expect("the recipe was validated");
    let frequencies = frequencies.as_slice();
    MatrixF64::from_fn(positions.len(), frequencies.len(), |row, pair| {
        (positions[row] as f32 * frequencies[pair]).into()
    })
}

/// RoPE: rotates the pair of elements `i` and `i + width / 2` of each head by `sign` times the token's angle.
fn rotated(x: &MatrixF64, angles: &MatrixF64, sign: f64) -> MatrixF64 {
    let half = angles.cols;
    x.like(|row, col| {
        let (sin, cos) = (sign * angles.at(row, col % half)).sin_cos();
        let partner = if col % (2 * half) < half { -x.at(row, col + half) } else { x.at(row, col - half) };
        x.at(row, col) * cos + partner * sin
    })
}

/// The operands of causal grouped-query attention.
struct Heads<'a> {
    q: MatrixF64,
    k: MatrixF64,
    v: MatrixF64,
    width: usize,
    positions: Vec<usize>,
    store: &'a dyn Fn(f64) -> f64,
}

/// One head of one token, and what it attends to.
struct Query {
    token: usize,
    cols: std::ops::Range<usize>,
    kv_cols: std::ops::Range<usize>,
    /// Each token that it sees, and its weight.
    weights: Vec<(usize, f64)>,
}

impl Heads<'_> {
    fn queries(&self) -> impl Iterator<Item = Query> {
        let group_size = self.q.cols / self.k.cols;
        let cols_of = |head: usize| head * self.width..(head + 1) * self.width;
        let pairs =
            (0..self.q.rows).flat_map(|token| (0..self.q.cols / self.width).map(move |head| (token, head)));
        pairs.map(move |(token, head)| {
            let cols = cols_of(head);
            let kv_cols = cols_of(head / group_size);
            let start = self.positions[..=token].iter().rposition(|&position| position == 0).unwrap_or(0);
            let score = |key| dot(&self.q.row(token)[cols.clone()], &self.k.row(key)[kv_cols.clone()]);
            let scores: Vec<f64> =
                (start..=token).map(|key| score(key) / (self.width as f64).sqrt()).collect();
            let log_sum = log_sum_exp(&scores);
            let weights = (start..).zip(scores).map(|(key, score)| (key, (score - log_sum).exp())).collect();
            Query { token, cols, kv_cols, weights }
        })
    }

    /// One head's output.
    fn attend(&self, query: &Query) -> Vec<f64> {
        let mut out = vec![0.0; self.width];
        for &(key, weight) in &query.weights {
            add_scaled(&mut out, (self.store)(weight), &self.v.row(key)[query.kv_cols.clone()]);
        }
        out.into_iter().map(self.store).collect()
    }

    fn forward(&self) -> MatrixF64 {
        let values = self.queries().flat_map(|query| self.attend(&query)).collect();
        MatrixF64 { values, ..self.q }
    }

    fn backward(&self, d_out: &MatrixF64) -> [MatrixF64; 3] {
        let [mut dq, mut dk, mut dv] = [&self.q, &self.k, &self.v].map(|matrix| matrix.like(|_, _| 0.0));
        for query in self.queries() {
            let Query { token, cols, kv_cols, weights } = &query;
            let d_out = &d_out.row(*token)[cols.clone()];
            let mean_slope = dot(d_out, &self.attend(&query));
            for &(key, weight) in weights {
                let slope = dot(d_out, &self.v.row(key)[kv_cols.clone()]);
                let d_score = (self.store)(weight * (slope - mean_slope)) / (self.width as f64).sqrt();
                add_scaled(&mut dq.row_mut(*token)[cols.clone()], d_score, &self.k.row(key)[kv_cols.clone()]);
                add_scaled(&mut dk.row_mut(key)[kv_cols.clone()], d_score, &self.q.row(*token)[cols.clone()]);
                add_scaled(&mut dv.row_mut(key)[kv_cols.clone()], (self.store)(weight), d_out);
            }
        }
        [dq, dk, dv].map(|gradient| gradient.map(self.store))
    }
}

fn log_sum_exp(values: &[f64]) -> f64 {
    let highest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    highest + values.iter().map(|value| (value - highest).exp()).sum::<f64>().ln()
}

/// The mean over the labels that count, and its gradient. Both are 0 if none does.
fn cross_entropy(logits: &MatrixF64, labels: &[f64]) -> (f64, MatrixF64) {
    let counted = || labels.iter().enumerate().filter(|(_, label)| **label != f64::from(IGNORED_LABEL));
    let count = counted().count() as f64;
    let mut loss = 0.0;
    let mut gradient = logits.like(|_, _| 0.0);
    for (row, &label) in counted() {
        let log_sum = log_sum_exp(logits.row(row));
        loss += (log_sum - logits.at(row, label as usize)) / count;
        for (col, slope) in gradient.row_mut(row).iter_mut().enumerate() {
            *slope = ((logits.at(row, col) - log_sum).exp() - f64::from(col == label as usize)) / count;
        }
    }
    (loss, gradient)
}
