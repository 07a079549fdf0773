//! The limits in the manual. Every command here runs under a cap of at most 1 GiB.

use crate::ranks::{is_refused, runtime, succeeds};
use std::os::unix::process::CommandExt;
use std::process::Command;

const GIB: u64 = 1 << 30;

/// A `runtime` command whose address space is limited, as under `ulimit -v`.
fn capped(bytes: u64, arguments: &str) -> Command {
    let mut command = runtime(arguments);
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the call is safe between fork and exec, and only reads the struct.
    let cap = move || match unsafe { libc::setrlimit(libc::RLIMIT_AS, &raw const limit) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    };
    unsafe { command.pre_exec(cap) };
    command
}

/// Flags with `#` for a size, its largest value, and the limit that the next one breaks.
const LIMITS: [(&str, u64, u64); 14] = [
    ("mlp --batch 1000000000 --tp 2 --dp #", 1 << 19, 1 << 20),
    ("mlp --sp --batch 1024 --tp #", 256, 256),
    ("mlp --layers 300 --pp #", 256, 256),
    ("mlp --layers #", 4096, 4096),
    ("mlp --d-model #", 1 << 20, 1 << 20),
    ("mlp --hidden #", 1 << 20, 1 << 20),
    ("mlp --dp 8 --batch #", 1 << 32, 1 << 32),
    ("mlp --batch #", 1 << 30, 1 << 30),
    ("mlp --layers 1 --batch 5000 --microbatches #", 4096, 4096),
    ("moe --experts #", 256, 256),
    ("moe --experts 32 --top-k #", 16, 16),
    ("swiglu --layers 128 --batch 256 --microbatches #", 128, 1 << 14),
    ("moe --experts 256 --layers #", 256, 1 << 16),
    ("moe --experts 256 --ep 256 --dp 256 --batch 65536 --layers 4 --microbatches #", 128, 1 << 17),
];

fn in_the_manual(limit: u64) -> bool {
    include_str!("../../docs/limits.md").replace(',', "").contains(&format!("| {limit} "))
}

#[test]
fn a_size_at_its_limit_is_planned() {
    for (flags, most, _) in LIMITS {
        succeeds(&mut capped(GIB, &format!("plan --model {}", flags.replace('#', &most.to_string()))));
    }
}

#[test]
fn a_size_past_its_limit_is_refused_by_every_command() {
    let whole_model = ("mlp --layers 256 --pp 16 --batch 1024 --microbatches #", 512, 1 << 17);
    for (flags, most, limit) in LIMITS.into_iter().chain([whole_model]) {
        assert!(in_the_manual(limit), "{flags}");
        for command in ["plan", "train", "verify"] {
            let line = |size: u64| format!("{command} --model {}", flags.replace('#', &size.to_string()));
            is_refused(&mut capped(GIB, &line(most + 1)), &format!("the limit is {limit}"));
            is_refused(&mut capped(GIB, &line(u64::MAX)), "too large");
        }
    }
}

#[test]
fn what_the_host_cannot_hold_is_refused_before_it_starts() {
    let tiny = "--model mlp --layers 1 --d-model 1 --hidden 1 --batch 2000";
    for (flags, cause) in [
        ("--model mlp --d-model 4096 --hidden 8192", "the host has 1.0 free"),
        ("--d-model 8192 --hidden 8192", "the host has 1.0 free"),
        ("--model mlp --layers 4096 --d-model 1048576 --hidden 1048576", "do not fit in memory"),
        (
            "--model mlp --layers 4096 --microbatches 4 --batch 4294967296 --d-model 8 --hidden 8",
            "do not fit",
        ),
        (
            "--model swiglu --layers 1 --d-model 1024 --hidden 13000 --batch 2",
            "they need 1.1 GiB, and the host has 1.0 free",
        ),
        (&format!("{tiny} --dp 1025"), "the limit is 1024"),
    ] {
        is_refused(&mut capped(GIB, &format!("train --device cpu {flags}")), cause);
    }
    // The stacks of 1,024 threads alone take 2 GiB.
    let output = capped(GIB, &format!("train --device cpu {tiny} --dp 1024")).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && message.contains("do not allow 1024 threads"), "{message}");
}

#[test]
fn a_run_that_does_not_fit_is_refused_with_flags_that_do() {
    let run =
        "train --device cpu --model swiglu --layers 16 --d-model 2 --hidden 128 --batch 65536 --steps 1";
    let output = capped(GIB, run).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && output.stdout.is_empty(), "{message}");
    let (_, flags) = message.split_once("This layout would fit: ").unwrap_or_else(|| panic!("{message}"));
    succeeds(&mut capped(GIB, &format!("{run} {flags}")));
}

#[test]
fn memory_that_runs_out_where_no_check_foresaw_it_is_an_error_and_no_abort() {
    let line = "plan --model moe --d-model 4 --hidden 4 --microbatches 4096 --batch 32768 --dp 8 --ep 8";
    is_refused(&mut capped(GIB / 2, line), "refused an allocation");
}

/// Which of the two happens depends on the host, whose threads take part of the address space.
#[test]
fn a_run_that_barely_fits_either_ends_well_or_is_refused() {
    let line =
        "train --device cpu --model swiglu --d-model 1024 --hidden 12208 --layers 1 --batch 2 --steps 1";
    let output = capped(GIB, line).output().unwrap();
    let is_explained = String::from_utf8_lossy(&output.stderr).contains("fit in memory");
    assert!(output.status.success() || (output.status.code() == Some(2) && is_explained), "{output:?}");
}

#[test]
fn a_huge_header_is_refused_on_either_side_of_the_limit() {
    const LIMIT: usize = 25_000_000;
    assert!(in_the_manual(LIMIT as u64));
    let safetensors = |length: usize, text: &str| [&length.to_le_bytes(), text.as_bytes()].concat();
    // Nothing takes more memory to parse than a long list.
    let list = format!(r#"{{"a":{{"shape":[{}0]}}}}"#, "0,".repeat(LIMIT / 2 - 10));
    let folder = tempfile::tempdir().unwrap();
    for (bytes, cause) in [
        (safetensors(LIMIT + 1, "{}"), "the limit is 25000000"),
        (safetensors(usize::MAX, "{}"), "the limit is 25000000"),
        (safetensors(list.len(), &list), "its header is wrong"),
        (b"\x93NUMPY\x02\x00\x01\x00\x01\x00{}".to_vec(), "the limit is 65536"),
    ] {
        std::fs::write(folder.path().join("rows"), bytes).unwrap();
        is_refused(capped(GIB, "train --model mlp --data rows --targets rows").current_dir(&folder), cause);
    }
}

#[test]
fn a_world_of_16384_is_planned_in_500_mb() {
    let model = "swiglu --layers 128 --d-model 16384 --hidden 53248 --dtype bf16";
    let line = format!("plan --model {model} --tp 8 --pp 16 --dp 128 --batch 16777216 --microbatches 32");
    let tables = succeeds(&mut capped(500_000_000, &line));
    assert!(tables.contains("among 48 of the ranks") && tables.contains("a world of 16384"), "{tables}");
}
