mod configs;
mod layouts;

use serde_json::Value;

use super::*;

fn preset(name: &str, kv_dtype: Option<KvDtype>) -> Model {
    Model::load(name, kv_dtype).unwrap()
}

fn model(config: Value) -> Model {
    Model::from_config(config, None).unwrap()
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
