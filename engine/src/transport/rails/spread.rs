//! The connection that cuts each read into parts, and repeats those that fail.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::AbortHandle;
use tokio::time::{Instant, interval_at, timeout_at};

use super::Fabric;
use super::bond::{Bond, Turn};
use super::dealing::Need;
use crate::transfer::{ChunkSize, Chunks, Ends, Transfer};
use crate::transport::{Connection, Producer, Read, TransportError, async_trait};

/// Parts are made of units. A slow rail cannot be given less than one, and each costs a little.
const LEAST_UNIT_BYTES: u64 = 128 << 10;
const UNITS_PER_READ: u64 = 512;
/// These bound the memory of a part of tiny pieces, and the time to cut it.
const PAGES_PER_UNIT: u64 = 4 << 10;
const UNITS_PER_PART: usize = 64;
const SILENCE_CHECKS: u32 = 4;

pub(super) struct Spread {
    bond: Arc<Bond>,
    region_lens: Ends<Vec<u64>>,
    cards: usize,
    dialler: AbortHandle,
}

/// Bytes that no rail has.
struct Backlog {
    units: Chunks<Arc<Transfer>>,
    /// How often they have been lost.
    losses: usize,
}

impl Spread {
    pub async fn open(
        bond: Arc<Bond>,
        producer: &Producer,
        fabric: Arc<dyn Fabric>,
    ) -> Result<Self, TransportError> {
        let source = producer.regions.iter().map(|region| region.len).collect();
        let region_lens = Ends { source, target: fabric.target_lens() };
        let (mut changes, dialling) = (bond.changes(), bond.clone());
        let dialler = tokio::spawn(async move { dialling.keep_connected(&*fabric).await });
        let this = Self { cards: bond.cards(), bond, region_lens, dialler: dialler.abort_handle() };
        while this.bond.up().is_none() {
            this.bond.check_hope()?;
            match producer.deadline {
                Some(deadline) => {
                    let change = timeout_at(deadline.into(), changes.changed()).await;
                    drop(change.map_err(|_| this.bond.why_none_is_up())?);
                }
                None => drop(changes.changed().await),
            }
        }
        Ok(this)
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
        let backlog =
            |transfer, losses| Backlog { units: Chunks::new(transfer, |it| it, size), losses };

        let (mut backlogs, mut parts) = (vec![backlog(transfer, 0)], FuturesUnordered::new());
        let (mut changes, pause) = (bond.changes(), bond.patience() / SILENCE_CHECKS);
        let mut checks = interval_at(Instant::now() + pause, pause);
        loop {
            backlogs.retain(|backlog| !backlog.units.is_done());
            if let Some(Backlog { units, losses }) = backlogs.last_mut() {
                let need = Need { bytes: left_bytes, unit_bytes, is_waiting: parts.is_empty() };
                let mut part = Transfer::default();
                let turn = bond.deal(need, |most_bytes| {
                    let count = (most_bytes / unit_bytes).clamp(1, UNITS_PER_PART as u64);
                    part.batches.extend(units.take(count as usize).flat_map(|unit| unit.batches));
                    part.bytes()
                });
                if let Some(turn) = turn {
                    left_bytes -= part.bytes();
                    parts.push(read_part(&read, turn, part, *losses));
                    continue;
                } else if parts.is_empty() {
                    bond.check_hope()?;
                }
            } else if parts.is_empty() {
                return Ok(());
            }
            tokio::select! {
                Some((outcome, part, losses)) = parts.next() => match outcome {
                    Ok(()) => {}
                    // What fails on every card is at fault itself.
                    Err(error) if error == TransportError::GrantEnded || losses >= self.cards => {
                        return Err(error);
                    }
                    Err(_) => {
                        left_bytes += part.bytes();
                        backlogs.push(backlog(part, losses + 1));
                    }
                },
                _ = changes.changed() => {}
                _ = checks.tick() => bond.drop_silent_rails(),
            }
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
    losses: usize,
) -> (Result<(), TransportError>, Arc<Transfer>, usize) {
    let (part, mut fence) = whole.part(transfer);
    let transfer = part.shared_transfer();
    let outcome = turn.read(part).await;
    fence.wait().await;
    (outcome, transfer, losses)
}

impl Drop for Spread {
    fn drop(&mut self) {
        self.dialler.abort();
    }
}
