//! The cases' ratios, as tables and as a chart.

use plotters::prelude::*;
use std::fmt::Write;
use std::path::Path;
use warpweave::tools::fused::Method;
use warpweave::tools::statistics::{geometric_mean, quantile};

/// A case's times in microseconds, and the fused time divided by the others.
#[derive(serde::Serialize)]
pub struct CaseResult {
    pub set_up: String,
    pub case: String,
    fused_us: f64,
    cublas_alone_us: Option<f64>,
    transfer_alone_us: Option<f64>,
    per_shard_us: Option<f64>,
    unfused_us: Option<f64>,
    #[serde(rename = "over_floor")]
    over_lower_bound: Option<f64>,
    over_per_shard: Option<f64>,
    over_unfused: Option<f64>,
    /// Our grouped GEMM alone, which takes the place of cuBLAS in the experts' lower bound.
    grouped_gemm_us: Option<f64>,
}

impl CaseResult {
    /// `time` gives a method's time, and `ratio` the fused time over it.
    pub fn new(
        set_up: &str,
        case: &str,
        gemm_alone: Method,
        time: impl Fn(Method) -> Option<f64>,
        ratio: impl Fn(Method) -> Option<f64>,
    ) -> Self {
        Self {
            set_up: set_up.into(),
            case: case.into(),
            fused_us: time(Method::Fused).unwrap(),
            cublas_alone_us: time(Method::CublasAlone),
            transfer_alone_us: time(Method::CommsLowerBound),
            per_shard_us: time(Method::PerShard),
            unfused_us: time(Method::Unfused),
            over_lower_bound: ratio(gemm_alone).zip(ratio(Method::CommsLowerBound)).map(|(a, b)| a.min(b)),
            over_per_shard: ratio(Method::PerShard),
            over_unfused: ratio(Method::Unfused),
            grouped_gemm_us: time(gemm_alone).filter(|_| gemm_alone != Method::CublasAlone),
        }
    }

    /// The ratio that the chart shows: over the lower bound if that was timed, and otherwise over the unfused form.
    fn headline(&self) -> f64 {
        self.over_lower_bound.or(self.over_unfused).unwrap_or(f64::NAN)
    }
}

pub fn table(results: &[CaseResult]) -> String {
    let mut text = String::new();
    let cell =
        |value: Option<f64>, digits: usize| value.map_or(String::new(), |value| format!("{value:.digits$}"));
    for results in results.chunk_by(|a, b| a.set_up == b.set_up) {
        text += &format!(
            "\n## {}\n\n| Set-up | Case | Fused | GEMM alone | Transfer alone | Per shard | Unfused |",
            results[0].set_up
        );
        text += " Over lower bound | Over per shard | Over unfused |\n| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |\n";
        let ratios =
            |result: &CaseResult| [result.over_lower_bound, result.over_per_shard, result.over_unfused];
        for result in results {
            let times = [
                Some(result.fused_us),
                result.cublas_alone_us.or(result.grouped_gemm_us),
                result.transfer_alone_us,
                result.per_shard_us,
                result.unfused_us,
            ];
            let times = times.map(|time| cell(time, 0)).join(" | ");
            let ratios = ratios(result).map(|ratio| cell(ratio, 3)).join(" | ");
            writeln!(text, "| {} | {} | {times} | {ratios} |", result.set_up, result.case).unwrap();
        }
        for (column, what) in
            ["the lower bound", "the per-shard schedule", "the unfused form"].into_iter().enumerate()
        {
            let values: Vec<f64> = results.iter().filter_map(|result| ratios(result)[column]).collect();
            if !values.is_empty() {
                writeln!(
                    text,
                    "\nOver {what}: geometric mean {:.3}, highest {:.3}.",
                    geometric_mean(&values),
                    quantile(&values, 1.0)
                )
                .unwrap();
            }
        }
    }
    text
}

/// A panel for each set-up, with a dot for each case.
pub fn chart(results: &[CaseResult], path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let panels: Vec<&[CaseResult]> = results.chunk_by(|a, b| a.set_up == b.set_up).collect();
    let grid = (panels.len().div_ceil(3), panels.len().min(3));
    let page = SVGBackend::new(path, (480 * grid.1 as u32, 560 * grid.0 as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    for (area, results) in page.split_evenly(grid).iter().zip(panels) {
        let ratios: Vec<f64> = results.iter().map(CaseResult::headline).collect();
        let across = quantile(&ratios, 0.0).min(1.0) - 0.03..quantile(&ratios, 1.0).max(1.0) + 0.03;
        let last = results.len() as i32 - 1;
        let mut builder = ChartBuilder::on(area);
        builder
            .caption(&results[0].set_up, ("sans-serif", 20))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(200);
        let mut panel = builder.build_cartesian_2d(across, -1..last + 1)?;
        let label = |row: &i32| {
            results.get((last - row) as usize).map_or(String::new(), |result| result.case.clone())
        };
        let against = if results[0].over_lower_bound.is_some() {
            "fused time over the lower bound"
        } else {
            "fused time over the unfused"
        };
        panel
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(6)
            .y_labels(results.len() + 2)
            .y_label_formatter(&label)
            .x_desc(against)
            .draw()?;
        panel.draw_series([PathElement::new([(1.0, -1), (1.0, last + 1)], BLACK)])?;
        panel.draw_series(
            (0..)
                .zip(ratios)
                .map(|(row, ratio)| Circle::new((ratio, last - row), 4, RGBColor(31, 95, 170).filled())),
        )?;
    }
    Ok(page.present()?)
}
