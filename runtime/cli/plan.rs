//! `runtime plan`.

use super::unused::{STEPS_AND_OUTPUTS, note_unused, was_given};
use super::{ModelFlags, PlacementFlags, positive_number, say};
use crate::Result;
use crate::error::require;
use crate::model::{Model, Recipe};
use crate::program::DType;
use crate::tools::plan::{Hardware, LayoutPlan, MemoryBudget, check_sample, rank_layouts};
use clap::{Args, value_parser};
use serde_json::json;

/// Work out a layout's memory, traffic and modelled step time, with nothing run
#[derive(Args)]
pub struct PlanFlags {
    /// With none of --tp, --pp, --dp and --ep: rank the layouts that fit this many GPUs
    #[arg(long, value_name = "COUNT")]
    gpus: Option<usize>,
    /// Print JSON in place of the tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hardware: HardwareFlags,
    #[command(flatten)]
    model: ModelFlags,
    // A plan always assumes one GPU per rank. These flags are accepted so that a `train` command line can be reused.
    #[command(flatten)]
    _placement: PlacementFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Hardware, by default nodes of eight H100s", allow_negative_numbers = true)]
struct HardwareFlags {
    /// A GPU's memory [default: 79]
    #[arg(long, value_name = "GIB", value_parser = positive_number)]
    gpu_memory: Option<f64>,
    /// Its sustained speed at GEMMs in --dtype [default: 650 for bf16, 80 for f32]. For fp8, give that of bf16
    #[arg(long, value_name = "TFLOP/S", value_parser = positive_number)]
    gpu_tflops: Option<f64>,
    /// Its memory's bandwidth [default: 2900]
    #[arg(long, value_name = "GB/S", value_parser = positive_number)]
    gpu_bandwidth: Option<f64>,
    /// GPUs in a node [default: 8]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u16).range(1..))]
    gpus_per_node: Option<u16>,
    /// The bus bandwidth within a node [default: 370]
    #[arg(long, value_name = "GB/S", value_parser = positive_number)]
    link_bandwidth: Option<f64>,
    /// Each GPU's bandwidth to other nodes [default: 50]
    #[arg(long, value_name = "GB/S", value_parser = positive_number)]
    network_bandwidth: Option<f64>,
}

impl HardwareFlags {
    fn hardware(&self, dtype: DType) -> Hardware {
        let h100 = Hardware::h100(dtype);
        let bandwidth = |giga: Option<f64>, default| giga.map_or(default, |giga| 1e9 * giga);
        Hardware {
            memory_bytes: self.gpu_memory.map_or(h100.memory_bytes, |gib| (gib * f64::from(1 << 30)) as u64),
            flops_per_second: self.gpu_tflops.map_or(h100.flops_per_second, |tera| 1e12 * tera),
            memory_bytes_per_second: bandwidth(self.gpu_bandwidth, h100.memory_bytes_per_second),
            gpus_per_node: self.gpus_per_node.map_or(h100.gpus_per_node, usize::from),
            link_bytes_per_second: bandwidth(self.link_bandwidth, h100.link_bytes_per_second),
            network_bytes_per_second: bandwidth(self.network_bandwidth, h100.network_bytes_per_second),
        }
    }
}

impl PlanFlags {
    fn note_unused_flags(&self, recipe: &Recipe) {
        let mut flags = STEPS_AND_OUTPUTS.to_vec();
        flags.extend(["seed", "lr", "lr-schedule", "lr-warmup", "lr-decay-steps", "min-lr"]);
        flags.extend(["betas", "adam-eps", "weight-decay", "tokenizer", "chat-template"]);
        flags.extend(["device", "transport", "no-peer-memory", "timeout"]);
        match recipe.model {
            Model::Decoder(_) => flags.push("data"),
            // `--resume` is unused only if `--model` is given too. Otherwise the checkpoint supplies the model.
            Model::Stack(_) => flags.extend(was_given("model").then_some("resume")),
        }
        note_unused(&flags, "a plan is of one step's memory and time, on a GPU for each rank");
        if self.gpus.is_some() && !self.model.has_layout() {
            note_unused(&["sp"], "a ranking uses sequence parallelism wherever --tp is above 1");
        }
    }

    pub fn run(self) -> Result<()> {
        let mut recipe = self.model.unchecked_recipe()?;
        self.note_unused_flags(&recipe);
        let hardware = self.hardware.hardware(recipe.dtype);
        if let Some(gpus) = self.gpus.filter(|_| !self.model.has_layout()) {
            let ranking = rank_layouts(&recipe, gpus, self.model.open_choices(), &hardware)?;
            if self.json {
                say(format_args!("{:#}\n", json!(ranking)))
            } else {
                say(ranking)
            }
            return Ok(());
        }
        recipe.validate()?;
        let world = recipe.mesh().world();
        let gpus = self.gpus.unwrap_or(world);
        require!(
            gpus == world,
            "--tp x --pp x --dp is {world}, and --gpus is {gpus}: leave out the one or the others"
        );
        let budget = MemoryBudget::EachGpu(hardware.memory_bytes);
        if self.model.has_language_model() {
            recipe.parallelism = budget.choose(&recipe, self.model.open_choices());
        }
        let plan = LayoutPlan::new(&recipe, &hardware)?;
        let checked = check_sample(&recipe)?;
        if self.json {
            let mut json = json!(plan);
            json["checked_ranks"] = checked.into();
            say(format_args!("{json:#}\n"));
        } else {
            say(format_args!(
                "checked      no mismatch or deadlock among {checked} of the ranks, from every stage\n{plan}"
            ));
            if !plan.fits {
                say(format_args!("\n{}\n", budget.advice(&recipe)));
            }
        }
        Ok(())
    }
}
