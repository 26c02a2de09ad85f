//! `${NAME}` in a config's strings stands for an environment variable.

use std::env::{self, VarError};

use serde_json::Value;

use crate::Error;
use crate::config::ByteSize;
use crate::input::DOCUMENT_BYTES;

/// Replaces each `${NAME}`, and each `$${NAME}` by the text `${NAME}`. Any other `$` stays.
pub(super) fn expand(config: &mut Value) -> Result<(), Error> {
    Expansion { read: &|name| env::var(name), room: DOCUMENT_BYTES as usize }.value(config, "")
}

struct Expansion<'a> {
    read: &'a dyn Fn(&str) -> Result<String, VarError>,
    /// How many more bytes the variables may add, since one can be named millions of times.
    room: usize,
}

impl Expansion<'_> {
    fn value(&mut self, value: &mut Value, key: &str) -> Result<(), Error> {
        match value {
            Value::String(text) => {
                let wrong = |cause| Error::config(format!("`{}` {cause}", key.escape_debug()));
                *text = self.text(text).map_err(wrong)?;
                Ok(())
            }
            Value::Array(items) => (items.iter_mut().enumerate())
                .try_for_each(|(index, item)| self.value(item, &format!("{key:.200}[{index}]"))),
            Value::Object(table) => table.iter_mut().try_for_each(|(name, item)| {
                let dot = if key.is_empty() { "" } else { "." };
                self.value(item, &format!("{key:.200}{dot}{name:.80}"))
            }),
            _ => Ok(()),
        }
    }

    fn text(&mut self, text: &str) -> Result<String, String> {
        let mut pieces = text.split("${");
        let mut before = pieces.next().unwrap_or_default();
        let mut expanded = before.to_owned();
        for piece in pieces {
            match piece.split_once('}').filter(|(name, _)| is_name(name)) {
                Some(_) if before.ends_with('$') => expanded.extend(["{", piece]),
                Some((name, rest)) => expanded.extend([&self.variable(name)?, rest]),
                None => expanded.extend(["${", piece]),
            }
            before = piece;
        }
        Ok(expanded)
    }

    fn variable(&mut self, name: &str) -> Result<String, String> {
        let wrong = |cause: &str| format!("names the environment variable {name:.80}, {cause}");
        let value = (self.read)(name).map_err(|error| match error {
            VarError::NotPresent => wrong("which is not set"),
            VarError::NotUnicode(_) => wrong("which is not UTF-8"),
        })?;
        let too_long =
            || wrong(&format!("which takes the config past {}", ByteSize(DOCUMENT_BYTES)));
        self.room = self.room.checked_sub(value.len()).ok_or_else(too_long)?;
        Ok(value)
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| !first.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn expanded(mut config: Value) -> Result<Value, String> {
        let read = |name: &str| match name {
            "IP" => Ok("10.0.0.5".into()),
            "TRICKY" => Ok("${IP}$".into()),
            _ => Err(VarError::NotPresent),
        };
        let outcome = Expansion { read: &read, room: 32 }.value(&mut config, "");
        outcome.map(|()| config).map_err(|error| error.to_string())
    }

    #[test]
    fn only_a_name_in_braces_is_replaced_and_only_once() {
        for (text, expected) in [
            ("${IP}:5600", "10.0.0.5:5600"),
            ("é${IP}${IP}}", "é10.0.0.510.0.0.5}"),
            ("${TRICKY}${IP}", "${IP}$10.0.0.5"),
            ("$${IP} ${IP}", "${IP} 10.0.0.5"),
            ("${${IP}}", "${10.0.0.5}"),
        ] {
            assert_eq!(expanded(text.into()), Ok(expected.into()));
        }
        for text in ["$IP", "$$", "a$", "${", "${IP", "${}", "${1}", "${IP:-x}", "$${a b}", "$(IP)"]
        {
            assert_eq!(expanded(text.into()), Ok(text.into()));
        }
    }

    #[test]
    fn an_error_names_the_key_and_the_variable() {
        assert_eq!(
            expanded(json!({"connectors": [{}, {"size": "${SIZE}"}]})).unwrap_err(),
            "`connectors[1].size` names the environment variable SIZE, which is not set"
        );
        let error = expanded(json!({"instance": "${IP}".repeat(5)})).unwrap_err();
        assert!(error.ends_with("IP, which takes the config past 16MiB"), "{error}");
    }
}
