//! The cache of a real model, as an inference engine would lay it out.
//!
//! A [`Model`] is what a `config.json` says about the cache. A [`Deployment`] spreads it over ranks
//! in an [`Arrangement`], and gives each rank's [`Layout`](crate::layout::Layout) and a request's
//! block tables. An engine that embeds kvferry describes its own memory and needs none of this.
//!
//! ```
//! use kvferry::model::{Arrangement, Deployment, Model};
//!
//! let model = Model::load("llama-3.1-8b", None)?;
//! assert_eq!(model.bytes_per_token(), 131_072);
//! let (layout, region_bytes) = Deployment::new(&model, Arrangement::tp(4))?.layout(3, 512)?;
//! assert_eq!(layout.groups[0].parts[0].shard.start, 6);
//! assert_eq!(region_bytes, [512 * 16 * 2 * 512; 32]);
//! # Ok::<(), kvferry::Error>(())
//! ```

mod args;
mod arrangement;
mod config;
mod deployment;
mod dtype;
mod groups;
mod page;
mod placement;
mod presets;
mod store;
mod tables;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::args::{HandoffArgs, ModelArgs};
pub use self::arrangement::{Arrangement, AxisOrder, ConvOrder, KvPlacement};
pub use self::deployment::Deployment;
pub(crate) use self::dtype::DtypeSource;
pub use self::dtype::KvDtype;
use self::store::{Geometry, Store};
pub use self::tables::wanted;
use crate::layout::GroupKind;
use crate::{Error, input};

/// What a model keeps for a request, over all ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "Recipe", try_from = "Recipe")]
pub struct Model {
    name: String,
    config: Value,
    geometry: Geometry,
}

/// A model travels as its config, so that whoever receives one checks it anew.
#[derive(Serialize, Deserialize)]
struct Recipe {
    name: String,
    config: String,
    kv_dtype: KvDtype,
}

impl Model {
    /// Reads a preset, a Hugging Face `config.json`, or the folder of one. The cache's type is
    /// `kv_dtype`, else fp8 if the quantisation config declares that, else the model's, else bf16.
    ///
    /// # Errors
    /// There is no such preset or file, or the config does not say what the cache is.
    pub fn load(preset_or_path: &str, kv_dtype: Option<KvDtype>) -> Result<Self, Error> {
        let path = Path::new(preset_or_path);
        let file = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
        if !file.exists() {
            if let Some((name, config)) = presets::find(preset_or_path) {
                return Ok(Self { name: name.to_owned(), ..Self::from_config(config, kv_dtype)? });
            }
            if !path.is_dir() {
                return Err(presets::not_found(preset_or_path));
            }
        }
        let config = read_json(&file)?;
        let beside = file.with_file_name(config::QUANTISATION_FILE);
        let consulted = kv_dtype.is_none()
            && config[config::QUANTISATION].is_null()
            && file.ends_with("config.json")
            && beside.exists();
        let quantisation = consulted.then(|| read_json(&beside)).transpose()?;
        Self::new(config, quantisation.as_ref(), kv_dtype)
            .map_err(|cause| input::in_file(&file, cause))
    }

    /// Works the cache out from the contents of a `config.json`.
    ///
    /// # Errors
    /// Names the key that is missing, wrong, or describes a cache that is not known.
    pub fn from_config(config: Value, kv_dtype: Option<KvDtype>) -> Result<Self, Error> {
        Self::new(config, None, kv_dtype)
    }

    fn new(
        mut config: Value,
        quantisation_file: Option<&Value>,
        kv_dtype: Option<KvDtype>,
    ) -> Result<Self, Error> {
        let geometry = config::geometry(&config, quantisation_file, kv_dtype)?;
        // It can run to megabytes, and a recipe states the type that came of it.
        config.as_object_mut().map(|keys| keys.remove(config::QUANTISATION));
        Ok(Self { name: geometry.family.to_owned(), config, geometry })
    }

    /// A preset's name, or a config's `model_type`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The element type of its attention cache.
    pub fn kv_dtype(&self) -> KvDtype {
        self.geometry.kv_dtype
    }

    pub(crate) fn kv_dtype_source(&self) -> &DtypeSource {
        &self.geometry.kv_dtype_source
    }

    /// What each token of a long request adds, rounded up: windows and states do not grow.
    pub fn bytes_per_token(&self) -> u64 {
        const TOKENS: u64 = 1 << 10; // a multiple of every compression ratio
        let growing = self.stores().filter(|store| store.kind == GroupKind::Full);
        growing.map(|store| store.bytes(TOKENS)).sum::<u64>().div_ceil(TOKENS)
    }

    fn stores(&self) -> impl Iterator<Item = &Store> {
        self.geometry.layers.iter().flatten()
    }

    /// The same for a preset and for its `config.json`, wherever that lies.
    fn identity(&self) -> String {
        format!("{} with {} layers", self.geometry.family, self.geometry.layers.len())
    }
}

fn read_json(file: &Path) -> Result<Value, Error> {
    let text = input::read_text(file, input::DOCUMENT_BYTES)?;
    config::parse(&text).map_err(|cause| input::in_file(file, cause))
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.kv_dtype())
    }
}

impl From<Model> for Recipe {
    fn from(model: Model) -> Self {
        Self { kv_dtype: model.kv_dtype(), config: model.config.to_string(), name: model.name }
    }
}

impl TryFrom<Recipe> for Model {
    type Error = Error;

    fn try_from(Recipe { name, config, kv_dtype }: Recipe) -> Result<Self, Error> {
        let config = serde_json::from_str(&config).map_err(Error::config)?;
        Ok(Self { name, ..Self::from_config(config, Some(kv_dtype))? })
    }
}
