//! JSON as Python writes it.

use serde_json::Value;

use crate::Error;

/// Not JSON, yet published: Mamba configs have `"time_step_limit": [0.0, Infinity]`.
const NON_FINITE: [&str; 3] = ["-Infinity", "Infinity", "NaN"];

/// Parses a config. A number that is not finite becomes a string.
pub(in crate::model) fn parse(text: &str) -> Result<Value, Error> {
    serde_json::from_str(&quote_non_finite(text))
        .map_err(|cause| Error::config(format!("not valid JSON: {cause}")))
}

fn quote_non_finite(text: &str) -> String {
    let (mut quoted, mut copied) = (String::new(), 0);
    let (mut in_string, mut escaped) = (false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            b'-' | b'I' | b'N' if !in_string && at >= copied => {
                if let Some(word) = NON_FINITE.iter().find(|word| text[at..].starts_with(*word)) {
                    quoted.extend([&text[copied..at], "\"", word, "\""]);
                    copied = at + word.len();
                }
            }
            _ => {}
        }
    }
    quoted + &text[copied..]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pythons_infinities_are_read_and_strings_left_alone() {
        let text = r#"{"limit": [-1, -Infinity, Infinity], "é \" NaN \\": NaN}"#;
        let expected = json!({"limit": [-1, "-Infinity", "Infinity"], "é \" NaN \\": "NaN"});
        assert_eq!(parse(text), Ok(expected));
    }
}
