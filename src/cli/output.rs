//! Results on standard output; progress and logs on standard error.

use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tracing_subscriber::filter::LevelFilter;

use crate::Error;

/// Standard output, which discards what nobody reads: after `| head`, the exit code is still the
/// command's own verdict.
pub(super) struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_closed(io::stdout().write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(io::stdout().flush(), ())
    }
}

fn unless_closed<T>(result: io::Result<T>, instead: T) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(instead),
        other => other,
    }
}

/// A command's result, which people and programs both read.
pub(super) trait Report: Serialize {
    /// Writes it for people.
    fn describe(&self, out: &mut dyn Write) -> io::Result<()>;

    /// Writes it for people, or as one line of JSON.
    fn print(&self, json: bool, out: &mut dyn Write) -> io::Result<()> {
        if !json {
            return self.describe(out);
        }
        // JSON itself escapes only the first 32 characters. The others occur only in its strings.
        let escape =
            |c: char| if Error::escapes(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
        writeln!(out, "{}", serde_json::to_string(self)?.chars().map(escape).collect::<String>())
    }
}

pub(super) fn start_logging(default: LevelFilter) -> Result<(), Error> {
    let level = match std::env::var("KVFERRY_LOG") {
        Ok(name) if !name.trim().is_empty() => name.trim().parse().map_err(|_| {
            let levels = ["off", "error", "warn", "info", "debug", "trace"];
            Error::config(crate::config::unknown("KVFERRY_LOG level", &name, &levels))
        })?,
        _ => default,
    };
    let logger = tracing_subscriber::fmt().with_max_level(level).with_writer(io::stderr);
    // A program that calls the command keeps the subscriber that it has installed.
    let _ = logger.with_target(false).log_internal_errors(false).try_init();
    Ok(())
}

/// A bar of `steps`, drawn only on a terminal, and erased when dropped.
pub(super) fn progress(steps: u64, message: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {bar:30} {pos}/{len}, {eta} left")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(steps)
        .with_style(style)
        .with_message(message)
        .with_finish(ProgressFinish::AndClear)
}

/// As [`progress`], for work of unknown length.
pub(super) fn spinner(message: impl Into<String>) -> ProgressBar {
    let spinner = ProgressBar::new_spinner()
        .with_message(message.into())
        .with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// Bytes in decimal units, such as `58.72 MB`.
pub(super) fn size(bytes: u64) -> String {
    indicatif::DecimalBytes(bytes).to_string()
}

/// `1 rank`, `2 ranks`.
pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}

/// Writes rows with their columns aligned, each indented by two spaces.
pub(super) fn table<const N: usize>(
    out: &mut dyn Write,
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}"));
        writeln!(out, "{}", cells.collect::<String>().trim_end())
    })
}

/// Text that came from a peer or its clients: short, and unable to steer a terminal.
pub(super) fn printable(text: &(impl ToString + ?Sized)) -> String {
    const LONGEST: usize = 64;
    let escaped = escaped(text);
    match escaped.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}...", &escaped[..end]),
        None => escaped,
    }
}

/// As [`printable`], at full length.
pub(super) fn escaped(text: &(impl ToString + ?Sized)) -> String {
    let escape = |c: char| if Error::escapes(c) { c.escape_debug().to_string() } else { c.into() };
    text.to_string().chars().map(escape).collect()
}
