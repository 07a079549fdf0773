//! The order in which a run takes its sequences. It is computed and not stored, so one number says where a run is.

/// Feistel networks of few bits need more rounds than the usual four to mix well.
const ROUNDS: u64 = 8;

/// An endless or finite list of sequence numbers, epoch after epoch. It knows nothing of ranks or batches.
#[derive(Clone, Copy, Debug)]
pub struct SampleOrder {
    /// The sequences of an epoch: at least 1.
    pub count: u64,
    /// With a seed, each epoch has a permutation of its own. Without one, each is in the data's order.
    pub seed: Option<u64>,
    /// The epochs after which the list ends.
    pub epochs: Option<u64>,
}

impl SampleOrder {
    /// The length of the list, which saturates if it is endless.
    pub fn end(&self) -> u64 {
        self.epochs.map_or(u64::MAX, |epochs| epochs.saturating_mul(self.count))
    }

    /// The sequence at a position of the list, unless the list has ended.
    pub fn sequence_at(&self, position: u64) -> Option<u64> {
        let epoch = position / self.count;
        let index = position % self.count;
        let sequence = self.seed.map_or(index, |seed| permute(index, self.count, mix(mix(seed) ^ epoch)));
        (position < self.end()).then_some(sequence)
    }
}

/// A permutation of `0..count`, chosen by `key`. A Feistel network permutes the numbers of an even count of bits, and
/// it is applied again until the result is in range, which takes under four tries on average.
fn permute(mut index: u64, count: u64, key: u64) -> u64 {
    let half_bits = (u64::BITS - (count - 1).leading_zeros()).div_ceil(2).max(1);
    let mask = (1 << half_bits) - 1;
    loop {
        let mut left = index >> half_bits;
        let mut right = index & mask;
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ (mix(key ^ (round << 32) ^ right) & mask));
        }
        index = left << half_bits | right;
        if index < count {
            return index;
        }
    }
}

/// One step of SplitMix64. A checkpoint's position depends on it, so it must never change.
fn mix(state: u64) -> u64 {
    let mut bits = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}
