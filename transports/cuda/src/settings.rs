//! Environment variables that tune the copies.

use crate::CudaError;

/// The number in `variable`, if it is set. `meaning` completes "it must be".
pub(crate) fn number(variable: &str, meaning: &str) -> Result<Option<u32>, CudaError> {
    let Some(text) = std::env::var_os(variable) else { return Ok(None) };
    let wrong = |_| CudaError::Setting(format!("{variable} is {text:?}; it must be {meaning}"));
    text.to_string_lossy().trim().parse().map(Some).map_err(wrong)
}
