//! Transports' calls over the control link, from both ends.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use async_trait::async_trait;

use super::Reception;
use crate::config::limits::SERVICES_PER_LINK;
use crate::link::Link;
use crate::message::{Message, Query, Reply};
use crate::shared::transports::UNPROTECTED;
use crate::transport::{Caller, Service, TransportError};

/// How a producer of any release starts to say that it lacks a transport.
pub(super) const RUNS_ONLY: &str = "the producer runs only";

/// The producer's ends of one consumer's connections.
#[derive(Default)]
pub(super) struct Services(HashMap<u64, (Arc<str>, Arc<dyn Service>)>);

impl Services {
    pub fn call(
        &mut self,
        reception: &Reception,
        link: &Link,
        number: u64,
        name: &str,
        request: Vec<u8>,
    ) -> impl Future<Output = Result<Vec<u8>, TransportError>> + Send + use<> {
        let service = self.open(reception, link, number, name);
        let health = reception.peers.basics.health.clone();
        async move {
            let (name, service) = service?;
            health.contain(&name, async { service.answer(request).await }).await
        }
    }

    pub fn close(&mut self, number: u64) {
        self.0.remove(&number);
    }

    fn open(
        &mut self,
        reception: &Reception,
        link: &Link,
        number: u64,
        name: &str,
    ) -> Result<(Arc<str>, Arc<dyn Service>), TransportError> {
        if let Some(service) = self.0.get(&number) {
            return Ok(service.clone());
        }
        let failed = |why: &str| TransportError::Failed(format!("the producer {why}"));
        if self.0.len() >= SERVICES_PER_LINK {
            return Err(failed("has too many connections on this link"));
        }
        let cache = reception.cache.get().map_err(|_| failed("has deregistered its cache"))?;
        if cache.ruled_out.iter().any(|it| &**it == name) {
            return Err(TransportError::NotApplicable(format!("{UNPROTECTED} at the producer")));
        }
        let named = cache.endpoints.iter().find(|it| &*it.name == name).ok_or_else(|| {
            let names: Vec<_> = cache.endpoints.iter().map(|it| &*it.name).collect();
            TransportError::Unusable(format!("{RUNS_ONLY} {}", names.join(", ")))
        })?;
        let serve = || named.endpoint.serve(reception.grants.for_link(link.id(), link.features()));
        let service = catch_unwind(AssertUnwindSafe(serve))
            .unwrap_or_else(|_| Err(reception.peers.basics.health.blame(name)))?;
        Ok(self.0.entry(number).or_insert((named.name.clone(), service)).clone())
    }
}

/// The consumer's way to one service.
pub(super) struct RemoteService {
    link: Link,
    number: u64,
    name: Arc<str>,
}

impl RemoteService {
    pub fn new(link: &Link, name: &Arc<str>) -> Self {
        Self { link: link.clone(), number: link.next_number(), name: name.clone() }
    }
}

#[async_trait]
impl Caller for RemoteService {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let query = Query::Transport { service: self.number, name: self.name.to_string(), request };
        match self.link.query(query).await {
            Ok(Reply::Transport(answer)) => answer,
            Ok(_) => Err(TransportError::Failed(super::out_of_turn(&self.link).to_string())),
            Err(error) => Err(TransportError::Failed(error.to_string())),
        }
    }
}

impl Drop for RemoteService {
    fn drop(&mut self) {
        self.link.send(Message::CloseService(self.number));
    }
}
