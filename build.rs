//! Gives the crate its kernels' PTX: the committed files while they match the sources, and a fresh build otherwise.
//!
//! `WARPWEAVE_PTX=update` also rewrites the committed files, and `WARPWEAVE_PTX=check` fails if they are stale.

use gpu_kernels::table::{ALL, KernelInfo};
use proc_macro2::{TokenStream, TokenTree};
use sha2::{Digest, Sha256};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SOURCES: &str = "gpu-kernels/src";
/// The folder of committed PTX. It holds a file for each kernel, and [`SOURCES_HASH`].
const COMMITTED: &str = "runtime/cuda/ptx";
/// The hash of the sources that the files beside it were built from.
const SOURCES_HASH: &str = "sources.sha256";
const TRIPLE: &str = "nvptx64-nvidia-cuda";

/// Everything is inlined and every loop of constant length unrolled, or register arrays would end up in memory.
const KERNEL_FLAGS: &str = "--edition 2024 --crate-name gpu_kernels --crate-type cdylib --cap-lints allow \
    -C target-cpu=sm_90a -C target-feature=+ptx83 -C opt-level=3 -C panic=abort -C lto=fat -C codegen-units=1 \
    -C llvm-args=-unroll-threshold=1000000 -C llvm-args=-unroll-runtime=false \
    -C llvm-args=-unroll-allow-partial=false -C llvm-args=-unroll-allow-peeling=false \
    -C llvm-args=-inline-threshold=1000000 -C llvm-args=-unswitch-threshold=0";

fn main() {
    for path in [SOURCES, COMMITTED].into_iter().filter(|path| Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={path}");
    }
    println!("cargo::rerun-if-env-changed=WARPWEAVE_PTX");
    if let Err(error) = provide_ptx() {
        for line in error.to_string().lines() {
            println!("cargo::error={line}");
        }
    }
}

/// Writes `ptx.rs`, which embeds each kernel's file in the order of [`ALL`].
fn provide_ptx() -> Result<()> {
    let mode = env::var("WARPWEAVE_PTX").unwrap_or_default();
    if !["", "check", "update"].contains(&mode.as_str()) {
        return Err(format!("WARPWEAVE_PTX is {mode:?}, not `check` or `update`").into());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut folder = std::path::absolute(COMMITTED)?;
    // A packaged crate has the PTX and not the sources.
    let current = Path::new(SOURCES).exists().then(hash_sources).transpose()?;
    let committed = fs::read_to_string(folder.join(SOURCES_HASH)).unwrap_or_default();
    if let Some(hash) = current.filter(|hash| *hash != committed) {
        match mode.as_str() {
            "check" => {
                return Err(format!("{COMMITTED} is stale: run `WARPWEAVE_PTX=update cargo build`").into());
            }
            "update" => {}
            _ => folder = out.join("ptx"),
        }
        write_kernels(&compile(&out)?, &folder)?;
        fs::write(folder.join(SOURCES_HASH), hash)?;
    }
    let embed = |name: &str| format!("include_str!({:?})", folder.join(name));
    let kernels: Vec<String> = ALL.iter().map(|kernel| embed(&format!("{}.ptx", kernel.name))).collect();
    let code = format!(
        "const PTX: [&str; {}] = [{}];\nconst SOURCES_HASH: &str = {};\n",
        kernels.len(),
        kernels.join(", "),
        embed(SOURCES_HASH)
    );
    Ok(fs::write(out.join("ptx.rs"), code)?)
}

/// A hash of the sources' tokens, which comments and formatting do not change.
fn hash_sources() -> Result<String> {
    // This file counts too, since it holds the compiler's flags and edits the PTX.
    let mut files = vec![PathBuf::from("build.rs")];
    let mut folders = vec![PathBuf::from(SOURCES)];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                files.push(path);
            }
        }
    }
    files.sort();
    let mut hash = Sha256::new();
    for file in files {
        let text = fs::read_to_string(&file)?;
        // Comment lines are removed first, because the lexer would turn doc comments into attributes and so hash them.
        let code: Vec<&str> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        let tokens = code.join("\n").parse().map_err(|cause| format!("{}: {cause}", file.display()))?;
        hash_tokens(tokens, &mut hash);
    }
    Ok(format!("{:x}\n", hash.finalize()))
}

