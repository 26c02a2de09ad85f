mod configs;
mod layouts;
mod per_layer;
mod quantisation;

use serde_json::{Value, json};

use super::*;

fn preset(name: &str, kv_dtype: Option<KvDtype>) -> Model {
    Model::load(name, kv_dtype).unwrap()
}

fn model(config: Value) -> Model {
    Model::from_config(config, None).unwrap()
}

/// A config of 4 layers with 8 heads of 64, and `more`.
fn small(model_type: &str, more: Value) -> Value {
    let config = json!({
        "model_type": model_type, "num_hidden_layers": 4,
        "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2,
    });
    presets::with(config, more)
}

fn refusal(config: Value) -> String {
    Model::from_config(config, None).unwrap_err().to_string()
}

/// How many layers keep each store, and its bytes for the fewest tokens that it can hold.
fn census(model: &Model) -> Vec<String> {
    let mut counts = Vec::<(String, u32)>::new();
    for store in model.stores() {
        let detail = match (&store.form, store.kind) {
            (_, GroupKind::Window { tokens }) => format!(" in {tokens}"),
            (store::Form::Rows(rows), _) if rows.tokens_per_row > 1 => {
                format!(" per {}", rows.tokens_per_row)
            }
            _ => String::new(),
        };
        let line = format!("{} {}{detail}", store.name, store.bytes(1));
        match counts.iter_mut().find(|(seen, _)| *seen == line) {
            Some((_, count)) => *count += 1,
            None => counts.push((line, 1)),
        }
    }
    counts.into_iter().map(|(line, count)| format!("{count} x {line}")).collect()
}
