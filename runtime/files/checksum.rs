//! The checksums in a .safetensors header: one for each tensor, which ranks can take of their own parts and add up, and
//! one for the header's metadata.

use crate::Result;
use crate::error::require;
use std::collections::BTreeMap;
use twox_hash::XxHash64;

const TENSORS_KEY: &str = "checksums";
const HEADER_KEY: &str = "header-checksum";

/// The checksum's terms for consecutive values, of which the first is element `first` of its tensor.
///
/// A tensor's checksum is the sum of `bits * (2 * index + 1)` over its elements, modulo 2^64. The factors are odd and all
/// differ, so a changed element, two changed bits and two swapped elements each change it.
pub fn checksum(first: u64, values: &[f32]) -> u64 {
    /// The elements that are summed at a time. With this many, neither sum overflows, and each multiplication is of two
    /// 32-bit numbers.
    const RUN: usize = 1 << 12;
    let of_run = |(run, values): (usize, &[f32])| {
        let mut sum = 0;
        let mut weighted = 0;
        for (index, value) in values.iter().enumerate() {
            sum += u64::from(value.to_bits());
            weighted += u64::from(value.to_bits()) * u64::from(index as u32);
        }
        sum.wrapping_mul(2 * (first + (run * RUN) as u64) + 1).wrapping_add(2 * weighted)
    };
    values.chunks(RUN).enumerate().map(of_run).fold(0, u64::wrapping_add)
}

/// Adds the tensors' checksums to a header's metadata, in the order of their names, and then that of the metadata.
pub(super) fn write(metadata: &mut BTreeMap<String, String>, checksums: BTreeMap<&str, u64>) {
    let listed: Vec<String> = checksums.values().map(|checksum| format!("{checksum:016x}")).collect();
    metadata.insert(TENSORS_KEY.into(), listed.join(" "));
    metadata.insert(HEADER_KEY.into(), of_metadata(metadata));
}

/// The checksums of the tensors that have these sorted names, if the metadata has any.
pub(super) fn read(
    mut metadata: BTreeMap<String, String>,
    names: Vec<String>,
) -> Result<BTreeMap<String, u64>> {
    let recorded = metadata.remove(HEADER_KEY);
    let listed = metadata.get(TENSORS_KEY);
    if recorded.is_none() && listed.is_none() {
        return Ok(BTreeMap::new());
    }
    let words = listed.into_iter().flat_map(|listed| listed.split(' '));
    let checksums: Vec<u64> = words.filter_map(|word| u64::from_str_radix(word, 16).ok()).collect();
    require!(
        recorded == Some(of_metadata(&metadata)) && checksums.len() == names.len(),
        "it is damaged: its header does not match its checksum"
    );
    Ok(names.into_iter().zip(checksums).collect())
}

fn of_metadata(metadata: &BTreeMap<String, String>) -> String {
    format!("{:016x}", XxHash64::oneshot(0, serde_json::json!(metadata).to_string().as_bytes()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_parts_of_a_tensor_add_up_to_the_documented_sum() {
        let values: Vec<f32> = (0..10_000).map(|index| (index as f32).sin()).collect();
        let terms = values.iter().zip(0..).map(|(value, index)| u64::from(value.to_bits()) * (2 * index + 1));
        let parts = super::checksum(0, &values[..777]).wrapping_add(super::checksum(777, &values[777..]));
        assert_eq!(parts, terms.fold(0, u64::wrapping_add));
    }
}
