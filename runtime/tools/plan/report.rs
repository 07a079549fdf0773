//! What `runtime plan` prints.

use super::{LayoutPlan, Ranking, StagePlan};
use crate::model::{Parallelism, Recompute, ScheduleKind};
use crate::tools::spelled;
use crate::train::{CUDA_ALLOWANCE, NCCL_ALLOWANCE};
use std::fmt;

/// How many of a ranking's layouts the table shows.
const SHOWN: usize = 10;

fn gib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

fn time(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.2} ms", 1e3 * seconds) } else { format!("{seconds:.2} s") }
}

/// The flags that ask for a layout. `is_sharded` says whether the optimiser would be sharded without a flag.
pub(super) fn layout_flags(layout: Parallelism, is_sharded: bool) -> String {
    let Parallelism { tp, pp, dp, ep, sp, schedule, chunks, microbatches, shard_optimizer, recompute } =
        layout;
    let flags = [
        (true, format!("--tp {tp}")),
        (sp, "--sp".into()),
        (true, format!("--pp {pp} --dp {dp}")),
        (ep > 1, format!("--ep {ep}")),
        (true, format!("--microbatches {microbatches}")),
        (schedule != Parallelism::ALONE.schedule, format!("--schedule {}", spelled(schedule))),
        (schedule == ScheduleKind::Interleaved, format!("--chunks {chunks}")),
        (recompute != Recompute::None, format!("--recompute {}", spelled(recompute))),
        (shard_optimizer && !is_sharded, "--shard-optimizer".into()),
        (!shard_optimizer && is_sharded, "--shard-optimizer=false".into()),
    ];
    flags.into_iter().filter_map(|(given, flag)| given.then_some(flag)).collect::<Vec<_>>().join(" ")
}

impl fmt::Display for LayoutPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "layout       {} (a world of {})", self.flags(), self.world)?;
        let fits = if self.fits { "yes" } else { "NO" };
        let room = gib(self.hardware.memory_bytes);
        writeln!(
            f,
            "fits         {fits}: a rank needs up to {:.2} GiB, and a GPU has {room:.2}",
            gib(self.peak_bytes)
        )?;
        write!(f, "step time    {} (modelled)", time(self.modelled_step_seconds))?;
        if let Some(worst) = self.modelled_worst_step_seconds {
            write!(f, " with balanced experts, {} at worst", time(worst))?;
        }
        if let Some(speed) = self.modelled_tokens_per_second {
            write!(
                f,
                "\nspeed        {speed:.0} tokens/s (modelled), {:.0} on each GPU",
                speed / self.world as f64
            )?;
        }
        writeln!(f, "\nbubble       {:.1}% (modelled)", 100.0 * self.modelled_bubble)?;
        if self.layout.pp > 1 {
            let schedule = 100.0 * self.modelled_schedule_bubble;
            let messages = 100.0 * self.modelled_exposed_messages;
            writeln!(
                f,
                "of which     {schedule:.1}% from the schedule, and {messages:.1}% from messages between stages that no work hides"
            )?;
        }

        writeln!(
            f,
            "\nstage  layers      state  activations  workspace  allowance       peak   (GiB on its first rank)"
        )?;
        for StagePlan { stage, layers, memory, .. } in &self.stages {
            let state = gib(memory.state_bytes);
            let activations = gib(memory.activation_bytes);
            let workspace = gib(memory.workspace_bytes);
            let allowance = gib(memory.allowance_bytes);
            let peak = gib(memory.peak_bytes);
            writeln!(
                f,
                "{stage:<6} {layers:>6} {state:>10.2} {activations:>12.2} {workspace:>10.2} {allowance:>10.2} {peak:>10.2}"
            )?;
        }
        let cuda = gib(CUDA_ALLOWANCE);
        let nccl = gib(NCCL_ALLOWANCE);
        writeln!(f, "The allowance is {cuda} for CUDA and {nccl} for each NCCL communicator.")?;
        if self.world > 1 { self.write_traffic(f) } else { Ok(()) }
    }
}

impl LayoutPlan {
    /// A language model's optimiser is sharded unless a flag says otherwise.
    fn flags(&self) -> String {
        layout_flags(self.layout, self.modelled_tokens_per_second.is_some())
    }

    fn write_traffic(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let routed = self.layout.ep > 1;
        let worst = if routed { "        at worst" } else { "" };
        writeln!(
            f,
            "\nstages   group       ranks  collective      calls           bytes{worst}   (a step, from one rank)"
        )?;
        for alike in self.stages.chunk_by(|a, b| a.traffic == b.traffic) {
            let first = alike[0].stage;
            let more = alike.len() - 1;
            let stages = if more == 0 { first.to_string() } else { format!("{first}-{}", first + more) };
            for row in &alike[0].traffic {
                write!(
                    f,
                    "{stages:<8} {:<9} {:>7}  {:<13} {:>7} {:>15}",
                    row.group, row.ranks, row.collective, row.calls, row.bytes
                )?;
                if routed { writeln!(f, " {:>15}", row.worst_bytes) } else { writeln!(f) }?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Ranking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { gpus, tried, layouts, .. } = self;
        writeln!(f, "{} of {tried} layouts fit, for --gpus {gpus}.", layouts.len())?;
        let Some(first) = layouts.first() else { return Ok(()) };
        let worst = if first.modelled_worst_step_seconds.is_some() { "    at worst" } else { "" };
        let speed = if first.modelled_tokens_per_second.is_some() { "    tokens/s" } else { "" };
        writeln!(f, "\nmodelled step{worst}{speed}   bubble   peak GiB   layout")?;
        for plan in layouts.iter().take(SHOWN) {
            let worst = plan
                .modelled_worst_step_seconds
                .map_or(String::new(), |worst| format!("{:>12}", time(worst)));
            let speed =
                plan.modelled_tokens_per_second.map_or(String::new(), |speed| format!("{speed:>12.0}"));
            let step = time(plan.modelled_step_seconds);
            let bubble = 100.0 * plan.modelled_bubble;
            writeln!(
                f,
                "{step:>13}{worst}{speed} {bubble:>7.1}% {:>10.2}   {}",
                gib(plan.peak_bytes),
                plan.flags()
            )?;
        }
        if layouts.len() > SHOWN { writeln!(f, "--json has the rest.") } else { Ok(()) }
    }
}
