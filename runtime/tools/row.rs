//! Rows of named cells. Values are formatted as Python's `csv` module formats them, so that the same analysis can read
//! our files and those of the original PyTorch scripts.

use crate::Result;
use crate::error::error;
use crate::files::Folder;
use crate::launch::Placement;
use crate::tools::statistics::quantile;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::io::Read;

/// A value that a row can hold.
pub trait Cell {
    fn cell(&self) -> String;
}

macro_rules! displayed {
    ($($type:ty),*) => { $(impl Cell for $type {
        fn cell(&self) -> String {
            self.to_string()
        }
    })* };
}
displayed!(u8, u64, usize, &str, String);

impl Cell for bool {
    fn cell(&self) -> String {
        if *self { "True" } else { "False" }.into()
    }
}

impl Cell for f64 {
    fn cell(&self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Cell for Value {
    fn cell(&self) -> String {
        match self {
            Self::Bool(flag) => flag.cell(),
            Self::String(text) => text.clone(),
            Self::Array(items) => {
                format!("[{}]", items.iter().map(Self::cell).collect::<Vec<_>>().join(", "))
            }
            other => other.to_string(),
        }
    }
}

/// Columns' names and their cells, in order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Row(Vec<(String, String)>);

/// A [`Row`], written like a struct.
macro_rules! row {
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        $crate::tools::row::Row::default()$(.with(stringify!($name), $crate::tools::row::row!(@value $name $($value)?)))*
    };
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
}
pub(crate) use row;

impl Row {
    /// The same row with one more column, unless it has that already.
    pub fn with(mut self, name: &str, value: impl Cell) -> Self {
        if !self.names().any(|taken| taken == name) {
            self.0.push((name.into(), value.cell()));
        }
        self
    }

    /// The same row with another's columns after its own.
    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    /// The same row with the columns that say where it was measured.
    pub fn placed(self, placement: &Placement) -> Self {
        self.with("device", placement.device.as_str())
            .with("transport", placement.backend.transport())
            .with("times_meaningful", u8::from(placement.times_are_meaningful()))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// A cell's text, which is empty if there is no such column.
    pub fn text(&self, name: &str) -> &str {
        self.0.iter().find(|(taken, _)| taken == name).map_or("", |(_, cell)| cell)
    }

    /// A cell's number. `True` and `False` are 1 and 0. Any other text gives NaN, which fails every check.
    pub fn number(&self, name: &str) -> f64 {
        match self.text(name) {
            "True" => 1.0,
            "False" => 0.0,
            text => text.parse().unwrap_or(f64::NAN),
        }
    }

    /// Whether the cell is `1` or `True`.
    pub fn holds(&self, name: &str) -> bool {
        self.number(name) == 1.0
    }

    pub fn from_csv(source: impl Read) -> Result<Vec<Self>> {
        let mut reader = csv::Reader::from_reader(source);
        let rows = reader.headers().cloned().and_then(|names| {
            let row = |cells: csv::StringRecord| {
                Self(names.iter().zip(&cells).map(|(name, cell)| (name.into(), cell.into())).collect())
            };
            reader.records().map(|record| record.map(row)).collect()
        });
        rows.map_err(|cause| error!(Failed, "{cause}"))
    }
}

/// Every name that a row has, in order of first appearance.
pub(super) fn columns(rows: &[Row]) -> Vec<&str> {
    rows.iter().flat_map(Row::names).fold(Vec::new(), |mut names, name| {
        names.extend((!names.contains(&name)).then_some(name));
        names
    })
}

/// Groups the rows that agree in all of `keys`. The groups are in order of first appearance.
pub fn groups<'a>(rows: impl IntoIterator<Item = &'a Row>, keys: &[&str]) -> Vec<Vec<&'a Row>> {
    let mut places = std::collections::HashMap::new();
    let mut groups = Vec::new();
    for row in rows {
        let key: Vec<&str> = keys.iter().map(|key| row.text(key)).collect();
        let place = *places.entry(key).or_insert(groups.len());
        groups.resize_with(places.len(), Vec::new);
        groups[place].push(row);
    }
    groups
}

/// One column of a group.
pub fn numbers(rows: &[&Row], name: &str) -> Vec<f64> {
    rows.iter().map(|row| row.number(name)).collect()
}

/// A table for a terminal: a line for each value of `keys`, with the medians of `values`.
pub fn medians<'a>(rows: impl IntoIterator<Item = &'a Row>, keys: &[&str], values: &[&str]) -> String {
    let mut lines: Vec<Vec<String>> = vec![keys.iter().chain(values).map(ToString::to_string).collect()];
    for group in groups(rows, keys) {
        let median = |name: &&str| match quantile(&numbers(&group, name), 0.5) {
            absent if absent.is_nan() => "-".into(),
            median => format!("{median:.2}"),
        };
        lines.push(
            keys.iter().map(|key| group[0].text(key).into()).chain(values.iter().map(median)).collect(),
        );
    }
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..lines[0].len()).map(width).collect();
    let print = |line: &Vec<String>| {
        let cells: Vec<_> = line.iter().zip(&widths).map(|(cell, width)| format!("{cell:>width$}")).collect();
        cells.join("  ") + "\n"
    };
    lines.iter().map(print).collect()
}

impl Folder {
    /// Writes rows under every column that any of them has, with the `last` columns after the others.
    pub fn write_rows(&self, name: &str, rows: &[Row], last: &[&str]) -> Result<()> {
        let mut names = columns(rows);
        names.sort_by_key(|name| last.iter().position(|late| late == name));
        let cells = rows.iter().map(|row| names.iter().map(|name| row.text(name)).collect());
        self.write_csv(name, std::iter::once(names.clone()).chain(cells))
    }
}
