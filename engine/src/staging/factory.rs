//! Staging without an engine, for the conformance suite.

use std::sync::Arc;

use super::staged;
use crate::config::StagingConfig;
use crate::transport::{Context, OptionTable, Transport, TransportError, TransportFactory};

impl StagingConfig {
    /// `factory`'s transport as an engine uses it: able to take device and elastic regions.
    #[doc(hidden)]
    pub fn wrap(self, factory: impl TransportFactory) -> impl TransportFactory {
        Wrapped { inner: factory, options: self }
    }
}

struct Wrapped<F> {
    inner: F,
    options: StagingConfig,
}

impl<F: TransportFactory> TransportFactory for Wrapped<F> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        self.options.check().map_err(|error| TransportError::Config(error.to_string()))?;
        let workers = context.workers.clone();
        Ok(staged(self.inner.start(context)?, workers, self.options.clone(), |_| true))
    }

    fn default_options(&self) -> OptionTable {
        self.inner.default_options()
    }

    fn pins_memory(&self) -> bool {
        self.inner.pins_memory()
    }

    fn protects_payload(&self) -> bool {
        self.inner.protects_payload()
    }
}
