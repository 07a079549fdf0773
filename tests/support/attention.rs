//! Causal attention of one head of one document in float64, by its definition.

use std::ops::Range;

/// Dense rows of `width` numbers, one for each of the document's tokens.
pub struct Head<'a> {
    pub q: &'a [f64],
    pub k: &'a [f64],
    pub v: &'a [f64],
    pub d_out: &'a [f64],
    pub width: usize,
    pub scale: f64,
}

impl Head<'_> {
    /// `[out, dq, dk, dv]`, shaped like the inputs, from these queries alone. The other queries' rows stay 0.
    pub fn attend(&self, queries: Range<usize>) -> [Vec<f64>; 4] {
        let row = |token: usize| token * self.width..(token + 1) * self.width;
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let add = |to: &mut [f64], factor: f64, from: &[f64]| {
            to.iter_mut().zip(from).for_each(|(to, from)| *to += factor * from)
        };
        let [mut out, mut dq, mut dk, mut dv] = [(); 4].map(|()| vec![0.0; self.q.len()]);
        for i in queries {
            let q = &self.q[row(i)];
            let d_out = &self.d_out[row(i)];
            let scores: Vec<f64> = (0..=i).map(|j| self.scale * dot(q, &self.k[row(j)])).collect();
            let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let total: f64 = scores.iter().map(|score| (score - max).exp()).sum();
            let p: Vec<f64> = scores.iter().map(|score| (score - max).exp() / total).collect();
            let dp: Vec<f64> = (0..=i).map(|j| dot(d_out, &self.v[row(j)])).collect();
            let mean = dot(&p, &dp);
            for j in 0..=i {
                let ds = self.scale * p[j] * (dp[j] - mean);
                add(&mut out[row(i)], p[j], &self.v[row(j)]);
                add(&mut dq[row(i)], ds, &self.k[row(j)]);
                add(&mut dk[row(j)], ds, q);
                add(&mut dv[row(j)], p[j], d_out);
            }
        }
        [out, dq, dk, dv]
    }
}
