//! Logs and counts each event as it leaves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::course::{ByStage, Stage};
use super::pace::{Paces, Slow};
use crate::config::Limits;
use crate::error::ErrorKind;
use crate::ids::ProducerId;
use crate::telemetry::{self, Telemetry};
use crate::types::{Event, ReleaseCause, Role};

pub(super) struct Recorder {
    telemetry: Arc<Telemetry>,
    /// A rank has only shares of its scheduler's holds, and would count and log each again.
    pub records_holds: bool,
    paces: Mutex<Paces>,
}

/// What a pull's event does not say.
pub(super) struct Timing {
    pub producer: ProducerId,
    pub spent: ByStage<Duration>,
}

impl Recorder {
    pub fn new(role: Role, limits: Limits, telemetry: Arc<Telemetry>) -> Self {
        if role.schedules() {
            metrics::gauge!(telemetry::DRAINING).increment(0);
        }
        Self { telemetry, records_holds: role.schedules(), paces: Paces::new(limits.peers).into() }
    }

    pub fn record_holds(&self, change: f64) {
        if self.records_holds {
            metrics::gauge!(telemetry::HOLDS).increment(change);
        }
    }

    /// Requests' ids and peers' messages are logged as `Debug`, which escapes them.
    pub fn record(&self, event: &Event, timing: Option<Timing>) {
        let telemetry = &self.telemetry;
        match event {
            Event::Released { .. } if !self.records_holds => {}
            Event::Released { request, cause, .. } => {
                self.record_holds(-1.0);
                match cause {
                    ReleaseCause::Expired => tracing::warn!(?request, "a hold's lease ran out"),
                    _ => tracing::debug!(?request, cause = cause.name(), "released"),
                }
                telemetry.count(telemetry::RELEASES, &[("cause", cause.name())]);
            }
            Event::Demanded { request, .. } => tracing::debug!(?request, "demanded"),
            Event::Found { request, .. } => tracing::debug!(?request, "found"),
            Event::Claimed { request, .. } => tracing::debug!(?request, "claimed"),
            Event::ClaimFailed { request, error, .. } => {
                tracing::debug!(?request, error = ?error.to_string(), "a claim failed");
                telemetry.count(telemetry::CLAIM_FAILURES, &[("reason", error.kind().name())]);
            }
            Event::Pulled { request, bytes, transport, elapsed, .. } => {
                tracing::debug!(?request, bytes, transport, ?elapsed, "pulled");
                let Some(timing) = timing else { return };
                telemetry.pulled(transport, *bytes, *elapsed, timing.spent[Stage::Reading]);
                self.judge(request, transport, *bytes, timing);
            }
            Event::Failed { request, error, .. } => {
                match error.kind() {
                    ErrorKind::Cancelled => tracing::debug!(?request, "a pull was cancelled"),
                    _ => tracing::warn!(?request, error = ?error.to_string(), "a pull failed"),
                }
                telemetry.count(telemetry::PULL_FAILURES, &[("reason", error.kind().name())]);
            }
            Event::EngineFailed { .. } => {}
        }
    }

    fn judge(&self, request: &str, transport: &str, bytes: u64, timing: Timing) {
        let Timing { producer, spent } = timing;
        let verdict = self.paces.lock().judge(Instant::now(), producer, bytes, spent);
        let Some(Slow { stage, usual, unlogged }) = verdict else { return };
        if let Some(unlogged) = unlogged {
            tracing::warn!(
                ?request,
                producer = %producer.address,
                stage = stage.name(),
                took = %format_args!("{:.1?}", spent[stage]),
                usual_pull = %format_args!("{usual:.1?}"),
                bytes,
                transport,
                unlogged,
                "a pull was far slower than is usual for its producer"
            );
        }
        self.telemetry.count(telemetry::SLOW_PULLS, &[("stage", stage.name())]);
    }
}
