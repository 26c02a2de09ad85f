//! From a Hugging Face config to what each layer keeps.

mod attention;
mod family;
mod keys;
mod latent;
mod per_layer;
mod quantisation;
mod recurrent;
mod text;

use serde_json::Value;

use self::family::{Family, Scheme, Windows};
use self::keys::Keys;
pub(super) use self::quantisation::{QUANTISATION, QUANTISATION_FILE};
pub(super) use self::text::parse;
use super::store::{Geometry, Store};
use super::{DtypeSource, KvDtype};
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

/// `quantisation_file` is what [`QUANTISATION_FILE`] holds, if there is one.
pub(super) fn geometry(
    config: &Value,
    quantisation_file: Option<&Value>,
    kv_dtype: Option<KvDtype>,
) -> Result<Geometry, Error> {
    let root = Keys::new(config)?;
    let keys = root.language_model();
    let family = Family::of(root, keys)?;
    family.refuse_foreign_keys(keys)?;

    let (model_dtype, model_source) = model_dtype(root, keys)?;
    let (kv_dtype, kv_dtype_source) = if let Some(given) = kv_dtype {
        (given, DtypeSource::Given)
    } else if let Some(key) = quantisation::declared_fp8(root, keys, family, quantisation_file)? {
        (KvDtype::Fp8, DtypeSource::Key(key))
    } else if matches!(family.scheme, Scheme::Compressed) {
        // The model defines its own packed format.
        (KvDtype::Fp8, DtypeSource::Key(keys.path("model_type")))
    } else {
        (model_dtype, model_source)
    };
    let reader = Reader { keys, family, layers: layer_count(keys)?, model_dtype, kv_dtype };
    let (layers, tokens_per_block) = match family.scheme {
        Scheme::Attention(windows) => (reader.attention(windows)?, 16),
        Scheme::Step => {
            reader.check_step_settings()?;
            (reader.attention(Windows::Listed)?, 16)
        }
        Scheme::Chunked => (reader.chunked()?, 16),
        Scheme::Blocks => (reader.blocks()?, 16),
        Scheme::TwoShapes => (reader.two_shapes()?, 16),
        Scheme::Indexed => (reader.indexed()?, 128),
        Scheme::Latent if reader.is_sparse() => (reader.sparse_latent()?, 64),
        Scheme::Latent => (reader.latent()?, 16),
        Scheme::Compressed => (reader.compressed()?, 256),
        Scheme::Mamba2 => (reader.mamba2()?, 16),
        Scheme::DeltaNet => (reader.delta_net()?, 16),
        Scheme::Kda => (reader.kda()?, 16),
    };
    if layers.iter().all(Vec::is_empty) {
        return Err(Error::config("no layer of this model keeps a cache"));
    }
    Ok(Geometry { family: family.name, kv_dtype, kv_dtype_source, tokens_per_block, layers })
}

/// An 8-bit type here describes the weights, and does not count.
fn model_dtype(root: Keys, text: Keys) -> Result<(KvDtype, DtypeSource), Error> {
    for keys in [text, root] {
        for key in ["dtype", "torch_dtype"] {
            if let Some(dtype) = keys.dtype(key)?.filter(|dtype| !dtype.is_fp8()) {
                return Ok((dtype, DtypeSource::Key(keys.path(key))));
            }
        }
    }
    Ok((KvDtype::Bf16, DtypeSource::Default))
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
