//! A registered cache, as the engine holds it.

use std::sync::Arc;

use kvferry_engine::transport::{
    Connection, Context, Endpoint, Grants, Producer, Service, TransportError, async_trait,
};

use crate::connection::Dialler;
use crate::driver::Driver;
use crate::pairs::Listing;
use crate::route::Route;
use crate::service::VerbsService;
use crate::sys::Access;

pub(crate) struct VerbsEndpoint {
    pub driver: Driver,
    pub ports: Listing,
    pub region_lens: Vec<u64>,
    pub access: Access,
    pub context: Context,
}

#[async_trait]
impl Endpoint for VerbsEndpoint {
    /// The card serves reads without asking, so grants are for the engine to confirm afterwards.
    fn serve(&self, _: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        if self.access == Access::Private {
            return Err(TransportError::unusable(
                "with `expose = \"granted\"`, verbs serves only the engine's slots",
            ));
        }
        Ok(Arc::new(VerbsService::new(self.driver.clone(), self.ports.in_turn())))
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        let dialler = Dialler::new(self.driver.clone(), producer, self.region_lens.clone());
        Route { dialler, context: &self.context }.connect(self.ports.in_turn()).await
    }
}
