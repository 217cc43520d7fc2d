//! A table or a JSON array of any length, printed as it comes.

use std::io;

use serde::Serialize;

use crate::output::{escaped, json, write};

pub struct Listing<const COLUMNS: usize> {
    as_json: bool,
    widths: [usize; COLUMNS],
    rows: Vec<[String; COLUMNS]>,
    text: String,
    count: usize,
}

impl<const COLUMNS: usize> Listing<COLUMNS> {
    /// Columns are fitted to this many rows at a time.
    const BATCH: usize = 500;
    /// A longer cell is printed whole, but does not widen the other rows.
    const MAX_WIDTH: usize = 60;

    pub fn new(as_json: bool, heading: [&str; COLUMNS]) -> Self {
        let rows = if as_json { Vec::new() } else { vec![heading.map(str::to_owned)] };
        Self { as_json, widths: [0; COLUMNS], rows, text: String::new(), count: 0 }
    }

    pub fn add(&mut self, value: &impl Serialize, row: impl FnOnce() -> [String; COLUMNS]) -> io::Result<()> {
        if self.as_json {
            self.text += if self.count == 0 { "[\n" } else { ",\n" };
            self.text += &json(value);
        } else {
            self.rows.push(row().map(escaped));
        }
        self.count += 1;
        if self.count.is_multiple_of(Self::BATCH) { self.flush() } else { Ok(()) }
    }

    /// An array that an error cut short stays unclosed, so that no parser takes it for the whole.
    pub fn finish(mut self) -> io::Result<()> {
        match (self.as_json, self.count) {
            (true, 0) => self.text += "[]\n",
            (true, _) => self.text += "\n]\n",
            (false, 0) => self.rows.clear(),
            (false, _) => {}
        }
        self.flush()
    }

    fn flush(&mut self) -> io::Result<()> {
        for row in &self.rows {
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().count().clamp(*width, Self::MAX_WIDTH);
            }
        }
        for row in self.rows.drain(..) {
            let cells = row.iter().zip(self.widths).map(|(cell, width)| format!("{cell:width$}"));
            self.text += cells.collect::<Vec<_>>().join("  ").trim_end();
            self.text += "\n";
        }
        write(std::mem::take(&mut self.text))
    }
}
