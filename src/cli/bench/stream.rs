//! Pulls that run beside their prefill, and how much of them is left when that ends.

use std::time::Duration;

use serde::Serialize;

use super::measure::{Measurement, Rounds};
use super::source::Local;
use crate::cli::handoff::{Instance, Prefill};
use crate::cli::output::progress;
use crate::cli::spread::{Spread, millis};

const CHUNKS: u32 = 8;
/// The prefill's length, in unstreamed pulls.
const PULLS_PER_PREFILL: f64 = 2.0;

#[derive(Debug, clap::Args)]
pub struct StreamArgs {
    /// Also pull beside a prefill of eight chunks that takes as long as two pulls, and time what is left at its end
    #[arg(long, conflicts_with_all = ["listen", "connect"])]
    stream: bool,
    /// Stream each layer of a chunk as soon as it is done
    #[arg(long, requires = "stream")]
    by_layers: bool,
}

#[derive(Serialize)]
pub struct Streamed {
    pub chunks: u32,
    pub by_layers: bool,
    pub prefill_ms: f64,
    /// The median time from the last advance to the pull's event.
    pub exposed_ms: f64,
    pub exposed: Spread,
}

impl StreamArgs {
    /// Adds to a measurement of unstreamed pulls, if it was asked to.
    pub fn measure(
        &self,
        source: &mut Local,
        decode: &mut Instance,
        &Rounds { rounds, check_all }: &Rounds,
        whole: &mut Measurement,
    ) -> anyhow::Result<()> {
        if !self.stream {
            return Ok(());
        }
        let duration = Duration::from_secs_f64(PULLS_PER_PREFILL * whole.spread.median_ms / 1e3);
        let prefill = Prefill { chunks: CHUNKS, duration, by_layers: self.by_layers };
        let (bar, mut times) = (progress(rounds.into(), "streaming"), Vec::new());
        // The first warms up.
        for pull in 0..=rounds {
            let to_be_checked = check_all || pull == 0 || pull == rounds;
            let request = source.place(to_be_checked)?;
            let target = decode.place(request.prompt)?;
            let (handoff, exposed) = source.prefill.stream(&request, prefill, decode, &target)?;
            if to_be_checked {
                whole.note_check(decode.check(&target, &handoff)?);
            }
            times.extend((pull > 0).then_some(exposed));
            bar.set_position(pull.into());
        }
        let exposed = Spread::of(times);
        whole.streamed = Some(Streamed {
            chunks: CHUNKS,
            by_layers: self.by_layers,
            prefill_ms: millis(duration),
            exposed_ms: exposed.median_ms,
            exposed,
        });
        Ok(())
    }
}
