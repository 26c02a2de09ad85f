//! A rank's part in the tiers: it carries out orders between its arena and the disk or a peer.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use kvferry_engine::layout::Layout;
use kvferry_engine::memory::Cache;
use kvferry_engine::{Call, Desk, Engine, Error, ErrorKind, Pull, Role};
use tokio::sync::{OnceCell, mpsc};

use super::background::{Background, blocking, logging_a_panic};
use super::events::{Awaited, Watched};
use super::orders::{Envelope, Order, Outcome};
use super::tenure::Tenure;
use crate::offload::arena::Arena;
use crate::offload::disk::{Faults, Pieces};
use crate::offload::peers::{decode, encode};
use crate::offload::settings::Settings;
use crate::step::foreign_message;

pub(in crate::offload) struct Porter {
    /// It only takes calls, so a store that no peer ever asks starts no transport.
    reception: Engine,
    hands: Arc<Hands>,
    _background: Background,
}

struct Hands {
    settings: Settings,
    role: Role,
    arena: Arc<Arena>,
    pieces: Option<Pieces>,
    sharing: OnceLock<Arc<Watched>>,
    tenure: Tenure,
}

impl Porter {
    pub fn start(
        settings: &Settings,
        role: Role,
        arena: &Arc<Arena>,
        password: u128,
    ) -> Result<Self, Error> {
        let (desk, background) = (Desk::default(), Background::start("kvferry-porter")?);
        let calls = desk.attend().expect("the desk is new");
        let reception =
            settings.builder(Role::Scheduler { ranks: 1 }).beside().desk(desk).start()?;
        let ranks = if let Role::Rank { ranks, .. } = role { ranks } else { 1 };
        let pieces = settings
            .disk
            .as_ref()
            .map(|disk| Pieces::new(disk, arena.clone(), ranks))
            .transpose()?;
        let (settings, arena, sharing) = (settings.clone(), arena.clone(), OnceLock::new());
        let tenure = Tenure::default();
        let hands = Arc::new(Hands { settings, role, arena, pieces, sharing, tenure });
        background.spawn(hands.clone().take_orders(calls, password));
        Ok(Self { reception, hands, _background: background })
    }

    pub fn desk(&self) -> SocketAddr {
        self.reception.inner_address()
    }

    pub fn lets_save(&self, scheduler: u128) -> bool {
        self.hands.tenure.lets_save(scheduler)
    }

    /// The engine that moves blocks to and from peers, once there is one.
    pub fn engine(&self) -> Option<&Engine> {
        self.hands.sharing.get().map(|watched| &watched.engine)
    }
}

impl Hands {
    async fn take_orders(self: Arc<Self>, mut calls: mpsc::UnboundedReceiver<Call>, ours: u128) {
        let mut outcomes = BTreeMap::<u64, Arc<OnceCell<Outcome>>>::new();
        let mut answered = 0;
        while let Some(Call { question, answer }) = calls.recv().await {
            let envelope = decode(&question).ok().filter(|it: &Envelope| it.password == ours);
            let Some(Envelope { scheduler, number, floor, order, .. }) = envelope else {
                let refusal =
                    "this is a rank of an offload store; a peer's address is its `listen`";
                let _ = answer.send(Err(Error::new(ErrorKind::Untrusted, refusal)));
                continue;
            };
            // A copy from a link that has since broken may come after its slots were reused.
            if !self.tenure.lets_order(scheduler) || number < answered {
                let refusal =
                    Error::invalid("the rank's disk and peers are an earlier scheduler's");
                let _ = answer.send(Ok(encode(&Outcome::Err(refusal))));
                continue;
            }
            answered = answered.max(floor);
            outcomes = outcomes.split_off(&answered);
            let (hands, outcome) = (self.clone(), outcomes.entry(number).or_default().clone());
            tokio::spawn(async move {
                let outcome = outcome.get_or_init(|| logging_a_panic(hands.carry_out(order))).await;
                let _ = answer.send(Ok(encode(outcome)));
            });
        }
    }

    async fn carry_out(self: Arc<Self>, order: Order) -> Outcome {
        let pieces = || self.pieces.as_ref().ok_or_else(foreign_message);
        match order {
            Order::Write(stretches) => return Ok(pieces()?.write(stretches).await),
            Order::Read(reads) => return Ok(pieces()?.read(reads).await),
            // Another rank failed at the last attempt.
            Order::Share { .. } if self.sharing.get().is_some() => {}
            Order::Share { scheduler, layout } => {
                let hands = self.clone();
                let engine = blocking(move || hands.start_engine(scheduler, layout)).await?;
                tokio::spawn(self.sharing.get_or_init(|| Watched::new(engine)).clone().watch());
            }
            Order::Pull { claim, wanted } => {
                let watched = self.sharing.get().ok_or_else(foreign_message)?;
                let pull = watched.engine.pull(Pull::new(&claim, wanted))?;
                watched.end_of(Awaited::Pull(pull)).await?;
            }
        }
        Ok(Faults::new())
    }

    fn start_engine(&self, scheduler: SocketAddr, layout: Layout) -> Result<Engine, Error> {
        let mut settings = self.settings.clone();
        settings.engine.scheduler = Some(scheduler.to_string());
        let engine = settings.builder(self.role).start()?;
        engine.register(Cache::new(layout, vec![self.arena.target().clone()])?)?;
        Ok(engine)
    }
}
