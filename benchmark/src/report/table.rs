//! Markdown tables whose columns line up.

use std::fmt;

pub struct Table {
    /// How many columns are of words. The rest are of numbers.
    labels: usize,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<'a>(labels: &[&'a str], numbers: impl IntoIterator<Item = &'a str>) -> Self {
        let heading = labels.iter().copied().chain(numbers).map(Into::into).collect();
        Self { labels: labels.len(), rows: vec![heading] }
    }

    pub fn add<const N: usize>(
        &mut self,
        labels: [&str; N],
        rest: impl IntoIterator<Item = String>,
    ) {
        self.rows.push(labels.into_iter().map(Into::into).chain(rest).collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width =
            |column: usize| self.rows.iter().map(|row| row[column].len()).fold(1, usize::max);
        let columns = || (0..self.rows[0].len()).map(|at| (at < self.labels, width(at)));
        for (index, row) in self.rows.iter().enumerate() {
            for (cell, (is_label, width)) in row.iter().zip(columns()) {
                match is_label {
                    true => write!(out, "| {cell:<width$} ")?,
                    false => write!(out, "| {cell:>width$} ")?,
                }
            }
            write!(out, "|")?;
            if index == 0 {
                writeln!(out)?;
                for (is_label, width) in columns() {
                    write!(out, "|-{}{}", "-".repeat(width), if is_label { '-' } else { ':' })?;
                }
                write!(out, "|")?;
            }
            if index + 1 < self.rows.len() {
                writeln!(out)?;
            }
        }
        Ok(())
    }
}

/// A number with commas between its thousands. From 100 on it has no fraction.
pub fn grouped(number: f64, digits: usize) -> String {
    if number < 100.0 || number.is_nan() {
        return format!("{number:.digits$}");
    }
    let mut text = format!("{number:.0}");
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn thousands_are_grouped() {
        let shown = [1.5, 999.4, 999.6, 123456.0, 1234567.0].map(|n| super::grouped(n, 2));
        assert_eq!(shown, ["1.50", "999", "1,000", "123,456", "1,234,567"]);
    }
}
