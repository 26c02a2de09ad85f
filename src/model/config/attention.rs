//! Layers that keep a key and a value for each head.

use serde_json::Value;

use super::family::{HEAD_DIM, HEADS, KV_HEADS, Scheme, WINDOW, Windows};
use super::{Layers, MAX_LAYERS, Reader};
use crate::Error;
use crate::layout::GroupKind;
use crate::model::store::{Packing, Rows, Store};

impl Reader<'_> {
    pub(super) fn attention(&self, windows: Windows) -> Result<Layers, Error> {
        self.check_layer_exceptions()?;
        // The last layers of some models read the cache of earlier ones.
        let key = "num_kv_shared_layers";
        let shared = self.keys.number(key, MAX_LAYERS)?.or(self.family.default(key));
        let keeping = self.layers.saturating_sub(shared.unwrap_or(0) as usize);

        let layer = |(layer, slides)| {
            let reader = Self { keys: self.keys.of_layer(layer), ..*self };
            Ok(match slides {
                _ if layer >= keeping => vec![],
                true => vec![reader.windowed_layer()?],
                false => vec![reader.full_layer()?],
            })
        };
        self.sliding_layers(windows)?.into_iter().enumerate().map(layer).collect()
    }

    pub(super) fn full_layer(&self) -> Result<Store, Error> {
        let (mut heads, mut head_dim) = self.heads()?;
        // Gemma 4's full layers have heads of their own.
        if self.keys.get("per_layer_config").is_none() {
            head_dim = self.assumed(&["global_head_dim"])?.unwrap_or(head_dim);
            if self.keys.flag("attention_k_eq_v")? != Some(false) {
                heads = self.assumed(&["num_global_key_value_heads"])?.unwrap_or(heads);
            }
        }
        Ok(self.key_value(GroupKind::Full, heads, [head_dim; 2]))
    }

    fn windowed_layer(&self) -> Result<Store, Error> {
        let tokens = self.window()?.ok_or_else(|| self.keys.missing(WINDOW))?;
        let (heads, head_dim) = self.heads()?;
        Ok(self.key_value(GroupKind::Window { tokens }, heads, [head_dim; 2]))
    }

    pub(super) fn key_value(
        &self,
        kind: GroupKind,
        heads: u32,
        [key_dim, value_dim]: [u32; 2],
    ) -> Store {
        let pair = Rows::vector(key_dim + value_dim, self.kv_dtype);
        let packing = Packing::KeyValue { key_bytes: key_dim * self.kv_dtype.bytes() };
        Store::rows("kv", kind, Rows { heads, packing, ..pair })
    }

    /// The number of KV heads, and their size.
    pub(super) fn heads(&self) -> Result<(u32, u32), Error> {
        let queries = self.query_heads()?;
        let groups = "num_attention_groups";
        let grouped = matches!(self.family.scheme, Scheme::Step) && self.keys.get(groups).is_some();
        let key = if grouped { groups } else { KV_HEADS };
        let assumed = self.family.default(KV_HEADS).filter(|_| !self.keys.mentions(KV_HEADS));
        let heads = self.keys.optional_dimension(&[key])?.or(assumed).unwrap_or(queries);
        if !queries.is_multiple_of(heads) {
            let complaint = format!("is {heads}, which does not divide {HEADS}, {queries}");
            return Err(self.keys.wrong(key, complaint));
        }
        Ok((heads, self.head_dim(queries)?))
    }

    pub(super) fn query_heads(&self) -> Result<u32, Error> {
        self.assumed(&[HEADS, "n_head"])?.ok_or_else(|| self.keys.missing(HEADS))
    }

    pub(super) fn head_dim(&self, queries: u32) -> Result<u32, Error> {
        match self.assumed(&[HEAD_DIM, "attention_head_dim"])? {
            Some(head_dim) => Ok(head_dim),
            None => self.keys.hidden_size_per_head(queries),
        }
    }

    /// Null and 0 both mean that there is none.
    fn window(&self) -> Result<Option<u32>, Error> {
        let assumed = self.family.default(WINDOW).filter(|_| !self.keys.mentions(WINDOW));
        Ok(self.keys.number(WINDOW, u32::MAX)?.or(assumed).filter(|tokens| *tokens > 0))
    }

    fn sliding_layers(&self, windows: Windows) -> Result<Vec<bool>, Error> {
        let meanings = [("full_attention", false), ("sliding_attention", true)];
        if let Some(listed) = self.layer_types("layer_types", &meanings)? {
            return Ok(listed);
        }
        // Qwen's configs, and MiMo's after them, state a window that is not used unless they say so.
        let opt_in = self.family.name.starts_with("qwen") || self.family.name == "mimo";
        let used = self.keys.flag("use_sliding_window")?.unwrap_or(!opt_in);
        if !used || self.window()?.is_none() {
            return Ok(vec![false; self.layers]);
        }
        let layers = 0..self.layers as u32;
        Ok(match windows {
            Windows::All => vec![true; self.layers],
            Windows::Upper => {
                let key = "max_window_layers";
                let first =
                    self.keys.number(key, u32::MAX)?.ok_or_else(|| self.keys.missing(key))?;
                layers.map(|layer| layer >= first).collect()
            }
            Windows::AllButEvery(assumed) => {
                let period = self.assumed(&["sliding_window_pattern"])?.unwrap_or(assumed);
                layers.map(|layer| !(layer + 1).is_multiple_of(period)).collect()
            }
            Windows::Listed => return Err(self.keys.missing("layer_types")),
        })
    }

    fn check_layer_exceptions(&self) -> Result<(), Error> {
        const KNOWN: [&str; 5] = [HEADS, KV_HEADS, HEAD_DIM, WINDOW, "intermediate_size"];
        let understood = |(layer, keys): (&String, &Value)| {
            layer.parse().is_ok_and(|layer: usize| layer < self.layers)
                && keys.as_object().is_some_and(|keys| keys.keys().all(|k| KNOWN.contains(&&**k)))
        };
        match self.keys.get("per_layer_config").map(Value::as_object) {
            None => Ok(()),
            Some(Some(all)) if all.len() <= self.layers && all.iter().all(understood) => Ok(()),
            Some(_) => Err(self.keys.wrong(
                "per_layer_config",
                format!("must map layer numbers to some of {}", KNOWN.join(", ")),
            )),
        }
    }
}
