//! An order of work that keeps operands in L2. The items, such as attention heads, are cut into *sections*, and one
//! section goes through all its stages before the next begins.

/// The stage and the item of the `index`th piece of work, for `items` items that each have `stages` stages.
///
/// All the items of a section take one stage before any takes the next. If a section is smaller than the others, it is the
/// first.
#[inline(always)]
pub fn in_sections(index: u32, stages: u32, items: u32, section: u32) -> (u32, u32) {
    let section = section.max(1);
    let odd_items = items % section;
    let Some(index) = index.checked_sub(odd_items * stages) else {
        return (index / odd_items.max(1), index % odd_items.max(1));
    };
    let per_section = (section * stages).max(1);
    (index % per_section / section, odd_items + index / per_section * section + index % section)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stage_of_every_item_is_dealt_out_once() {
        for (stages, items, section) in [(1, 1, 1), (5, 9, 6), (7, 8, 2), (3, 2, 5)] {
            let mut work: Vec<_> =
                (0..stages * items).map(|index| in_sections(index, stages, items, section)).collect();
            work.sort_unstable();
            let all = (0..stages).flat_map(|stage| (0..items).map(move |item| (stage, item)));
            assert_eq!(work, all.collect::<Vec<_>>());
        }
    }
}
