//! A cache and the ports that may carry it. It is pinned for a far one only when that is needed.

use std::sync::Arc;

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{Context, TransportError};
use parking_lot::Mutex;

use crate::card::{Card, Setup};
use crate::locality::Ranked;
use crate::sys::Access;
use crate::wire::{CUSTOMARY_PORT, Memory};

pub(crate) struct Registered {
    /// The nearest first.
    pub ports: Vec<Ranked>,
    setup: Arc<Setup>,
    context: Context,
    cache: Pins,
    beacon: Pins,
}

/// Some memory, and its registration with each port.
struct Pins {
    regions: Vec<Region>,
    access: Access,
    cards: Vec<Mutex<Option<Arc<Card>>>>,
}

impl Registered {
    /// Pins `regions` for the nearest of `ports`, of which there is at least one.
    pub fn new(
        setup: &Arc<Setup>,
        ports: Vec<Ranked>,
        regions: &[Region],
        access: Access,
        context: &Context,
    ) -> Result<Self, TransportError> {
        let (mut usable, mut cards) = (Vec::new(), Vec::new());
        for ranked in ports {
            let pin = || Card::new(setup, ranked.port.clone(), regions, access).map(Arc::new);
            match (ranked.distance == 0).then(pin).transpose() {
                Ok(card) => {
                    usable.push(ranked);
                    cards.push(Mutex::new(card));
                }
                Err(error) if usable.is_empty() => return Err(error),
                Err(error) if context.may_fall_back(&format!("a card is left out: {error}")) => {}
                Err(error) => {
                    return Err(TransportError::Unusable(format!(
                        "{error}; `device` or `allow_fallback` would leave that card out"
                    )));
                }
            }
        }
        let beacon = Pins {
            regions: vec![Region::allocate(Memory::BEACON_BYTES).map_err(TransportError::failed)?],
            access: Access::RemoteRead,
            cards: usable.iter().map(|_| Mutex::default()).collect(),
        };
        let cache = Pins { regions: regions.to_vec(), access, cards };
        Ok(Self { ports: usable, setup: setup.clone(), context: context.clone(), cache, beacon })
    }

    pub fn region_lens(&self) -> Vec<u64> {
        Region::lens(&self.cache.regions)
    }

    pub fn access(&self) -> Access {
        self.cache.access
    }

    /// Where the port of this id is in `ports`, if the id is a listed one.
    pub fn index(&self, id: u8) -> usize {
        match id {
            CUSTOMARY_PORT => self.ports.iter().position(|it| it.is_customary).unwrap_or(0),
            id => id.into(),
        }
    }

    /// As [`card`](Self::card), at a consumer's wish. To pin the cache once more is a fallback here too.
    pub fn card_for_peer(&self, port: u8, memory: Memory) -> Result<Arc<Card>, TransportError> {
        let pin = self.cache.cards.get(usize::from(port));
        if matches!(memory, Memory::Cache) && pin.is_some_and(|card| card.lock().is_none()) {
            let cause =
                format!("serving by a farther card, {}", self.ports[usize::from(port)].port);
            if !self.context.may_fall_back(&cause) {
                return Err(TransportError::Unusable(format!(
                    "the producer's `allow_fallback` forbids {cause}"
                )));
            }
        }
        self.card(port, memory)
    }

    /// Blocks if `memory` has yet to be pinned for that port.
    pub fn card(&self, port: u8, memory: Memory) -> Result<Arc<Card>, TransportError> {
        let pins = match memory {
            Memory::Cache => &self.cache,
            Memory::Beacon => &self.beacon,
        };
        let port = self.index(port);
        let unknown = || crate::wire::malformed("it names a port that was not listed");
        let mut card = pins.cards.get(port).ok_or_else(unknown)?.lock();
        if let Some(card) = &*card {
            return Ok(card.clone());
        }
        let port = self.ports[port].port.clone();
        let new = Card::new(&self.setup, port, &pins.regions, pins.access)?;
        Ok(card.insert(Arc::new(new)).clone())
    }
}
