//! Sending tokens to their experts' ranks and back. Each direction is the other's backward.

use super::Layer;
use crate::plan::{Axis, Builder, DType, Kernel, Operation, Phase, Transfer, View};

/// Which of this rank's tokens go to which member.
#[derive(Clone)]
pub struct Routing {
    axis: Axis,
    /// Rows for each member, and from each member.
    sent: Vec<u64>,
    received: Vec<u64>,
    /// The token in each packed row, and the packed row of each token.
    token_of_row: View,
    row_of_token: View,
    /// Whether the transport can pack and unpack by itself.
    in_transport: bool,
}

impl Routing {
    /// Every member sends its first `counts[0]` tokens to member 0, the next `counts[1]` to member 1, and so on.
    ///
    /// The order within a member's share is free. It is rotated by one, so that the permutation is neither the
    /// identity nor its own inverse, and a wrong index changes the result.
    pub fn fixed(step: &mut Builder, axis: Axis, counts: &[u64], in_transport: bool) -> Self {
        let mut rotated = |backwards: bool| {
            let counts = counts.to_vec();
            step.initialised(DType::U32, counts.iter().sum(), 1, move || {
                let rotate = move |first: u64, count: u64| {
                    (0..count).map(move |row| {
                        (first + (row + if backwards { count - 1 } else { 1 }) % count) as u32
                    })
                };
                shares(&counts)
                    .flat_map(|(_, first, count)| rotate(first, count))
                    .flat_map(u32::to_le_bytes)
                    .collect()
            })
        };
        let (token_of_row, row_of_token) = (rotated(false), rotated(true));
        let received = vec![counts[step.group(axis).me]; counts.len()];
        Self { axis, sent: counts.to_vec(), received, token_of_row, row_of_token, in_transport }
    }

    /// Each member's tokens, picked out by the transport.
    fn picked(&self, tokens: View) -> Vec<Transfer<View>> {
        let pick = |(member, first, count)| Transfer {
            member,
            data: tokens,
            rows: Some(self.token_of_row.rows(first, count)),
        };
        shares(&self.sent).map(pick).collect()
    }

    fn to_experts(&self, step: &mut Builder, phase: Phase, tokens: View) -> View {
        step.tag.phase = phase;
        let sends = if self.in_transport {
            self.picked(tokens)
        } else {
            let packed = step.like(tokens);
            step.kernel(Kernel::Pack { input: tokens, index: self.token_of_row, out: packed });
            slices(packed, &self.sent)
        };
        let rows = step.temporary(tokens.mat.dtype, self.received.iter().sum(), tokens.mat.cols);
        step.collective(self.axis, Operation::Exchange { sends, receives: slices(rows, &self.received) });
        rows
    }

    fn to_tokens(&self, step: &mut Builder, phase: Phase, rows: View) -> View {
        step.tag.phase = phase;
        let tokens = step.temporary(rows.mat.dtype, self.sent.iter().sum(), rows.mat.cols);
        let sends = slices(rows, &self.received);
        if self.in_transport {
            step.collective(self.axis, Operation::Exchange { sends, receives: self.picked(tokens) });
        } else {
            let packed = step.like(tokens);
            step.collective(self.axis, Operation::Exchange { sends, receives: slices(packed, &self.sent) });
            step.kernel(Kernel::Unpack {
                input: packed,
                index: self.row_of_token,
                weights: None,
                out: tokens,
            });
        }
        tokens
    }
}

/// Each member, its first row and its number of rows.
fn shares(counts: &[u64]) -> impl Iterator<Item = (usize, u64, u64)> {
    counts.iter().enumerate().scan(0, |end, (member, &count)| {
        *end += count;
        Some((member, *end - count, count))
    })
}

fn slices(rows: View, counts: &[u64]) -> Vec<Transfer<View>> {
    shares(counts).map(|(member, first, count)| Transfer::whole(member, rows.rows(first, count))).collect()
}

/// From this rank's tokens to the rows of this rank's expert.
pub struct Dispatch(pub Routing);

impl Layer for Dispatch {
    fn forward(&self, step: &mut Builder, x: View) -> View {
        self.0.to_experts(step, Phase::Dispatch, x)
    }

    fn input_gradient(&self, step: &mut Builder, _x: View, dy: View) -> View {
        self.0.to_tokens(step, Phase::BackwardDispatch, dy)
    }
}

/// From the rows of this rank's expert back to the tokens' own ranks and places.
pub struct Combine(pub Routing);

impl Layer for Combine {
    fn forward(&self, step: &mut Builder, x: View) -> View {
        self.0.to_tokens(step, Phase::Combine, x)
    }

    fn input_gradient(&self, step: &mut Builder, _x: View, dy: View) -> View {
        self.0.to_experts(step, Phase::BackwardCombine, dy)
    }
}
