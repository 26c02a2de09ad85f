//! The connection that cuts each read into parts, and repeats those that fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::AbortHandle;
use tokio::time::timeout_at;

use super::Fabric;
use super::bond::Bond;
use super::dealing::Need;
use super::turn::{Landing, Turn};
use crate::transfer::{ChunkSize, Chunks, Ends, Transfer};
use crate::transport::{Connection, Producer, Read, TransportError, async_trait};

/// Parts are made of units. A slow rail cannot be given less than one, and each costs a little.
const LEAST_UNIT_BYTES: u64 = 128 << 10;
const UNITS_PER_READ: u64 = 512;
/// These bound the memory of a part of tiny pieces, and the time to cut it.
const PAGES_PER_UNIT: u64 = 4 << 10;
const UNITS_PER_PART: usize = 64;

/// A connection over the rails to one producer. It dials them for as long as it lives.
pub struct Spread {
    bond: Arc<Bond>,
    region_lens: Ends<Vec<u64>>,
    cards: usize,
    dialler: AbortHandle,
}

/// What has happened to some bytes so far.
#[derive(Clone, Copy, Default)]
struct History {
    losses: usize,
    recalls: u32,
    recalled_from: Option<usize>,
}

impl Spread {
    pub(super) fn new(bond: Arc<Bond>, producer: &Producer, fabric: Arc<dyn Fabric>) -> Self {
        let source = producer.regions.iter().map(|region| region.len).collect();
        let (region_lens, dialling) = (Ends { source, target: fabric.target_lens() }, bond.clone());
        let dialler = tokio::spawn(async move { dialling.keep_connected(&*fabric).await });
        Self { cards: bond.cards(), bond, region_lens, dialler: dialler.abort_handle() }
    }

    /// Whether some rail is up.
    pub fn is_up(&self) -> bool {
        self.bond.up().is_some()
    }

    /// Waits until one is.
    ///
    /// # Errors
    /// Every pair has failed, or `deadline` has passed. Says why for each of this node's cards.
    pub async fn wait_until_up(&self, deadline: Option<Instant>) -> Result<(), TransportError> {
        let mut changes = self.bond.changes();
        let waiting = async {
            while !self.is_up() {
                self.bond.check_hope()?;
                let _ = changes.changed().await;
            }
            Ok(())
        };
        let Some(deadline) = deadline else { return waiting.await };
        timeout_at(deadline.into(), waiting).await.map_err(|_| self.bond.why_none_is_up())?
    }
}

#[async_trait]
impl Connection for Spread {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let (Self { bond, region_lens, .. }, transfer) = (self, read.shared_transfer());
        let checked = transfer.check_bounds(&region_lens.source, &region_lens.target).await;
        checked.map_err(TransportError::failed)?;
        let mut left_bytes = transfer.bytes();
        let unit_bytes = LEAST_UNIT_BYTES.max(left_bytes / UNITS_PER_READ);
        let size = ChunkSize { bytes: unit_bytes, pages: PAGES_PER_UNIT, ..ChunkSize::ANY };
        let units_of = |transfer: Arc<Transfer>| Chunks::new(transfer, |it| it, size);

        // The bytes that no rail has.
        let mut backlogs = vec![(units_of(transfer), History::default())];
        let (is_all_dealt, mut changes) = (AtomicBool::new(false), bond.changes());
        let mut parts = FuturesUnordered::new();
        loop {
            backlogs.retain(|(units, _)| !units.is_done());
            is_all_dealt.store(backlogs.is_empty(), Ordering::Relaxed);
            if let Some((units, history)) = backlogs.last_mut() {
                let (is_waiting, shuns) = (parts.is_empty(), history.recalled_from);
                let need = Need { bytes: left_bytes, unit_bytes, is_waiting, shuns };
                let mut part = Transfer::default();
                let turn = Turn::take(bond, need, |most_bytes| {
                    let count = (most_bytes / unit_bytes).clamp(1, UNITS_PER_PART as u64);
                    part.batches.extend(units.take(count as usize).flat_map(|unit| unit.batches));
                    part.bytes()
                });
                if let Some(turn) = turn {
                    left_bytes -= part.bytes();
                    parts.push(read_part(&read, turn, part, *history, &is_all_dealt));
                    continue;
                } else if is_waiting {
                    bond.check_hope()?;
                }
            } else if parts.is_empty() {
                return Ok(());
            }
            let (landing, part, past) = tokio::select! {
                Some(landed) = parts.next() => landed,
                _ = changes.changed() => continue,
            };
            let history = match landing {
                Landing::Delivered => continue,
                Landing::Recalled(rail) => {
                    History { recalls: past.recalls + 1, recalled_from: Some(rail), ..past }
                }
                Landing::Lost(_) if past.losses < self.cards => {
                    History { losses: past.losses + 1, ..past }
                }
                // What has been lost on every card is at fault itself.
                Landing::Lost(error) | Landing::Refused(error) => return Err(error),
            };
            left_bytes += part.bytes();
            backlogs.push((units_of(part), history));
        }
    }

    fn path(&self) -> Option<String> {
        let (count, one) = self.bond.up()?;
        let rails = format!("{count} rail{}", if count == 1 { "" } else { "s" });
        Some(one.path().map_or_else(|| rails.clone(), |path| format!("{path}, {rails}")))
    }
}

/// Returns only once nothing can write the part any more, so that it may be repeated.
async fn read_part(
    whole: &Read,
    turn: Turn<'_>,
    transfer: Transfer,
    history: History,
    is_all_dealt: &AtomicBool,
) -> (Landing, Arc<Transfer>, History) {
    let (part, mut fence) = whole.part(transfer);
    let transfer = part.shared_transfer();
    let recalls = || is_all_dealt.load(Ordering::Relaxed).then_some(history.recalls);
    let landing = turn.read(part, &fence, recalls).await;
    fence.wait().await;
    (landing, transfer, history)
}

impl Drop for Spread {
    fn drop(&mut self) {
        self.dialler.abort();
    }
}
