//! The config that an engine or a stack starts from.

use std::path::PathBuf;

use kvferry::Config;
use kvferry::config::Secret;
use pyo3::prelude::*;

use crate::errors::raise;

/// `config` has the keys of a config file, or is the path of one.
pub fn to_config(
    py: Python<'_>,
    config: Option<&Bound<'_, PyAny>>,
    secret: Option<&[u8]>,
) -> PyResult<Config> {
    let source = py.import("kvferry._config")?.call_method1("source", (config,))?;
    let config = match source.extract::<&str>() {
        Ok(text) => text.parse(),
        Err(_) => Config::load(source.extract::<PathBuf>()?),
    };
    let mut config = config.map_err(raise)?;
    config.engine.secret = secret.map(Secret::new);
    Ok(config)
}
