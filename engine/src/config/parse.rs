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
        let cause = with_suggestion(&cause).unwrap_or(cause);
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
