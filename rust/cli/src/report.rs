//! What the reports share: tables, and showing a report once or over and over.

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde_json::{Map, Value};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// How a report is shown.
#[derive(Args)]
pub struct View {
    /// Print JSON, one line for each report
    #[arg(short, long)]
    pub json: bool,
    /// Report again every second, or every SECONDS, until interrupted
    #[arg(short, long, value_name = "SECONDS", value_parser = interval)]
    #[arg(num_args = 0..=1, default_missing_value = "1")]
    pub watch: Option<Duration>,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds @ 0.1..=86400.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give a number of seconds from 0.1 to 86400"),
    }
}

/// A row of one of the module's tables, by the names of its columns. Later modules have more.
pub type Record = Map<String, Value>;

/// Reads a table whose first line names its columns.
pub fn records(text: &str) -> impl Iterator<Item = Record> + '_ {
    let mut lines = text.lines().map(str::split_whitespace);
    let names = lines.next().into_iter().flatten().map(str::to_owned);
    let value = |field: &str| field.parse::<u64>().map_or_else(|_| field.into(), Value::from);
    lines.map(move |fields| names.clone().zip(fields.map(value)).collect())
}

/// A field as the module gave it.
pub fn text(record: &Record, name: &str) -> String {
    match record.get(name) {
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
        None => "none".into(),
    }
}

/// Prints what `report` returns, as often as the view asks.
pub fn show(view: &View, mut report: impl FnMut() -> Result<String>) -> Result<()> {
    let mut stdout = io::stdout();
    let (before, after) = match view.watch {
        Some(_) if !view.json && stdout.is_terminal() => (CLEAR_SCREEN, ""),
        Some(_) if !view.json => ("", "\n"),
        _ => ("", ""),
    };
    loop {
        let text = format!("{before}{}\n{after}", report()?);
        match stdout.write_all(text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            result => result?,
        }
        let Some(interval) = view.watch else { return Ok(()) };
        thread::sleep(interval);
    }
}

fn widths(rows: &[Vec<String>]) -> Vec<usize> {
    let mut widths = Vec::new();
    for row in rows {
        widths.resize(widths.len().max(row.len()), 0);
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    widths
}

/// Has a table fit a line, by cutting the middle out of the widest cells of its first `columns`.
pub fn squeeze(rows: &mut [Vec<String>], columns: usize, line: usize) {
    let mut widths = widths(rows);
    let excess = (widths.iter().sum::<usize>() + 2 * (widths.len() - 1)).saturating_sub(line);
    for _ in 0..excess {
        widths[..columns].iter_mut().max().into_iter().for_each(|width| *width -= 1);
    }
    for (cell, &width) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(&widths)) {
        let chars: Vec<_> = cell.chars().collect();
        if chars.len() > width {
            // The end has the port, or the process's number.
            let head = width / 3;
            let tail = &chars[chars.len() - (width - head - 1)..];
            *cell = chars[..head].iter().chain(&['~']).chain(tail).collect();
        }
    }
}

/// Lines up rows. The first `text_columns` are set to the left, and the rest to the right.
pub fn table(rows: &[Vec<String>], text_columns: usize) -> String {
    let widths = widths(rows);
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            if column < text_columns {
                format!("{cell:<width$}")
            } else {
                format!("{cell:>width$}")
            }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A number of bytes in a few characters, as `ls -h` has it.
pub fn size(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0) {
        0 => bytes.to_string(),
        power => {
            let value = bytes as f64 / 1024f64.powi(power as i32);
            let unit = char::from(b" KMGTPE"[power as usize]);
            format!("{value:.*}{unit}", usize::from(value < 9.95))
        }
    }
}

#[test]
fn sizes_are_short() {
    let sizes = [0, 1023, 1024, 10_235, 5 << 30, u64::MAX].map(size);
    assert_eq!(sizes, ["0", "1023", "1.0K", "10K", "5.0G", "16E"]);
}
