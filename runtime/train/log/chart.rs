//! A line chart in SVG, of series that take the same memory however long a run is.

use maud::{Markup, html};
use std::fmt::Write;

const MAX_POINTS: usize = 1000;
/// The picture's size, and the edges of the plot in it.
const SIZE: [f64; 2] = [520.0, 250.0];
const LEFT: f64 = 58.0;
const RIGHT: f64 = 496.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 226.0;

/// A summary of the values at some consecutive steps.
#[derive(Clone, Copy)]
struct Point {
    count: u64,
    /// The sum of the steps' numbers.
    step_sum: f64,
    sum: f64,
    least: f64,
    most: f64,
}

impl Point {
    fn join(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            step_sum: self.step_sum + other.step_sum,
            sum: self.sum + other.sum,
            least: self.least.min(other.least),
            most: self.most.max(other.most),
        }
    }

    fn step(&self) -> f64 {
        self.step_sum / self.count as f64
    }

    fn mean(&self) -> f64 {
        self.sum / self.count as f64
    }
}

/// One metric over the steps. When it has too many points, neighbouring pairs are merged.
#[derive(Default)]
pub(super) struct Series {
    points: Vec<Point>,
    halvings: u32,
    pub latest: Option<f64>,
}

impl Series {
    pub fn push(&mut self, step: u64, value: f64) {
        self.latest = Some(value);
        if !value.is_finite() {
            return;
        }
        let point = Point { count: 1, step_sum: step as f64, sum: value, least: value, most: value };
        match self.points.last_mut().filter(|last| last.count < 1 << self.halvings) {
            Some(last) => *last = last.join(point),
            None => self.points.push(point),
        }
        if self.points.len() > MAX_POINTS {
            self.points =
                self.points.chunks(2).filter_map(|two| two.iter().copied().reduce(Point::join)).collect();
            self.halvings += 1;
        }
    }
}

/// A linear axis whose ends and ticks are round numbers.
struct Scale {
    first: f64,
    spacing: f64,
    intervals: u32,
}

impl Scale {
    fn covering(least: f64, most: f64, least_spacing: f64) -> Self {
        let range = (most - least).max(1e-3 * most.abs()).max(1e-30);
        let power = 10f64.powf((range / 5.0).log10().floor());
        let round = [1.0, 2.0, 5.0, 10.0].into_iter().map(|factor| factor * power);
        let spacing = round.fold(power, |spacing, next| if range / spacing > 5.0 { next } else { spacing });
        let spacing = spacing.max(least_spacing);
        let first = (least / spacing).floor() * spacing;
        // An f32 may lie just above the round number that it stands for.
        Self { first, spacing, intervals: (((most - first) / spacing - 1e-4).ceil() as u32).max(1) }
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        (0..=self.intervals).map(|tick| self.first + f64::from(tick) * self.spacing)
    }

    /// Where a value lies between two coordinates, to a tenth of a unit.
    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let fraction = (value - self.first) / (self.spacing * f64::from(self.intervals));
        (10.0 * (from + fraction * (to - from))).round() / 10.0
    }
}

/// A number with at most five digits, and no needless zero.
pub(super) fn short(value: f64) -> String {
    let rounded: f64 = format!("{value:.4e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e7).contains(&rounded.abs()) {
        rounded.to_string()
    } else {
        format!("{rounded:e}")
    }
}

/// Draws each series in the colour of its CSS class: a line through the means, in a band from the least to the most.
pub(super) fn chart(title: &str, series: &[(&str, &Series)]) -> Markup {
    let points = || series.iter().flat_map(|(_, series)| &series.points);
    let Some(all) = points().copied().reduce(Point::join) else {
        return html! { p.empty { "No steps yet." } };
    };
    let steps = Scale::covering(0.0, points().map(Point::step).fold(0.0, f64::max), 1.0);
    let values = Scale::covering(all.least, all.most, 0.0);
    let x = |step| steps.place(step, LEFT, RIGHT);
    let y = |value| values.place(value, BOTTOM, TOP);
    let path = |corners: &mut dyn Iterator<Item = (f64, f64)>| {
        corners.fold(String::new(), |mut text, (step, value)| {
            let _ = write!(text, "{},{} ", x(step), y(value));
            text
        })
    };
    html! {
        svg viewBox={ "0 0 " (SIZE[0]) " " (SIZE[1]) } role="img" aria-label=(title) {
            @for tick in values.ticks() {
                line x1=(LEFT) x2=(RIGHT) y1=(y(tick)) y2=(y(tick)) {}
                text x=(LEFT - 6.0) y=(y(tick) + 4.0) text-anchor="end" { (short(tick)) }
            }
            @for tick in steps.ticks() { text x=(x(tick)) y=(BOTTOM + 17.0) text-anchor="middle" { (short(tick)) } }
            @for (class, Series { points, halvings, .. }) in series { g class=(class) {
                @if *halvings > 0 {
                    @let tops = points.iter().map(|point| (point.step(), point.most));
                    @let bottoms = points.iter().rev().map(|point| (point.step(), point.least));
                    polygon points=(path(&mut tops.chain(bottoms))) {}
                }
                polyline points=(path(&mut points.iter().map(|point| (point.step(), point.mean())))) {}
                @if points.len() <= 30 {
                    @for point in points { circle cx=(x(point.step())) cy=(y(point.mean())) r="2.5" {} }
                }
            } }
        }
    }
}
