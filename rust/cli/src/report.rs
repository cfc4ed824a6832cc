//! What `sdp sockets` and `sdp stats` share: tables, and showing a report once or over and over.

use std::io::{self, IsTerminal, Write};
use std::thread;

use anyhow::Result;

use crate::arguments::View;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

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

/// Lines up rows. The first `text_columns` are set to the left, and the rest to the right.
pub fn table(rows: &[Vec<String>], text_columns: usize) -> String {
    let mut widths = Vec::new();
    for row in rows {
        widths.resize(widths.len().max(row.len()), 0);
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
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
