//! Checks the source of `runtime/`: a folder uses only the folders before it, and only `launch/` and `main.rs` exit
//! the process or set an environment variable.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use std::path::Path;

/// The crate's top-level modules. Each may use only those before it.
const ORDER: [&str; 13] = [
    "error", "values", "program", "backend", "files", "model", "cpu", "cuda", "launch", "api", "train",
    "tools", "cli",
];
/// Functions that end the process or change its environment.
const PROCESS_CALLS: [&str; 7] = ["exit", "_exit", "set_var", "remove_var", "setenv", "unsetenv", "putenv"];

fn tokens(stream: TokenStream) -> Vec<TokenTree> {
    stream.into_iter().collect()
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

/// Follows the path that `path` starts with, from a module `depth` levels below the crate's root. Returns the names
/// that it takes from the root.
fn root_names(path: &[TokenTree], depth: usize) -> Vec<String> {
    match path {
        [first, rest @ ..] if is(first, "crate") => root_names(rest, 0),
        [first, rest @ ..] if is(first, "super") => root_names(rest, depth.saturating_sub(1)),
        [first, rest @ ..] if is(first, "self") || is(first, ":") => root_names(rest, depth),
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => tokens(group.stream())
            .split(|token| is(token, ","))
            .flat_map(|path| root_names(path, depth))
            .collect(),
        [name, ..] if depth == 0 => vec![name.to_string()],
        _ => Vec::new(),
    }
}

/// What some code mentions. Comments and strings do not count, and macros' bodies do.
#[derive(Default)]
struct Mentions {
    root_names: Vec<String>,
    process_calls: Vec<String>,
}

impl Mentions {
    fn scan(&mut self, code: &[TokenTree], depth: usize) {
        for (index, token) in code.iter().enumerate() {
            let rest = &code[index + 1..];
            if let TokenTree::Group(group) = token {
                let is_module = index >= 2 && is(&code[index - 2], "mod");
                self.scan(&tokens(group.stream()), depth + usize::from(is_module));
            } else if PROCESS_CALLS.iter().any(|call| is(token, call)) {
                self.process_calls.push(token.to_string());
            } else if matches!(rest, [first, second, ..] if is(first, ":") && is(second, ":")) {
                if is(token, "crate") || is(token, "super") {
                    self.root_names.extend(root_names(&code[index..], depth));
                } else if is(token, "process") || is(token, "libc") {
                    self.process_calls.extend(root_names(rest, 0).into_iter().filter(|name| name == "abort"));
                }
            }
        }
    }
}

/// The place in [`ORDER`] of a module, or of the module that `lib.rs` re-exports a name from. A name that it
/// re-exports from another crate has the first place.
fn place_of(name: &str) -> Option<usize> {
    let module_place = |name: &str| ORDER.iter().position(|module| *module == name);
    module_place(name).or_else(|| {
        let mut exports = include_str!("../runtime/lib.rs").split("pub use ").skip(1);
        exports.find_map(|export| {
            let words: Vec<&str> =
                export.split(';').next()?.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
            words.contains(&name).then(|| module_place(words[0]).unwrap_or(0))
        })
    })
}

/// What is wrong with one file. `path` is relative to `runtime/`.
fn violations(path: &str, source: &str) -> Vec<String> {
    let modules: Vec<&str> = path.trim_end_matches(".rs").trim_end_matches("/mod").split('/').collect();
    let mut mentions = Mentions::default();
    mentions.scan(&tokens(source.parse().unwrap()), modules.len());
    let mut found = Vec::new();
    if !["launch", "main"].contains(&modules[0]) {
        found.extend(
            mentions
                .process_calls
                .iter()
                .map(|call| format!("{path} calls {call}, which only launch/ and main.rs may")),
        );
    }
    if !["lib", "main"].contains(&modules[0]) {
        let own = ORDER.iter().position(|module| *module == modules[0]);
        let own = own.unwrap_or_else(|| panic!("{path} has no place in ORDER"));
        let later = mentions.root_names.iter().filter(|name| place_of(name).is_none_or(|place| place > own));
        found.extend(later.map(|name| format!("{path} uses crate::{name}, which does not come before it")));
    }
    found
}

#[test]
fn the_runtime_keeps_its_order_and_leaves_the_process_to_launch() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("runtime");
    let mut pending = vec![root.clone()];
    let mut found = Vec::new();
    let mut files = 0;
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let relative = path.strip_prefix(&root).unwrap().to_str().unwrap();
            found.extend(violations(relative, &std::fs::read_to_string(&path).unwrap()));
            files += 1;
        }
    }
    assert!(files > ORDER.len() && found.is_empty(), "{files} files were read:\n{}", found.join("\n"));
}

#[test]
fn planted_violations_are_found() {
    for (path, source, cause) in [
        ("cuda/rank.rs", "use crate::launch::Job;", "crate::launch"),
        ("cuda/rank.rs", "use crate::{Result, program::{Op, View}, {train::Run}};", "crate::train"),
        ("cuda/rank.rs", "use super::super::api::Kernels;", "crate::api"),
        ("cuda/rank.rs", "use super::{Gpu, super::{cpu, cli}};", "crate::cli"),
        ("cuda/mod.rs", "fn f() { println!(\"{}\", super::tools::NAME) }", "crate::tools"),
        ("cuda/mod.rs", "mod tests { use super::super::launch; }", "crate::launch"),
        ("cuda/rank.rs", "use crate::Transport;", "crate::Transport"),
        ("cuda/rank.rs", "use crate::*;", "crate::*"),
        ("values.rs", "macro_rules! m { () => { $crate::program::Op } }", "crate::program"),
        ("cli/mod.rs", "fn f() { std::process::exit(1) }", "calls exit"),
        ("api/ranks.rs", "use std::process::{Command, abort};", "calls abort"),
        ("lib.rs", "use std::env::set_var as set;", "calls set_var"),
    ] {
        let found = violations(path, source);
        assert!(!found.is_empty() && found.iter().all(|line| line.contains(cause)), "{source}: {found:?}");
    }
    for (path, source) in [
        (
            "cuda/rank.rs",
            "use crate::{Error, bf16, cpu::CpuRank}; // crate::launch\n pub(crate) fn abort() {}",
        ),
        ("cuda/mod.rs", "mod tests { use super::tools; }"),
        ("launch/signals.rs", "fn f() { libc::_exit(1) }"),
    ] {
        assert_eq!(violations(path, source), [""; 0], "{source}");
    }
}
