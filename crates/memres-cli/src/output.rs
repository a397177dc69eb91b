//! Results on standard output; remarks and progress on standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `data` as JSON, or else the paragraphs. A reader that has left is no failure.
    pub fn show(self, data: &impl Serialize, paragraphs: impl FnOnce() -> Vec<String>) -> Result<()> {
        let text = match self.json {
            true => serde_json::to_string_pretty(data).map_err(io::Error::from),
            false => Ok(paragraphs().into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n")),
        };
        match text.and_then(|text| writeln!(io::stdout(), "{text}")) {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::Write { name: "the output".into(), cause })
            }
            _ => Ok(()),
        }
    }
}

pub fn remark(text: impl Display) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr(), "{text}");
}

/// A bar that shows only on a terminal, and is wiped when it is dropped.
pub fn progress(steps: u64, message: impl Into<String>) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {bar:24} {percent:>3}% {wide_msg}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar =
        ProgressBar::new(steps).with_style(style).with_message(message.into()).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}

/// Aligned columns. Those whose title starts with `>` are set to the right.
pub fn table(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(titles.iter().map(|title| title.trim_start_matches('>')))
        .add_rows(rows);
    for (column, title) in table.column_iter_mut().zip(titles) {
        column.set_padding((2, 0));
        column.set_cell_alignment(if title.starts_with('>') { CellAlignment::Right } else { CellAlignment::Left });
    }
    table.trim_fmt()
}

/// With its thousands apart.
pub fn number(number: usize) -> String {
    indicatif::HumanCount(number as u64).to_string()
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

pub fn starred(text: &str, has_footnote: bool) -> String {
    format!("{text}{}", if has_footnote { " *" } else { "" })
}

pub fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or("-".into(), show)
}
