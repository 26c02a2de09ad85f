//! From a Hugging Face config to what each layer keeps.

mod attention;
mod family;
mod keys;
mod latent;
mod recurrent;
mod text;

use serde_json::Value;

use self::family::{Family, Scheme};
use self::keys::Keys;
pub(super) use self::text::parse;
use super::KvDtype;
use super::store::{Geometry, Store};
use crate::Error;

const MAX_LAYERS: u32 = 1024;

type Layers = Vec<Vec<Store>>;

/// A language model's config, and what every reader of it needs.
#[derive(Clone, Copy)]
struct Reader<'a> {
    keys: Keys<'a>,
    family: Family,
    layers: usize,
    /// Of activations, which conv states keep whatever the KV's type.
    model_dtype: KvDtype,
    kv_dtype: KvDtype,
}

pub(super) fn geometry(config: &Value, kv_dtype: Option<KvDtype>) -> Result<Geometry, Error> {
    let root = Keys::new(config)?;
    let keys = root.language_model();
    let family = Family::of(root, keys)?;
    family.refuse_foreign_keys(keys)?;

    let model_dtype = model_dtype(root, keys)?;
    let kv_dtype = kv_dtype.unwrap_or(match family.scheme {
        Scheme::Compressed => KvDtype::Fp8, // the model defines its own packed format
        _ => model_dtype,
    });
    let reader = Reader { keys, family, layers: layer_count(keys)?, model_dtype, kv_dtype };
    let (layers, tokens_per_block) = match family.scheme {
        Scheme::Attention(windows) => (reader.attention(windows)?, 16),
        Scheme::Latent if reader.is_sparse() => (reader.sparse_latent()?, 64),
        Scheme::Latent => (reader.latent()?, 16),
        Scheme::Compressed => (reader.compressed()?, 256),
        Scheme::Mamba2 => (reader.mamba2()?, 16),
        Scheme::DeltaNet => (reader.delta_net()?, 16),
    };
    if layers.iter().all(Vec::is_empty) {
        return Err(Error::config("no layer of this model keeps a cache"));
    }
    Ok(Geometry { family: family.name, kv_dtype, tokens_per_block, layers })
}

/// An 8-bit type here describes the weights, and does not count.
fn model_dtype(root: Keys, text: Keys) -> Result<KvDtype, Error> {
    for keys in [text, root] {
        for key in ["dtype", "torch_dtype"] {
            if let Some(dtype) = keys.dtype(key)?.filter(|dtype| !dtype.is_fp8()) {
                return Ok(dtype);
            }
        }
    }
    Ok(KvDtype::Bf16)
}

fn layer_count(keys: Keys) -> Result<usize, Error> {
    let listed = || Some(keys.get("layers_block_type")?.as_array()?.len());
    let stated = keys.positive(&["num_hidden_layers", "n_layer"], MAX_LAYERS)?;
    (stated.map(|layers| layers as usize))
        .or(listed().filter(|layers| *layers <= MAX_LAYERS as usize))
        .ok_or_else(|| keys.missing("num_hidden_layers"))
}

impl Reader<'_> {
    /// A dimension as stated under one of `names`, else as the family assumes the first.
    fn assumed(&self, names: &[&str]) -> Result<Option<u32>, Error> {
        Ok(self.keys.optional_dimension(names)?.or(self.family.default(names[0])))
    }

    /// What `meanings` makes of each layer's entry in the list `key`.
    fn layer_types<T: Copy>(
        &self,
        key: &str,
        meanings: &[(&str, T)],
    ) -> Result<Option<Vec<T>>, Error> {
        let names: Vec<_> = meanings.iter().map(|(name, _)| *name).collect();
        self.keys.per_layer(key, self.layers, &names.join(" or "), |value| {
            let stated = keys::word(value)?;
            meanings.iter().find(|(name, _)| *name == stated).map(|(_, meaning)| *meaning)
        })
    }
}
