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
    let mut lines = vec![Vec::from_iter(header.iter().map(|name| escape_control_chars(name)))];
    lines.extend(rows.iter().map(|row| row.iter().map(|cell| escape_control_chars(cell)).collect()));
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..header.len()).map(width).collect();
    lines.insert(1, widths.iter().map(|width| "-".repeat(*width)).collect());
    let padded = |line: &Vec<String>| {
        String::from_iter(
            line.iter()
                .zip(&widths)
                .map(|(cell, width)| format!("{cell}{}  ", " ".repeat(width - cell.chars().count()))),
        )
    };
    lines.iter().map(|line| padded(line).trim_end().to_owned() + "\n").collect()
}
