//! Results on stdout.

use std::io::{ErrorKind, Write};

use crate::changelog::escape_control_chars;
use crate::error::{Error, Result};

/// Writes to stdout. Returns false if the reader has closed the pipe, as `head` does. That is not an error.
pub fn print(text: &str) -> Result<bool> {
    #[cfg(test)]
    if crate::simulation::is_running() {
        return Ok(true);
    }
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::setup(format!("cannot write the result: {error}")).help("check where stdout leads")),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value).map_err(Error::internal)? + "\n")).map(drop)
}

/// Lines up rows under a header.
pub fn format_table(header: &[&str], rows: Vec<Vec<String>>) -> String {
    TableFormatter::new(header, usize::MAX).format(&rows)
}

/// Lines up rows under a header, one part of the table after another. A column widens if a later part needs that.
pub struct TableFormatter {
    /// The header, until it has been formatted.
    header: Option<Vec<String>>,
    widths: Vec<usize>,
    /// A longer cell is printed in full, but the other cells of its column are not padded to its length.
    max_width: usize,
}

impl TableFormatter {
    pub fn new(header: &[&str], max_width: usize) -> Self {
        let header = Vec::from_iter(header.iter().map(|name| escape_control_chars(name)));
        Self { widths: header.iter().map(|name| name.chars().count()).collect(), header: Some(header), max_width }
    }

    /// Formats the next rows. The first call also returns the header.
    pub fn format(&mut self, rows: &[Vec<String>]) -> String {
        let escape = |row: &Vec<String>| Vec::from_iter(row.iter().map(|cell| escape_control_chars(cell)));
        let mut lines = Vec::from_iter(rows.iter().map(escape));
        for line in &lines {
            for (width, cell) in self.widths.iter_mut().zip(line) {
                *width = (*width).max(cell.chars().take(self.max_width).count());
            }
        }
        if let Some(header) = self.header.take() {
            lines.splice(..0, [header, self.widths.iter().map(|width| "-".repeat(*width)).collect()]);
        }
        let mut text = String::new();
        for line in lines {
            let start = text.len();
            for (cell, width) in line.iter().zip(&self.widths) {
                text.push_str(cell);
                text.extend(std::iter::repeat_n(' ', width.saturating_sub(cell.chars().count()) + 2));
            }
            text.truncate(start + text[start..].trim_end().len());
            text.push('\n');
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_rows_widen_their_columns_up_to_the_limit() {
        let mut table = TableFormatter::new(&["a", "b"], 5);
        let mut format = |cell: &str| table.format(&[vec![cell.into(), "x".into()]]);
        assert_eq!(format("12"), "a   b\n--  -\n12  x\n");
        assert_eq!(format("12345678"), "12345678  x\n");
        assert_eq!(format("1"), "1      x\n");
    }
}
