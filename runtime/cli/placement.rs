//! The flags that say where ranks run, which every command with ranks has.

use super::invocation::Invocation;
use super::model::block_named;
use super::unused::note_unused;
use super::{Cli, positive_number};
use crate::Result;
use crate::error::require;
use crate::launch::{Backend, Device, Job, Placement, RankEnv, Transport};
use clap::{ArgMatches, Args, CommandFactory};
use std::path::PathBuf;
use std::time::Duration;

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Where ranks run")]
pub struct PlacementFlags {
    /// What the ranks run on
    #[arg(long, value_enum, default_value_t)]
    pub device: Device,
    /// How they communicate
    #[arg(long, value_enum, default_value_t)]
    pub transport: Transport,
    /// Never touch another rank's memory: everything goes through NCCL, fused operations included
    #[arg(long)]
    pub no_peer_memory: bool,
    /// How long a rank waits for another, at start too
    #[arg(long, value_name = "SECONDS", default_value = "180", value_parser = seconds)]
    pub timeout: Duration,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    positive_number(text).map(Duration::from_secs_f64)
}

/// The number of ranks that a launcher started, or else `default`.
pub fn launched_or(default: usize) -> usize {
    RankEnv::find().ok().flatten().map_or(default, |rank_env| rank_env.world)
}

impl PlacementFlags {
    pub fn choose(&self, world: usize) -> Result<(Placement, Job)> {
        require!(
            !self.no_peer_memory || self.transport != Transport::Peer,
            "--no-peer-memory cannot be used with --transport peer"
        );
        let mut placement = Placement::choose(self.device, self.transport, world)?;
        if self.no_peer_memory && placement.backend == Backend::SharedGpu && world > 1 {
            placement = Placement::choose(self.device, Transport::Nccl, world)?;
        }
        if placement.backend == Backend::Cpu {
            note_unused(&["no-peer-memory"], "the ranks are threads on the CPU");
        }
        let mut job = Job { peer_memory: !self.no_peer_memory, ..placement.job(self.timeout) };
        if let Some(invocation) = Invocation::current() {
            agree_on_flags(&mut job, &Cli::command(), &invocation.matches, "runtime");
        }
        Ok((placement, job))
    }
}

/// Has the ranks compare their command and its flags. Hosts may mount a file under different paths, so of a path
/// they compare only whether there is one.
fn agree_on_flags(job: &mut Job, command: &clap::Command, matches: &ArgMatches, name: &str) {
    job.agree_on("the command", format_args!("`{name}`"));
    for argument in command.get_arguments() {
        let id = argument.get_id().as_str();
        let Ok(Some(values)) = matches.try_get_raw(id) else { continue };
        let flag = argument.get_long().map_or(id.to_uppercase(), |long| format!("--{long}"));
        let path = matches.try_get_one::<PathBuf>(id).ok().flatten();
        if path.is_some_and(|path| id != "model" || block_named(path).is_none()) {
            job.agree_on(&flag, "given");
        } else if id != "timeout" {
            job.agree_on(&flag, values.map(|value| value.to_string_lossy()).collect::<Vec<_>>().join(","));
        }
    }
    if let Some((word, matches)) = matches.subcommand()
        && let Some(command) = command.find_subcommand(word)
    {
        agree_on_flags(job, command, matches, &format!("{name} {word}"));
    }
}
