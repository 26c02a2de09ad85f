//! Attention models whose configs have a way of their own to say what each layer keeps.

use serde_json::Value;

use super::family::{CHUNK, HEAD_DIM, HEADS, KV_HEADS, SPARSE_CONFIG};
use super::keys::{Keys, bit};
use super::{Layers, Reader};
use crate::Error;
use crate::layout::GroupKind;
use crate::model::KvDtype;
use crate::model::store::{Rows, Store};

impl Reader<'_> {
    /// Llama 4. A layer with rotary embeddings attends to the tokens of its own chunk alone.
    pub(super) fn chunked(&self) -> Result<Layers, Error> {
        let full = self.full_layer()?;
        let assumed = self.family.default(CHUNK).filter(|_| !self.keys.mentions(CHUNK));
        let tokens = match self.keys.number(CHUNK, u32::MAX)?.or(assumed) {
            None | Some(0) => return Ok(vec![vec![full]; self.layers]),
            Some(1) => return Err(self.keys.wrong(CHUNK, "is 1; expected 2 or more")),
            // The most earlier tokens that can share a chunk with the next one.
            Some(chunk) => chunk - 1,
        };
        let local = Store { kind: GroupKind::Window { tokens }, ..full.clone() };
        let layer = |rotary| vec![if rotary { local.clone() } else { full.clone() }];
        Ok(self.rotary_layers()?.into_iter().map(layer).collect())
    }

    fn rotary_layers(&self) -> Result<Vec<bool>, Error> {
        // Despite its name, this has a 1 for each rotary layer. Published configs leave it empty.
        let key = "no_rope_layers";
        let empty = self.keys.get(key).and_then(Value::as_array).is_some_and(Vec::is_empty);
        let listed = if empty { None } else { self.bits(self.keys, key)? };
        let period = self.assumed(&["no_rope_layer_interval"])?.unwrap_or(4) as usize;
        let rotary = listed
            .unwrap_or_else(|| (1..=self.layers).map(|nth| !nth.is_multiple_of(period)).collect());
        let meanings = [("full_attention", false), ("chunked_attention", true)];
        let named = self.layer_types("layer_types", &meanings)?.unwrap_or_default();
        match named.iter().zip(&rotary).position(|(named, rotary)| named != rotary) {
            Some(layer) => Err(self.keys.wrong(
                &format!("layer_types[{layer}]"),
                format!("contradicts {key}, by which vLLM chooses the chunked layers"),
            )),
            None => Ok(rotary),
        }
    }

    /// Nemotron-Super. Each layer has its own number of KV heads, or no attention at all.
    pub(super) fn blocks(&self) -> Result<Layers, Error> {
        let key = "block_configs";
        let blocks = self.keys.per_layer(key, self.layers, "an object", Value::as_object)?;
        let queries = self.query_heads()?;
        let head_dim = self.head_dim(queries)?;
        let layer = |(layer, block)| {
            let name = format!("{key}[{layer}]");
            let block = self.keys.within(&name, block);
            let attention = block.object("attention")?.ok_or_else(|| block.missing("attention"))?;
            if attention.flag("no_op")? == Some(true) {
                return Ok(vec![]);
            }
            self.family.refuse(attention, ["replace_with_linear", "window_length"])?;
            let key = "n_heads_in_group";
            let group = attention.dimension(&[key])?;
            if !queries.is_multiple_of(group) {
                let complaint = format!("is {group}, which does not divide {HEADS}, {queries}");
                return Err(attention.wrong(key, complaint));
            }
            Ok(vec![self.key_value(GroupKind::Full, queries / group, [head_dim; 2])])
        };
        blocks.ok_or_else(|| self.keys.missing(key))?.into_iter().enumerate().map(layer).collect()
    }

    /// MiMo-V2. Windowed layers have heads of their own, and values may be narrower than keys.
    pub(super) fn two_shapes(&self) -> Result<Layers, Error> {
        let keys = self.keys;
        let store = |kind, [heads, key_dim, value_dim]: [&str; 3]| {
            let key_dim = keys.dimension(&[key_dim])?;
            let value_dim = keys.optional_dimension(&[value_dim])?.unwrap_or(key_dim);
            Ok(vec![self.key_value(kind, keys.dimension(&[heads])?, [key_dim, value_dim])])
        };
        let layer = |slides: bool| {
            if !slides {
                return store(GroupKind::Full, [KV_HEADS, HEAD_DIM, "v_head_dim"]);
            }
            let key = "sliding_window_size";
            let tokens = keys.positive(&[key], u32::MAX)?.ok_or_else(|| keys.missing(key))?;
            let shape = ["swa_num_key_value_heads", "swa_head_dim", "swa_v_head_dim"];
            store(GroupKind::Window { tokens }, shape)
        };
        let key = "hybrid_layer_pattern";
        self.bits(keys, key)?.ok_or_else(|| keys.missing(key))?.into_iter().map(layer).collect()
    }

    /// MiniMax-M3. A sparse layer also keeps one index key a token, in bf16 whatever the KV's type.
    pub(super) fn indexed(&self) -> Result<Layers, Error> {
        let meanings = [("full_attention", false), ("minimax_m3_sparse", true)];
        let mut sparse = self.layer_types("layer_types", &meanings)?;
        let mut index_dim = self.index_head_dim()?;
        if let Some(nested) = self.keys.object(SPARSE_CONFIG)? {
            sparse = sparse.or(self.bits(nested, "sparse_attention_freq")?);
            index_dim = nested.optional_dimension(&["sparse_index_dim"])?.unwrap_or(index_dim);
            self.check_index_settings(nested, sparse.as_deref().unwrap_or_default())?;
        }
        let full = self.full_layer()?;
        let index = Store::rows("indexer", GroupKind::Full, Rows::vector(index_dim, KvDtype::Bf16));
        let layer = |sparse: bool| {
            std::iter::once(full.clone()).chain(sparse.then(|| index.clone())).collect()
        };
        Ok(sparse.unwrap_or_else(|| vec![false; self.layers]).into_iter().map(layer).collect())
    }

    /// vLLM takes these two for granted, so a config that denies them could mean either cache.
    fn check_index_settings(&self, nested: Keys, sparse: &[bool]) -> Result<(), Error> {
        let key = "use_sparse_attention";
        if nested.flag(key)? == Some(false) && sparse.contains(&true) {
            return Err(nested.wrong(key, "is false, but some layers are listed as sparse"));
        }
        let key = "sparse_disable_index_value";
        let disabled = self.bits(nested, key)?.unwrap_or_default();
        match sparse.iter().zip(disabled).position(|(sparse, disabled)| *sparse && !disabled) {
            Some(layer) => Err(nested.wrong(
                &format!("{key}[{layer}]"),
                "is 0, and the cache of an indexer that keeps values is not known",
            )),
            None => Ok(()),
        }
    }

    /// Step-3.5 and 3.7, whose windowed layers may differ from the rest in query heads alone.
    pub(super) fn check_step_settings(&self) -> Result<(), Error> {
        if let Some(other) = self.keys.word("att_impl_type")?.filter(|kind| kind != "gqa") {
            return Err(self.keys.wrong("att_impl_type", format!("is {other:?}; expected GQA")));
        }
        let (heads, head_dim) = self.heads()?;
        let windowed = self.keys.object("attention_other_setting")?;
        let shape = [("num_attention_groups", heads), (KV_HEADS, heads), (HEAD_DIM, head_dim)];
        for keys in std::iter::once(self.keys).chain(windowed) {
            for (key, own) in shape {
                if let Some(other) = keys.optional_dimension(&[key])?.filter(|it| *it != own) {
                    let complaint =
                        format!("is {other}, but the model has {heads} KV heads of {head_dim}");
                    return Err(keys.wrong(key, complaint));
                }
            }
        }
        Ok(())
    }

    fn bits(&self, keys: Keys, key: &str) -> Result<Option<Vec<bool>>, Error> {
        keys.per_layer(key, self.layers, "0 or 1", bit)
    }
}
