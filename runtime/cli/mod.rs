//! The `runtime` command: flags and printing only.

mod doctor;
mod eval;
mod fused;
mod fused_shape;
mod generate;
mod invocation;
mod language;
mod layout;
mod model;
mod optimizer;
mod placement;
mod plan;
mod probe;
mod progress;
mod resolved;
mod source;
mod stack;
mod suite;
mod tokenize;
mod train;
mod train_language;
mod unused;
mod verify;

pub use model::ModelFlags;

use crate::error::error;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use invocation::Invocation;
use placement::{PlacementFlags, launched_or};
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::OnceLock;

/// Model-parallel training on GPU kernels written in Rust
#[derive(Parser)]
#[command(name = "runtime", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Train(Box<train::TrainFlags>),
    Eval(Box<eval::EvalFlags>),
    Generate(generate::GenerateFlags),
    Tokenize(tokenize::TokenizeFlags),
    Verify(Box<verify::VerifyFlags>),
    Plan(Box<plan::PlanFlags>),
    Fused(fused::FusedFlags),
    #[command(subcommand)]
    Probe(probe::ProbeCommand),
    Suite(suite::SuiteFlags),
    Doctor(doctor::DoctorFlags),
    /// Print a shell's completions
    Completions {
        shell: clap_complete::Shell,
    },
}

/// Why standard output could not be written. The command goes on, so that a run's work is kept, and then fails.
static OUTPUT_FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Prints to standard output. A closed pipe is not an error.
fn say(text: impl std::fmt::Display) {
    let mut out = io::stdout();
    if let Err(cause) = write!(out, "{text}").and_then(|()| out.flush())
        && cause.kind() != io::ErrorKind::BrokenPipe
    {
        OUTPUT_FAILURE.get_or_init(|| cause);
    }
}

/// Runs the command line. A usage or input error exits with 2, and any other failure with 1.
pub fn main() -> ExitCode {
    crate::launch::signals::exit_on_signals();
    let command =
        |line: &Invocation| Cli::from_arg_matches(&line.matches).map_err(|cause| error!(Input, "{cause}"));
    let result = Invocation::parse().and_then(command).and_then(|cli| match cli.command {
        Command::Train(flags) => flags.run(),
        Command::Eval(flags) => flags.run(),
        Command::Generate(flags) => flags.run(),
        Command::Tokenize(flags) => flags.run(),
        Command::Verify(flags) => flags.run(),
        Command::Plan(flags) => flags.run(),
        Command::Fused(flags) => flags.run(),
        Command::Probe(flags) => flags.run(),
        Command::Suite(flags) => flags.run(),
        Command::Doctor(flags) => flags.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "runtime", &mut script);
            say(String::from_utf8_lossy(&script));
            Ok(())
        }
    });
    let printed =
        OUTPUT_FAILURE.get().map(|cause| error!(Failed, "standard output cannot be written: {cause}"));
    result.and(printed.map_or(Ok(()), Err)).map_or_else(
        |error| {
            let _ = writeln!(std::io::stderr(), "error: {error}");
            error.exit_code().into()
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Parses a flag's value that must be a positive number of a sensible size.
fn positive_number(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.001..=1e6).contains(number));
    number.ok_or("it must be a number from 0.001 to 1000000")
}
