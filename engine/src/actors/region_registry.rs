//! The actor that owns the registered cache, and lets go of it only when nothing touches it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::timeout;

use super::supervision::Behaviour;
use super::{Mailbox, NotificationLedger, PlanCaches, ReplyTo};
use crate::error::{Error, ErrorKind};
use crate::memory::Cache;
use crate::peer::Peers;
use crate::protocol::supervised::Supervised;
use crate::protocol::{Effects, ledger};
use crate::shared::Basics;
use crate::shared::grants::GrantTable;
use crate::shared::janitor::Janitor;
use crate::shared::transports::{CacheSlot, Registered};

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
    /// Waits for the users of every cache whose deregistration has failed. None is registered.
    AwaitFormerUsers(ReplyTo<Result<(), Error>>),
}

pub(crate) struct RegistryHandles {
    pub basics: Arc<Basics>,
    pub cache: Arc<CacheSlot>,
    pub grants: Arc<GrantTable>,
    pub peers: Arc<Peers>,
    pub janitor: Arc<Janitor>,
    pub ledger: Mailbox<NotificationLedger>,
    pub synced_generation: watch::Receiver<u64>,
    pub plan_caches: Arc<PlanCaches>,
}

/// It has no machine: each input is its own effect.
pub(crate) struct RegionRegistry {
    handles: Arc<RegistryHandles>,
    to_do: Effects<RegistryInput>,
    /// By generation: the last cache, and each earlier one that may still have users.
    tenancies: BTreeMap<u64, SharedTenancy>,
}

impl RegionRegistry {
    pub fn start(handles: RegistryHandles) -> Mailbox<Self> {
        Mailbox::start(&handles.basics.clone(), move |_| Self {
            handles: Arc::new(handles),
            to_do: Effects::new(),
            tenancies: BTreeMap::new(),
        })
    }
}

impl Behaviour for RegionRegistry {
    const NAME: &'static str = "region_registry";
}

impl Supervised for RegionRegistry {
    type Input = RegistryInput;
    type Effect = RegistryInput;

    fn decide(&mut self, input: RegistryInput) {
        self.to_do.push_back(input);
    }

    fn effects(&mut self) -> &mut Effects<RegistryInput> {
        &mut self.to_do
    }

    fn carry_out(&mut self, input: RegistryInput) -> Option<RegistryInput> {
        let RegistryHandles { basics, cache, grants, ledger, plan_caches, .. } = &*self.handles;
        let last =
            self.tenancies.last_key_value().map(|(generation, it)| (*generation, it.clone()));
        match (input, last) {
            (RegistryInput::Register(registered, tenancy, reply), _) => {
                let _ = reply.send(basics.health.check().map(|()| {
                    self.tenancies
                        .retain(|_, it| !it.try_lock().is_ok_and(|it| it.cache.is_none()));
                    self.tenancies.insert(registered.generation, tenancy);
                    ledger.post(ledger::Input::Registered(registered.card.layout.clone()).into());
                    cache.set(Some(registered));
                }));
            }
            (RegistryInput::Deregister(_, reply), None) => _ = reply.send(Ok(())),
            (RegistryInput::Deregister(error, reply), Some((generation, tenancy))) => {
                // Calls that saw the cache have posted their work by now, so what follows ends it.
                cache.set(None);
                grants.close_all();
                ledger.post(ledger::Input::Deregistered(generation + 1).into());
                plan_caches.reset(&error);
                let handles = self.handles.clone();
                basics.spawn(async move {
                    let _ = reply.send(handles.let_go(generation + 1, &tenancy).await);
                });
            }
            (RegistryInput::AwaitFormerUsers(reply), _) => {
                let (handles, tenancies) = (self.handles.clone(), self.tenancies.clone());
                basics.spawn(async move {
                    let waits = tenancies.values().map(|tenancy| async {
                        handles.await_users(&mut *tenancy.lock().await).await
                    });
                    let _ = reply.send(try_join_all(waits).await.map(drop));
                });
            }
        }
        None
    }

    fn recover(&mut self) {}
}

impl RegistryHandles {
    async fn let_go(&self, next_generation: u64, tenancy: &SharedTenancy) -> Result<(), Error> {
        let Basics { config, health, .. } = &*self.basics;
        // Held throughout, so that a repeat of this finds all done, and spares the next cache.
        let mut tenancy = tenancy.lock().await;
        if tenancy.cache.is_none() {
            return Ok(());
        }
        // Once the ledger has spoken, its holds' readers have been told why they end.
        let mut synced = self.synced_generation.clone();
        tokio::select! {
            biased;
            _ = timeout(config.peer_timeout, synced.wait_for(|it| *it >= next_generation)) => {}
            _ = health.halted() => {}
        }
        // Peers' plans and keys go with their links.
        self.peers.close_inbound();
        self.grants.drain_all().await?;
        self.await_users(&mut tenancy).await
    }

    async fn await_users(&self, tenancy: &mut Tenancy) -> Result<(), Error> {
        let Basics { config, health, .. } = &*self.basics;
        if tenancy.cache.is_none() {
            return Ok(());
        }
        if timeout(config.fence_timeout, tenancy.out_of_use.recv()).await.is_err() {
            // A read or a copy that never stopped has failed the engine by now. A peer cannot.
            health.check()?;
            let message = format!(
                "a transport still has the cache after {:?}, as when a frozen peer has it mapped; \
                 kvferry keeps its owner until then, so do not free it any other way",
                config.fence_timeout
            );
            return Err(Error::new(ErrorKind::Transport, message));
        }
        self.janitor.dispose(tenancy.cache.take());
        self.janitor.catch_up().await;
        Ok(())
    }
}
