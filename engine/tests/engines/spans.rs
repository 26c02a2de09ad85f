//! Each hold and each pull has a tracing span.

use std::io::Write;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::rig::{Rig, eventually, released};

#[derive(Clone, Default)]
struct Log(Arc<Mutex<String>>);

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        // The subscriber is the whole process's, so it hears other tests too.
        let text = String::from_utf8_lossy(line);
        self.0.lock().extend(text.contains("traced").then_some(text));
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_hold_and_a_pull_end_inside_their_spans_which_are_children_of_the_hosts() {
    let log = Log::default();
    let writer = log.clone();
    let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_target(false);
    logger.with_span_events(FmtSpan::CLOSE).with_writer(move || writer.clone()).init();

    let (producer, consumer) = Rig::new().pair();
    let load = || consumer.load(&producer.hold(&[1], 7), &[2]);
    tracing::info_span!("traced").in_scope(load).unwrap();
    released(&producer);

    let hold = r#"traced:hold{request="prefill-7"}"#;
    let pull = &format!(r#"traced:pull{{request="decode" producer={}}}"#, producer.address());
    for (span, record) in [(hold, "released"), (hold, "close"), (pull, "pulled"), (pull, "close")] {
        let line = format!("{span}: {record}");
        eventually(&line, || log.0.lock().contains(&line));
    }
}
