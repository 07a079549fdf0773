//! The kernels' PTX, which `build.rs` provides. Each kernel is a module of its own, so the driver compiles only
//! those that a run uses.

use gpu_kernels::table::{ALL, KernelInfo, Target};

include!(concat!(env!("OUT_DIR"), "/ptx.rs"));

/// The hash of the sources that the kernels were built from.
pub fn sources_hash() -> &'static str {
    SOURCES_HASH.trim_end()
}

/// A kernel's module for a target, unless the kernel needs a newer one.
///
/// A kernel is stored once, for Hopper. On older GPUs it is the same code without programmatic dependent launch.
pub(super) fn module(kernel: &KernelInfo, target: Target) -> Option<String> {
    let stored = PTX[ALL.iter().position(|known| known.name == kernel.name)?];
    match (target, kernel.oldest) {
        (Target::Sm90a, _) => Some(stored.into()),
        (Target::Sm80, Target::Sm90a) => None,
        (Target::Sm80, Target::Sm80) => {
            let lines = stored.split_inclusive('\n').filter(|line| !line.contains("griddepcontrol"));
            Some(lines.collect::<String>().replacen(".target sm_90a", ".target sm_80", 1))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_in_the_table_is_a_whole_module_for_each_of_its_targets() {
        for (kernel, target) in
            ALL.iter().flat_map(|kernel| [(kernel, kernel.oldest), (kernel, Target::Sm90a)])
        {
            let source = module(kernel, target).unwrap();
            let name = kernel.name;
            assert_eq!(source.matches(".entry").count(), 1, "{name}");
            assert!(source.contains(&format!(".entry {name}(")), "{name}");
            assert!(source.contains(&format!(".target {}\n", target.name())), "{name}");
            assert!(source.contains(&format!(".maxntid {},", kernel.block.threads)), "{name}");
            assert_eq!(source.contains("griddepcontrol"), target == Target::Sm90a, "{name}");
            assert!(!source.contains(".func") && !source.contains(".global .align"), "{name} is not whole");
        }
    }
}
