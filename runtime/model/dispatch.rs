//! Sending tokens to their experts' ranks and back. Each direction is the other's backward.

use super::layer::Layer;
use crate::program::kernels::{Pack, Unpack};
use crate::program::{Axis, Builder, DType, Operation, Phase, Tag, Transfer, View, padded_rows};
use gpu_kernels::gemm::schedule::GROUP_ALIGNMENT;
use gpu_kernels::routing::regroup::Regroup;

/// Which of this rank's rows go to which member.
pub trait Routing {
    /// Emits the way there, and returns the rows of this rank's experts.
    fn to_experts(&self, builder: &mut Builder, tokens: View) -> View;

    /// Emits the way back.
    fn to_tokens(&self, builder: &mut Builder, rows: View) -> View;
}

/// A routing that is known before the step.
#[derive(Clone)]
pub struct Fixed {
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

impl Fixed {
    /// Every member sends its first `counts[0]` tokens to member 0, the next `counts[1]` to member 1, and so on.
    ///
    /// The order within a member's share is free. It is rotated by one, so that the permutation is neither the
    /// identity nor its own inverse, and a wrong index changes the result.
    pub fn new(builder: &mut Builder, axis: Axis, counts: &[u64], in_transport: bool) -> Self {
        let mut rotated = |backwards: bool| {
            let counts = counts.to_vec();
            builder.initialised(DType::U32, counts.iter().sum(), 1, move || {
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
        let token_of_row = rotated(false);
        let row_of_token = rotated(true);
        let received = vec![counts[builder.group(axis).me]; counts.len()];
        Self { axis, sent: counts.to_vec(), received, token_of_row, row_of_token, in_transport }
    }

    /// Each member's tokens, picked out by the transport.
    fn picked(&self, tokens: View) -> Vec<Transfer<View>> {
        let pick = |(member, first, count)| Transfer {
            member,
            data: tokens,
            rows: Some(self.token_of_row.rows(first, count)),
            extent: None,
        };
        shares(&self.sent).map(pick).collect()
    }
}

impl Routing for Fixed {
    fn to_experts(&self, builder: &mut Builder, tokens: View) -> View {
        let sends = if self.in_transport {
            self.picked(tokens)
        } else {
            let packed = builder.like(tokens);
            builder.kernel(Pack { input: tokens, index: self.token_of_row, limit: None, out: packed });
            slices(packed, &self.sent)
        };
        let rows = builder.temporary(tokens.mat.dtype, self.received.iter().sum(), tokens.mat.cols);
        builder.collective(self.axis, Operation::Exchange { sends, receives: slices(rows, &self.received) });
        rows
    }

    fn to_tokens(&self, builder: &mut Builder, rows: View) -> View {
        let tokens = builder.temporary(rows.mat.dtype, self.sent.iter().sum(), rows.mat.cols);
        let sends = slices(rows, &self.received);
        if self.in_transport {
            builder.collective(self.axis, Operation::Exchange { sends, receives: self.picked(tokens) });
        } else {
            let packed = builder.like(tokens);
            builder
                .collective(self.axis, Operation::Exchange { sends, receives: slices(packed, &self.sent) });
            builder.kernel(Unpack {
                input: packed,
                index: self.row_of_token,
                weights: None,
                addend: None,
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

/// A routing that the device works out in each step, for rows that are sorted by expert.
#[derive(Clone, Copy)]
pub struct Routed {
    /// This rank's rows for each expert.
    own_counts: View,
    sent: u64,
    regroup: Regroup<View>,
}

impl Routed {
    /// For a rank that sends `sent` rows in all, and may be sent up to `arrivals`.
    pub fn new(builder: &mut Builder, own_counts: View, sent: u64, arrivals: u64) -> Self {
        let group = builder.group(Axis::Ep);
        let members = group.size as u64;
        let experts = own_counts.mat.cols;
        let mut words = |rows, cols| builder.temporary(DType::U32, rows, cols);
        let regroup = Regroup {
            all_counts: words(members, experts),
            extents: words(2 * members, 2),
            counts: words(1, experts / members),
            lengths: words(1, 2),
            row_of_arrival: words(arrivals, 1),
            arrival_of_row: words(padded_rows(arrivals, experts / members, GROUP_ALIGNMENT), 1),
            me: group.me as u32,
        };
        Self { own_counts, sent, regroup }
    }

    /// The rows of each of this rank's experts.
    pub fn counts(&self) -> View {
        self.regroup.counts
    }

    /// Emits the exchange of counts, and what follows from them.
    pub fn agree(&self, builder: &mut Builder) {
        let out = self.regroup.all_counts;
        let tag = Tag { phase: Phase::Dispatch, ..builder.tag };
        builder.tagged(tag, |builder| {
            let counts = vec![1; out.mat.rows as usize];
            builder.collective(Axis::Ep, Operation::AllGather { input: self.own_counts, out, counts });
            builder.kernel(self.regroup);
        });
    }

    /// Each member's part of the rows that this rank routes, or of those that it is sent.
    fn parts(&self, data: View, arrivals: bool) -> Vec<Transfer<View>> {
        let members = self.regroup.all_counts.mat.rows;
        let extent = |member| Some(self.regroup.extents.rows(u64::from(arrivals) * members + member, 1));
        (0..members)
            .map(|member| Transfer { extent: extent(member), ..Transfer::whole(member as usize, data) })
            .collect()
    }

    /// Emits the choice of as many rows as one of the two lengths says.
    fn pack(&self, builder: &mut Builder, input: View, index: View, length: u64) -> View {
        let out = builder.temporary(input.mat.dtype, index.mat.rows, input.mat.cols);
        builder.kernel(Pack { input, index, limit: Some(self.regroup.lengths.cols(length, 1)), out });
        out
    }
}

impl Routing for Routed {
    fn to_experts(&self, builder: &mut Builder, tokens: View) -> View {
        let arrived =
            builder.temporary(tokens.mat.dtype, self.regroup.row_of_arrival.mat.rows, tokens.mat.cols);
        let sends = self.parts(tokens, false);
        let receives = self.parts(arrived, true);
        builder.collective(Axis::Ep, Operation::Exchange { sends, receives });
        self.pack(builder, arrived, self.regroup.arrival_of_row, 1)
    }

    fn to_tokens(&self, builder: &mut Builder, rows: View) -> View {
        let leaving = self.pack(builder, rows, self.regroup.row_of_arrival, 0);
        let tokens = builder.temporary(rows.mat.dtype, self.sent, rows.mat.cols);
        let sends = self.parts(leaving, true);
        let receives = self.parts(tokens, false);
        builder.collective(Axis::Ep, Operation::Exchange { sends, receives });
        tokens
    }
}

/// From this rank's tokens to the rows of this rank's experts.
pub struct Dispatch<R>(pub R);

impl<R: Routing> Layer for Dispatch<R> {
    fn forward(&mut self, builder: &mut Builder, x: View) -> View {
        builder.tag.phase = Phase::Dispatch;
        self.0.to_experts(builder, x)
    }

    fn input_gradient(&mut self, builder: &mut Builder, dy: View) -> View {
        builder.tag.phase = Phase::BackwardDispatch;
        self.0.to_tokens(builder, dy)
    }
}

/// From the rows of this rank's experts back to the tokens' own ranks and places.
pub struct Combine<R>(pub R);

impl<R: Routing> Layer for Combine<R> {
    fn forward(&mut self, builder: &mut Builder, x: View) -> View {
        builder.tag.phase = Phase::Combine;
        self.0.to_tokens(builder, x)
    }

    fn input_gradient(&mut self, builder: &mut Builder, dy: View) -> View {
        builder.tag.phase = Phase::BackwardCombine;
        self.0.to_experts(builder, dy)
    }
}
