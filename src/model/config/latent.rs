//! DeepSeek's caches: one vector a token, the same on every rank.

use super::family::{HEAD_DIM, WINDOW};
use super::keys::{whole, word};
use super::{Layers, MAX_LAYERS, Reader};
use crate::Error;
use crate::layout::GroupKind;
use crate::model::KvDtype;
use crate::model::store::{Packing, Rows, Store};

const ROPE_DIM: &str = "qk_rope_head_dim";

/// DeepSeek-V4's compression ratios. Layers of the first attend sparsely, through an indexer.
const SPARSE_RATIO: u32 = 4;
const HEAVY_RATIO: u32 = 128;

/// An fp8 vector has one float32 scale for each 128 elements.
fn scale_bytes(elements: u32) -> u32 {
    elements.div_ceil(128) * 4
}

impl Reader<'_> {
    pub(super) fn is_sparse(&self) -> bool {
        self.keys.get("index_topk").is_some() || self.family.default("index_head_dim").is_some()
    }

    pub(super) fn latent(&self) -> Result<Layers, Error> {
        self.layer_types("layer_types", &[("full_attention", ())])?;
        Ok(vec![vec![self.latent_layer()?]; self.layers])
    }

    pub(super) fn latent_layer(&self) -> Result<Store, Error> {
        let elements =
            self.keys.dimension(&["kv_lora_rank"])? + self.keys.dimension(&[ROPE_DIM])?;
        Ok(Store::rows("latent", GroupKind::Full, Rows::vector(elements, self.kv_dtype)))
    }

    /// DeepSeek-V3.2. In fp8 a row carries its scales, and its rotary part stays in bf16.
    pub(super) fn sparse_latent(&self) -> Result<Layers, Error> {
        let sparse = ["indexed_attention", "deepseek_sparse_attention", "full_attention"];
        self.layer_types("layer_types", &sparse.map(|name| (name, ())))?;
        let (rank, rope) =
            (self.keys.dimension(&["kv_lora_rank"])?, self.keys.dimension(&[ROPE_DIM])?);
        let mut latent = Rows::vector(rank + rope, self.kv_dtype);
        if self.kv_dtype.is_fp8() {
            latent.row_bytes = rank + scale_bytes(rank) + 2 * rope;
        }
        let latent = Store::rows("latent", GroupKind::Full, latent);
        let indexer = Store::rows("indexer", GroupKind::Full, self.indexer()?);
        let layer = |own: bool| {
            std::iter::once(latent.clone()).chain(own.then(|| indexer.clone())).collect()
        };
        Ok(self.indexing_layers()?.into_iter().map(layer).collect())
    }

    /// Whether each layer has an indexer. The others reuse the tokens that an earlier one chose.
    fn indexing_layers(&self) -> Result<Vec<bool>, Error> {
        const MEANINGS: [(&str, bool); 4] =
            [("full", true), ("shared", false), ("f", true), ("s", false)];
        if let Some(listed) = self.layer_types("indexer_types", &MEANINGS[..2])? {
            return Ok(listed);
        }
        let key = "index_topk_pattern";
        if let Some(pattern) = self.keys.get(key).and_then(word) {
            if pattern.len() < self.layers || pattern.contains(|c: char| c != 'f' && c != 's') {
                let complaint =
                    format!("must have an F or an S for each of {} layers", self.layers);
                return Err(self.keys.wrong(key, complaint));
            }
            return Ok(pattern.chars().take(self.layers).map(|letter| letter == 'f').collect());
        }
        if let Some(listed) = self.layer_types(key, &MEANINGS)? {
            return Ok(listed);
        }
        let period = self.keys.positive(&["index_topk_freq"], MAX_LAYERS)?.unwrap_or(1);
        let leading = self.keys.number("index_skip_topk_offset", MAX_LAYERS)?.unwrap_or(2);
        let indexes = |nth: u32| nth.saturating_sub(leading).is_multiple_of(period);
        Ok((1..=self.layers as u32).map(indexes).collect())
    }

    pub(super) fn index_head_dim(&self) -> Result<u32, Error> {
        self.assumed(&["index_head_dim"])?.ok_or_else(|| self.keys.missing("index_head_dim"))
    }

    /// An indexer's keys are fp8 whatever the cache's type.
    fn indexer(&self) -> Result<Rows, Error> {
        let elements = self.index_head_dim()?;
        let scale_bytes = scale_bytes(elements);
        let rows = Rows::vector(elements + scale_bytes, KvDtype::Fp8);
        Ok(Rows { packing: Packing::ScalesLast { scale_bytes }, ..rows })
    }

    /// DeepSeek-V4. Every layer keeps a window of rows; most also keep a row for each 4 or 128
    /// tokens, and the inputs of the compressor that makes those.
    pub(super) fn compressed(&self) -> Result<Layers, Error> {
        let head_dim = self.keys.dimension(&[HEAD_DIM])?;
        let window = self.keys.dimension(&[WINDOW])?;
        let rows = self.compressed_rows(head_dim)?;
        let windowed = |name, tokens, tokens_per_block, rows| Store {
            tokens_per_block: Some(tokens_per_block),
            ..Store::rows(name, GroupKind::Window { tokens }, rows)
        };
        let padded = |own| Rows { page_multiple_bytes: rows.page_multiple_bytes, ..own };
        // A compressor keeps a value and a score for each element; a sparse one keeps two of each.
        let compressor = |name, ratio, elements: u32| {
            let (overlap, tokens_per_block) = if ratio == SPARSE_RATIO { (2, 4) } else { (1, 8) };
            let rows = padded(Rows::vector(2 * overlap * elements, KvDtype::Fp32));
            windowed(name, overlap * ratio, tokens_per_block, rows)
        };
        let layer = |ratio| {
            let every = |name, rows| {
                Store::rows(name, GroupKind::Full, Rows { tokens_per_row: ratio, ..rows })
            };
            let mut stores = vec![windowed("window", window, 64, rows)];
            if ratio > 1 {
                stores.extend([every("latent", rows), compressor("compressor", ratio, head_dim)]);
            }
            if ratio == SPARSE_RATIO {
                let packing = Packing::Opaque("fp8 keys, then scales");
                stores.push(every("indexer", padded(Rows { packing, ..self.indexer()? })));
                stores.push(compressor("indexer.compressor", ratio, self.index_head_dim()?));
            }
            Ok(stores)
        };
        self.compression_ratios()?.into_iter().map(layer).collect()
    }

    fn compressed_rows(&self, head_dim: u32) -> Result<Rows, Error> {
        let plain = Rows::vector(head_dim, self.kv_dtype);
        if !self.kv_dtype.is_fp8() {
            return Ok(Rows { page_multiple_bytes: 512, ..plain });
        }
        let rope = self.keys.positive(&[ROPE_DIM], head_dim)?;
        let rope = rope.ok_or_else(|| self.keys.missing(ROPE_DIM))?;
        // The rotary part stays in bf16. The rest has a byte of scale for each 64, padded to 8.
        let value_bytes = head_dim + rope;
        let scale_bytes = (head_dim - rope).div_ceil(64).next_multiple_of(8);
        Ok(Rows {
            row_bytes: value_bytes + scale_bytes,
            packing: Packing::Opaque("fp8_ds_mla"),
            page_multiple_bytes: value_bytes,
            ..plain
        })
    }

    fn compression_ratios(&self) -> Result<Vec<u32>, Error> {
        let known = |ratio: &u32| [0, 1, SPARSE_RATIO, HEAVY_RATIO].contains(ratio);
        let key = "compress_ratios";
        let read = |value: &_| whole(value).filter(known);
        if let Some(ratios) = self.keys.per_layer(key, self.layers, "0, 4 or 128", read)? {
            return Ok(ratios);
        }
        // Transformers saves the same as names, with a table of their ratios.
        let meanings = [
            ("sliding_attention", 0),
            ("compressed_sparse_attention", SPARSE_RATIO),
            ("heavily_compressed_attention", HEAVY_RATIO),
        ];
        let rate = |name| self.keys.get("compress_rates")?.get(name);
        if meanings.iter().any(|&(name, ratio)| rate(name).is_some_and(|r| whole(r) != Some(ratio)))
        {
            return Err(self.keys.wrong("compress_rates", "must be 4 and 128"));
        }
        self.layer_types("layer_types", &meanings)?.ok_or_else(|| self.keys.missing(key))
    }
}
