//! Reading typed settings, with errors that say what would be right.

use serde::de::DeserializeOwned;

use crate::error::Error;

/// Reads settings of any type from parsed TOML or JSON.
///
/// # Errors
/// Names the key, and for an unknown one suggests the nearest.
pub fn from_value<T: DeserializeOwned>(value: &serde_json::Value) -> Result<T, Error> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let (path, cause) = (error.path().to_string(), error.inner().to_string());
        let cause = with_suggestion(&cause).or_else(|| in_plain_words(&cause)).unwrap_or(cause);
        Error::config(if path == "." { cause } else { format!("`{path}`: {cause}") })
    })
}

/// serde quotes the unknown name and then the known ones, and offers them in no other form.
fn with_suggestion(message: &str) -> Option<String> {
    let kinds = [("unknown field", "key"), ("unknown variant", "value")];
    let (_, kind) = kinds.into_iter().find(|(prefix, _)| message.starts_with(prefix))?;
    let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    let (name, known) = quoted.split_first()?;
    Some(unknown(kind, name, known))
}

/// serde ends its message with the Rust type that it expected.
fn in_plain_words(message: &str) -> Option<String> {
    if message.starts_with("data did not match any variant") {
        return Some("the value has none of the forms that are allowed".into());
    }
    let (found, expected) = message.rsplit_once(", expected ")?;
    let (least, integer) = expected.strip_prefix("a nonzero ").map_or((0, expected), |it| (1, it));
    let between = |least: i64, most: i64| format!("a whole number from {least} to {most}");
    let expected = match integer {
        "u8" => between(least, u8::MAX.into()),
        "u16" => between(least, u16::MAX.into()),
        "u32" => between(least, u32::MAX.into()),
        "u64" | "u128" | "usize" => format!("a whole number, {least} or more"),
        "i8" => between(i8::MIN.into(), i8::MAX.into()),
        "i16" => between(i16::MIN.into(), i16::MAX.into()),
        "i32" => between(i32::MIN.into(), i32::MAX.into()),
        "i64" | "i128" | "isize" => "a whole number".into(),
        "f32" | "f64" => "a number".into(),
        "a boolean" => "true or false".into(),
        "a duration" => "a duration with its unit, such as \"30s\"".into(),
        "a sequence" => "a list".into(),
        "path string" => "a path".into(),
        "string or map" => "a name".into(),
        it if it.starts_with("enum ") => "a name".into(),
        it if it.starts_with("tuple struct ") => "a list".into(),
        it if it == "a map" || it.starts_with("struct ") => "a table of keys and values".into(),
        _ => return None,
    };
    Some(format!("{found}, expected {expected}"))
}

/// Says that `name` is no known `kind` of thing, with the nearest and all that are.
pub fn unknown(kind: &str, name: &str, known: &[&str]) -> String {
    let name: String = name.chars().take(80).collect();
    let nearest = known
        .iter()
        .map(|candidate| (strsim::jaro_winkler(&name.to_lowercase(), candidate), candidate))
        .filter(|(likeness, _)| *likeness > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let hint =
        nearest.map(|(_, nearest)| format!("did you mean `{nearest}`? ")).unwrap_or_default();
    let known = if known.is_empty() { "none".into() } else { known.join(", ") };
    format!("unknown {kind} `{}`; {hint}(known: {known})", name.escape_debug())
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU16;

    use serde_json::json;

    use super::*;
    use crate::config::EngineConfig;
    use crate::error::ErrorKind;

    #[test]
    fn a_value_of_the_wrong_type_is_refused_by_its_key_in_plain_words() {
        for (config, key, expected) in [
            (json!({"limits": {"holds": "a, expected b"}}), "limits.holds", "number, 0 or more"),
            (json!({"limits": {"peers": -1}}), "limits.peers", "a whole number, 0 or more"),
            (json!({"staging": {"slots": 1.5}}), "staging.slots", "a whole number, 0 or more"),
            (json!({"limits": 5}), "limits", "a table of keys and values"),
            (json!({"transport": 5}), "transport", "a table of keys and values"),
            (json!({"transports": "tcp"}), "transports", "a list"),
            (json!({"insecure": "yes"}), "insecure", "true or false"),
            (json!({"secret_file": 5}), "secret_file", "a path"),
            (json!({"lease": 30}), "lease", "such as \"30s\""),
        ] {
            let message = from_value::<EngineConfig>(&config).unwrap_err().to_string();
            assert!(message.starts_with(&format!("`{key}`: ")), "{message}");
            assert!(message.ends_with(expected), "{message}");
        }
    }

    #[test]
    fn the_types_of_a_transports_options_are_put_in_words_too() {
        for (error, expected) in [
            (from_value::<u8>(&json!(256)).unwrap_err(), "a whole number from 0 to 255"),
            (from_value::<NonZeroU16>(&json!(0)).unwrap_err(), "a whole number from 1 to 65535"),
            (from_value::<f64>(&json!("1")).unwrap_err(), "a number"),
            (from_value::<ErrorKind>(&json!(1)).unwrap_err(), "a name"),
        ] {
            assert!(error.to_string().ends_with(expected), "{error}");
        }
    }
}
