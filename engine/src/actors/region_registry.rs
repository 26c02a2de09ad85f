//! The actor that owns the registered cache, and lets go of it only when nothing touches it.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;

use super::supervision::Behaviour;
use super::{Mailbox, ReplyTo};
use crate::memory::Cache;
use crate::protocol::ledger;
use crate::runtime::Runtime;
use crate::runtime::transports::Registered;
use crate::{Error, ErrorKind};

/// What the host has lent for one registration.
pub(crate) struct Tenancy {
    /// Outlives every user's clone, so that none of them runs the host's destructors.
    cache: Option<Cache>,
    /// Closes when the last user has gone.
    out_of_use: mpsc::Receiver<()>,
}

type SharedTenancy = Arc<Mutex<Tenancy>>;

impl Tenancy {
    pub fn new(cache: Cache, out_of_use: mpsc::Receiver<()>) -> SharedTenancy {
        Arc::new(Mutex::new(Self { cache: Some(cache), out_of_use }))
    }
}

#[derive(Clone)]
pub(crate) enum RegistryInput {
    Register(Arc<Registered>, SharedTenancy, ReplyTo<Result<(), Error>>),
    /// Pulls in flight fail with this error.
    Deregister(Error, ReplyTo<Result<(), Error>>),
}

pub(crate) struct RegionRegistry {
    runtime: Arc<Runtime>,
    /// The last cache's generation and users. They outlast its deregistration, so that a second
    /// request to deregister waits as the first does.
    last: Option<(u64, SharedTenancy)>,
}

impl Behaviour for RegionRegistry {
    const NAME: &'static str = "region_registry";
    type Args = ();
    type Input = RegistryInput;

    fn new(runtime: Arc<Runtime>, (): ()) -> Self {
        Self { runtime, last: None }
    }

    fn handle(&mut self, input: RegistryInput, _: &Mailbox<Self>) {
        let Runtime { setup, actors, published, .. } = &*self.runtime;
        match input {
            RegistryInput::Register(cache, tenancy, reply) => {
                let _ = reply.send(setup.health.check().map(|()| {
                    self.last = Some((cache.generation, tenancy));
                    actors.ledger.post(ledger::Input::Registered(cache.card.layout.clone()).into());
                    *published.cache.write() = Some(cache);
                }));
            }
            RegistryInput::Deregister(error, reply) => {
                let Some((generation, tenancy)) = self.last.clone() else {
                    return drop(reply.send(Ok(())));
                };
                // Calls that saw the cache have posted their work by now, so what follows ends it.
                published.cache.write().take();
                published.grants.close_all();
                actors.ledger.post(ledger::Input::Deregistered(generation + 1).into());
                actors.plan_caches.reset(&error);
                let runtime = self.runtime.clone();
                self.runtime.spawn(async move {
                    let _ = reply.send(let_go(&runtime, generation + 1, &tenancy).await);
                });
            }
        }
    }
}

async fn let_go(
    runtime: &Runtime,
    next_generation: u64,
    tenancy: &SharedTenancy,
) -> Result<(), Error> {
    let (config, health) = (runtime.config(), &runtime.setup.health);
    // Once the ledger has spoken, its holds' readers have been told why they end.
    let mut synced = runtime.published.synced_generation.subscribe();
    tokio::select! {
        biased;
        _ = timeout(config.peer_timeout, synced.wait_for(|it| *it >= next_generation)) => {}
        _ = health.halted() => {}
    }
    // Peers' plans and keys go with their links.
    runtime.close_inbound_links();
    runtime.published.grants.drain_all().await?;
    let unused = async {
        let mut tenancy = tenancy.lock().await;
        tenancy.out_of_use.recv().await;
        runtime.janitor.dispose(tenancy.cache.take());
    };
    if timeout(config.fence_timeout, unused).await.is_err() {
        // A read or a copy that never stopped has failed the engine by now. A peer cannot.
        health.check()?;
        let message = format!(
            "a transport still has the cache after {:?}, as when a frozen peer has it mapped; \
             kvferry keeps its owner until then, so do not free it any other way",
            config.fence_timeout
        );
        return Err(Error::new(ErrorKind::Transport, message));
    }
    runtime.janitor.catch_up().await;
    Ok(())
}