fn hash_tokens(tokens: TokenStream, hash: &mut Sha256) {
    for token in tokens {
        match token {
            TokenTree::Group(group) => {
                hash.update(format!("{:?}(", group.delimiter()));
                hash_tokens(group.stream(), hash);
                hash.update(")");
            }
            other => hash.update(format!("{other} ")),
        }
    }
}

/// The stable compiler, allowed the unstable features that the target needs.
fn rustc() -> Command {
    let mut command = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    command.env("RUSTC_BOOTSTRAP", "1");
    command
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        return Err(format!("rustc failed for {TRIPLE}:\n{}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// A sysroot with `core` for the target: the toolchain's own, or the one that `scripts/nvptx-sysroot` builds.
fn sysroot() -> Result<PathBuf> {
    let own = PathBuf::from(run(rustc().args(["--print", "sysroot"]))?.trim());
    let found = [own, "target/nvptx-sysroot".into()]
        .into_iter()
        .find(|root| root.join("lib/rustlib").join(TRIPLE).exists());
    found.ok_or_else(|| {
        format!("the kernels changed and must be compiled: run `rustup target add {TRIPLE}` or `scripts/nvptx-sysroot`")
            .into()
    })
}

/// All kernels, as one module of PTX.
fn compile(out: &Path) -> Result<String> {
    let file = out.join("all_kernels.ptx");
    // Link-time optimisation, which brings in `core`, runs only when linking is asked for. Only the assembly is needed,
    // so the linker is the program `true`, which does nothing.
    run(rustc()
        .args(KERNEL_FLAGS.split_whitespace())
        .args(["--target", TRIPLE, "-C", "linker=true"])
        .arg(format!("--emit=asm={},link", file.display()))
        .arg("--sysroot")
        .arg(sysroot()?)
        .arg("--out-dir")
        .arg(out)
        .arg(format!("{SOURCES}/lib.rs")))?;
    Ok(fs::read_to_string(file)?)
}

/// Cuts a module into a whole module for each kernel, and removes the files of kernels that are gone.
fn write_kernels(module: &str, folder: &Path) -> Result<()> {
    const ENTRY: &str = ".visible .entry ";
    let lines = module.lines().map(|line| line.split("//").next().unwrap_or_default().trim_end());
    let module: String = lines.filter(|line| !line.is_empty()).flat_map(|line| [line, "\n"]).collect();
    let mut entries = module.split(ENTRY);
    let preamble = entries.next().unwrap_or_default();
    fs::create_dir_all(folder)?;
    for file in fs::read_dir(folder)? {
        fs::remove_file(file?.path())?;
    }
    for entry in entries {
        let name = entry.split('(').next().unwrap_or_default();
        let kernel = ALL.iter().find(|kernel| kernel.name == name).ok_or("a kernel is not in the table")?;
        let note = format!("// Generated by build.rs; do not edit. Oldest GPU: {}.", kernel.oldest.name());
        let text = format!("{note}\n{preamble}{ENTRY}{}", annotate(entry, kernel));
        fs::write(folder.join(format!("{name}.ptx")), without_function_number(&text))?;
    }
    Ok(())
}

/// Adds what rustc cannot state: launch bounds, and a tensor map's alignment.
fn annotate(entry: &str, kernel: &KernelInfo) -> String {
    let bounds =
        format!("\n)\n.maxntid {}, 1, 1\n.minnctapersm {}\n", kernel.block.threads, kernel.block.resident);
    entry.replacen(".param .align 16", ".param .align 64", 1).replacen("\n)\n", &bounds, 1)
}

/// Removes the function's index in its module from LLVM's labels. Otherwise adding one kernel would change the files of
/// all later ones.
fn without_function_number(ptx: &str) -> String {
    ["$L__BB", "__local_depot"].into_iter().fold(ptx.into(), |text: String, label| {
        let mut pieces = text.split(label);
        let first = pieces.next().unwrap_or_default();
        let rest = pieces.flat_map(|piece| [label, piece.trim_start_matches(|c: char| c.is_ascii_digit())]);
        std::iter::once(first).chain(rest).collect()
    })
}
