//! The digest of a checkpoint's weights.

use std::path::PathBuf;

use kvferry::checkpoint::{self, Coverage};
use pyo3::prelude::*;

use crate::errors::raise;
use crate::waiting::interruptibly;

/// The digest of the weights in `paths`, each a file or a model's folder, as
/// `kvferry fingerprint` prints it. It is of a sample, unless `full` is set.
#[pyfunction]
#[pyo3(signature = (*paths, full = false))]
pub fn checkpoint_digest(py: Python<'_>, paths: Vec<PathBuf>, full: bool) -> PyResult<String> {
    let coverage = if full { Coverage::Full } else { Coverage::Sample };
    let checksum = interruptibly(py, move || checkpoint::digest(paths, coverage))?;
    Ok(checksum.map_err(raise)?.to_string())
}
