//! The `runtime` command: flags and printing only.

mod doctor;
mod eval;
mod fused;
mod generate;
mod language;
mod layout;
mod model;
mod optimizer;
mod placement;
mod plan;
mod probe;
mod progress;
mod resume;
mod source;
mod suite;
mod tokenize;
mod train;
mod train_language;
mod verify;

pub use model::ModelFlags;

use crate::train::CheckpointHeader;
use clap::{CommandFactory, Parser, Subcommand};
use placement::{PlacementFlags, launched_or};
use std::io::Write;
use std::process::ExitCode;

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

/// Prints to standard output. A closed pipe is not an error.
fn say(text: impl std::fmt::Display) {
    let _ = write!(std::io::stdout(), "{text}");
}

/// The command line, with the flags that a language model's checkpoint adds to it.
fn parse() -> crate::Result<Command> {
    let command = Cli::parse().command;
    let matches = Cli::command().get_matches();
    let (Command::Train(flags), Some((_, given))) = (&command, matches.subcommand()) else {
        return Ok(command);
    };
    let Some(path) = flags.language_checkpoint() else { return Ok(command) };
    let recorded = resume::missing_arguments(given, &CheckpointHeader::open(path)?)?;
    Ok(Cli::parse_from(std::env::args_os().chain(recorded.into_iter().map(Into::into))).command)
}

/// Runs the command line. A usage or input error exits with 2, and any other failure with 1.
pub fn main() -> ExitCode {
    crate::launch::signals::exit_on_signals();
    let result = parse().and_then(|command| match command {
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
    result.map_or_else(
        |error| {
            let _ = writeln!(std::io::stderr(), "error: {error}");
            error.exit_code().into()
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Parses a flag's value that must be a positive number of a sensible size.
fn figure(text: &str) -> Result<f64, &'static str> {
    let figure = text.parse().ok().filter(|figure| (0.001..=1e6).contains(figure));
    figure.ok_or("it must be a number from 0.001 to 1000000")
}
