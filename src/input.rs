//! Reads files as people save them: with a byte-order mark, in UTF-16, with any line ending.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::Value;

use crate::Error;
use crate::config::ByteSize;

/// A config or a model's `config.json`. The longest published ones list every quantised tensor.
pub(crate) const DOCUMENT_BYTES: u64 = 16 << 20;

/// The text of a file of at most `limit_bytes`, without a mark and with `\n` for line endings.
pub(crate) fn read_text(path: &Path, limit_bytes: u64) -> Result<String, Error> {
    let unreadable = |cause| Error::config(format!("cannot read {}: {cause}", path.display()));
    let file = File::open(path).map_err(unreadable)?;
    // A pipe states no length, so it is measured by reading.
    let mut bytes = Vec::new();
    if file.metadata().map_err(unreadable)?.len() > limit_bytes
        || file.take(limit_bytes + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64
            > limit_bytes
    {
        return Err(in_file(path, format!("larger than the limit of {}", ByteSize(limit_bytes))));
    }
    Ok(decode(&bytes))
}

/// A TOML or JSON file.
pub(crate) fn read_document(path: &Path) -> Result<Value, Error> {
    let text = read_text(path, DOCUMENT_BYTES)?;
    let is_json = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    let parsed = if is_json { parse_json(&text) } else { parse_document(&text) };
    parsed.map_err(|cause| in_file(path, cause))
}

/// Reads JSON if the text opens with a brace, and TOML otherwise.
pub(crate) fn parse_document(text: &str) -> Result<Value, Error> {
    let text = text.trim_start_matches('\u{feff}');
    if text.trim_start().starts_with('{') { parse_json(text) } else { parse_toml(text) }
}

fn parse_json(text: &str) -> Result<Value, Error> {
    serde_json::from_str(text).map_err(|cause| Error::config(format!("not valid JSON: {cause}")))
}

fn parse_toml(text: &str) -> Result<Value, Error> {
    // The parser's own message quotes the whole line, however long that is.
    toml::from_str(text).map_err(|cause: toml::de::Error| {
        let before = text.bytes().take(cause.span().map_or(0, |span| span.start));
        let line = before.filter(|byte| *byte == b'\n').count() + 1;
        Error::config(format!("not valid TOML: {} at line {line}", cause.message()))
    })
}

/// Turns each `5000.0` into `5000`, as data frames and JavaScript cannot tell them apart.
pub(crate) fn restore_integers(value: &mut Value) {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(restore_integers),
        Value::Object(table) => table.values_mut().for_each(restore_integers),
        _ => {
            let whole = value.as_f64().filter(|number| number.fract() == 0.0);
            if let Some(number) = whole.filter(|number| number.abs() < EXACT) {
                *value = (number as i64).into();
            }
        }
    }
}

/// An error about what the file at `path` holds.
pub(crate) fn in_file(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::config(format!("{}: {cause}", path.display()))
}

fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    // Every format read here opens with an ASCII character, which gives UTF-16 away without a mark.
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes),
        _ => match str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(_) => bytes.iter().copied().map(char::from).collect(), // Latin-1
        },
    };
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_and_line_ending_gives_the_same_text() {
        let clean = "# café\na = 1\n";
        for ending in ["\n", "\r\n", "\r"] {
            let plain = clean.replace('\n', ending);
            assert_eq!(decode(&plain.chars().map(|c| c as u8).collect::<Vec<_>>()), clean);
            for text in [format!("\u{feff}{plain}"), plain] {
                assert_eq!(decode(text.as_bytes()), clean);
                for order in [u16::to_le_bytes, u16::to_be_bytes] {
                    let bytes: Vec<_> = text.encode_utf16().flat_map(order).collect();
                    assert_eq!(decode(&bytes), clean);
                }
            }
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = read_text(Path::new("/dev/zero"), 1024).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero: larger than the limit of 1KiB");
    }
}
