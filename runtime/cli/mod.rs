//! The `runtime` command: flags and printing only.

mod fused;
mod model;
mod probe;
mod suite;
mod train;

pub use model::ModelFlags;

use crate::Result;
use crate::launch::{Device, Job, Placement, Transport};
use clap::{Args, Parser, Subcommand};
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

/// Model-parallel training on GPU kernels written in Rust
#[derive(Parser)]
#[command(name = "runtime", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Train(Box<train::Flags>),
    Fused(fused::Flags),
    #[command(subcommand)]
    Probe(probe::Flags),
    Suite(suite::Flags),
}

#[derive(Args)]
#[command(next_help_heading = "Where ranks run")]
struct PlacementFlags {
    /// What the ranks run on
    #[arg(long, value_enum, default_value_t)]
    device: Device,
    /// How they communicate
    #[arg(long, value_enum, default_value_t)]
    transport: Transport,
    /// How long a rank waits for another
    #[arg(long, value_name = "SECONDS", default_value = "180", value_parser = seconds)]
    timeout: Duration,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be a number from 0.001 to 1000000")
}

impl PlacementFlags {
    fn choose(&self, world: usize) -> Result<(Placement, Job)> {
        let placement = Placement::choose(self.device, self.transport, world)?;
        let job = Job::new(placement.venue, world, self.timeout);
        Ok((placement, job))
    }
}

/// Prints to standard output. A reader that has gone away is no error.
fn say(text: impl std::fmt::Display) {
    let _ = write!(std::io::stdout(), "{text}");
}

/// Runs the command line. A usage or input error exits with 2, and any other failure with 1.
pub fn main() -> ExitCode {
    crate::launch::signals::exit_on_signals();
    let result = match Cli::parse().command {
        Command::Train(flags) => flags.run(),
        Command::Fused(flags) => flags.run(),
        Command::Probe(flags) => flags.run(),
        Command::Suite(flags) => flags.run(),
    };
    result.map_or_else(
        |error| {
            let _ = writeln!(std::io::stderr(), "error: {error}");
            error.exit_code().into()
        },
        |()| ExitCode::SUCCESS,
    )
}
