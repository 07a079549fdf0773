//! Slurm's compressed lists.

/// The first name in a list of hosts such as `gpu[03-05,09],login`.
pub fn first_host(list: &str) -> Option<String> {
    let mut host = String::new();
    let mut rest = list;
    loop {
        let end = rest.find(['[', ',']).unwrap_or(rest.len());
        host += &rest[..end];
        let Some(ranges) = rest[end..].strip_prefix('[') else { break };
        let (ranges, after) = ranges.split_once(']')?;
        host += ranges.split(['-', ',']).next().filter(|first| first.parse::<u64>().is_ok())?;
        rest = after;
    }
    (!host.is_empty()).then_some(host)
}

/// A node's entry in a list of counts such as `8(x3),4`.
pub fn tasks_on(list: &str, mut node: usize) -> Option<usize> {
    for item in list.split(',') {
        let (tasks, nodes) = match item.split_once("(x") {
            Some((tasks, nodes)) => (tasks, nodes.strip_suffix(')')?.parse().ok()?),
            None => (item, 1),
        };
        if node < nodes {
            return tasks.parse().ok();
        }
        node -= nodes;
    }
    None
}
