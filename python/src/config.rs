//! The config that an engine or a stack starts from.

use std::path::PathBuf;

use kvferry::Config;
use kvferry::config::Secret;
use pyo3::prelude::*;

use crate::engine::to_python;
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

/// The keys that a config file sets, checked, with its paths and variables resolved.
#[pyfunction]
pub fn read_config(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyAny>> {
    to_python(py, &Config::keys_in(path).map_err(raise)?)
}
