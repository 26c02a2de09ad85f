//! Which of the files in a model's folder are its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::unreadable;
use crate::Error;
use crate::input::{in_file, read_text};

/// An index has a line for each tensor, and this is room for two million.
const INDEX_BYTES: u64 = 256 << 20;

/// A way to save a checkpoint, by its files' names.
struct Format {
    prefix: &'static str,
    suffix: &'static str,
    index: Option<&'static str>,
}

/// A folder can hold its weights in several formats. Loaders take the first of these.
const FORMATS: [Format; 5] = [
    Format {
        prefix: "consolidated",
        suffix: ".safetensors",
        index: Some("consolidated.safetensors.index.json"),
    },
    Format { prefix: "", suffix: ".safetensors", index: Some("model.safetensors.index.json") },
    Format { prefix: "", suffix: ".bin", index: None },
    Format { prefix: "", suffix: ".pt", index: None },
    Format { prefix: "", suffix: ".gguf", index: None },
];

const TRAINING_STATE: [&str; 5] =
    ["optimizer.bin", "optimizer.pt", "scaler.pt", "scheduler.pt", "training_args.bin"];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// The files among `paths` and the weights in the folders among them, each once.
pub(super) fn weight_files(
    paths: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<BTreeSet<PathBuf>, Error> {
    let mut files = BTreeSet::new();
    for path in paths {
        match path.as_ref() {
            folder if folder.is_dir() => files.extend(weights_in(folder)?),
            file => files.extend([file.to_owned()]),
        }
    }
    if files.is_empty() {
        return Err(Error::config("no weight files were given"));
    }
    Ok(files)
}

fn weights_in(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let names: Vec<_> = (folder.read_dir())
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
        .map_err(|cause| unreadable(folder, cause))?;
    for Format { prefix, suffix, index } in FORMATS {
        let is_weights = |name: &str| {
            // A copy made on macOS has a hidden `._NAME` beside each file.
            let is_other = name.starts_with('.') || TRAINING_STATE.contains(&name);
            name.starts_with(prefix) && name.ends_with(suffix) && !is_other
        };
        let found = names.iter().filter(|name| is_weights(&name.to_string_lossy()));
        let mut files = Vec::from_iter(found.map(|name| folder.join(name)));
        if let Some(index) = index.map(|name| folder.join(name)).filter(|path| path.is_file()) {
            let listed = listed_in(&index)?.into_iter().map(|name| folder.join(name));
            let listed = Vec::from_iter(listed);
            // An index can outlive its format's files, or list shards in a folder below.
            if !files.is_empty() || listed.iter().any(|file| file.exists()) {
                files = listed;
            }
        }
        if !files.is_empty() {
            return Ok(files);
        }
    }
    Err(in_file(folder, "no .safetensors, .bin, .pt or .gguf file is in this folder"))
}

fn listed_in(index: &Path) -> Result<BTreeSet<PathBuf>, Error> {
    let Index { weight_map } = serde_json::from_str(&read_text(index, INDEX_BYTES)?)
        .map_err(|cause| in_file(index, format!("a malformed index: {cause}")))?;
    Ok(weight_map.into_values().collect())
}
