//! A prefill that computes nothing, and advances its offer at the pace of one that does.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::layout::{BlockId, Layout};
use crate::{Advance, Engine, Error, Ticket};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Prefill {
    pub chunks: u32,
    pub duration: Duration,
    /// Whether each layer of a chunk is an advance of its own.
    pub by_layers: bool,
}

impl Prefill {
    /// Returns when it made its last advance.
    pub(super) fn play(
        self,
        engine: &Engine,
        layout: &Layout,
        ticket: &Ticket,
        tables: &[Vec<BlockId>],
    ) -> Result<SystemTime, Error> {
        let layers = layout.groups.iter().flat_map(|group| &group.parts).map(|part| &part.name);
        let steps = if self.by_layers { layers.map(Some).collect() } else { vec![None] };
        let pause = self.duration / (self.chunks * steps.len() as u32).max(1);
        let (mut due, mut advanced_at) = (Instant::now(), SystemTime::now());
        for chunk in 1..=self.chunks {
            let tokens = u64::from(ticket.tokens()) * u64::from(chunk) / u64::from(self.chunks);
            let mut tables = tables.to_vec();
            for layer in &steps {
                let advance = Advance::new(tokens as u32, std::mem::take(&mut tables));
                due += pause;
                thread::sleep(due.saturating_duration_since(Instant::now()));
                advanced_at = SystemTime::now();
                engine
                    .advance(ticket, layer.iter().fold(advance, |it, name| it.layers([*name])))?;
            }
        }
        Ok(advanced_at)
    }
}
