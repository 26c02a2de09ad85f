//! What Prometheus sees of real handoffs. A process has one recorder, so this test has its own.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use kvferry::model::{Arrangement, Deployment, Model, wanted};
use kvferry::{Config, Digest, Event, Offer, Pull, Role};
use kvferry_engine::telemetry::{DRAINING, HOLDS, OLDEST_HOLD_SECONDS};

const PATIENCE: Duration = Duration::from_secs(60);

fn value(port: u16, series: &str) -> Option<f64> {
    let (mut stream, mut page) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

#[track_caller]
fn await_value(port: u16, series: &str, is_right: impl Fn(f64) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !value(port, series).is_some_and(&is_right) {
        assert!(Instant::now() < deadline, "{series} stayed at {:?}", value(port, series));
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_hold_is_counted_once_while_it_lives_and_its_pull_is_timed() {
    // Below the ports that the kernel hands out, so that nothing takes them meanwhile.
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let port = (19_000..20_000).find(|&port| is_free(port) && is_free(port + 1)).unwrap();
    let mut config: Config = "transports = ['tcp']".parse().unwrap();
    let consumer = config.start(Role::Solo).unwrap();
    config.metrics_listen = Some(format!("127.0.0.1:{port}"));
    let scheduler = config.start(Role::Scheduler { ranks: 1 }).unwrap();
    config.engine.scheduler = Some(scheduler.address().to_string());
    let rank = config.start(Role::Rank { rank: 0, ranks: 1 }).unwrap();
    let model = Model::load("qwen3-0.6b", None).unwrap();
    let deployment = Deployment::new(&model, Arrangement::default()).unwrap();
    for engine in [&rank, &consumer] {
        engine.register(deployment.allocate(0, 4).unwrap()).unwrap();
    }

    // They would each hold a place for ten seconds, and a scrape would wait for them in turn.
    let _silent = [(); 300].map(|()| TcpStream::connect(("127.0.0.1", port)).unwrap());

    let (digest, tables) = (Digest::of(b"prompt"), vec![vec![1]]);
    let offer = Offer::new("request", 16, digest, tables.clone()).lease(10 * PATIENCE);
    let claim = consumer.claim("request", &scheduler.offer(offer).unwrap(), digest).unwrap();
    assert!(matches!(consumer.wait(PATIENCE), Some(Event::Claimed { .. })));
    await_value(port, "kvferry_oldest_hold_seconds", |age| age >= 1.0);
    assert_eq!(value(port, "kvferry_holds"), Some(1.0));
    assert_eq!(value(port, "kvferry_draining"), Some(0.0));
    let gauges = scheduler.gauges().into_iter().map(|gauge| (gauge.name, gauge.value >= 1));
    let expected = [(HOLDS, true), (OLDEST_HOLD_SECONDS, true), (DRAINING, false)];
    assert!(gauges.eq(expected) && rank.gauges().is_empty());

    consumer.pull(Pull::new(&claim, wanted(&tables, 0..16))).unwrap();
    let Some(Event::Pulled { elapsed, .. }) = consumer.wait(PATIENCE) else { panic!("no pull") };
    await_value(port, "kvferry_oldest_hold_seconds", |age| age == 0.0);
    let ranks_port = port + 1;
    for (series, expected) in [
        ("kvferry_holds", 0.0),
        ("kvferry_releases_total{cause=\"read\"}", 1.0),
        ("kvferry_pulled_bytes_total{transport=\"tcp\"}", 16.0 * 114_688.0),
        ("kvferry_pull_seconds_count{transport=\"tcp\"}", 1.0),
        ("kvferry_pull_seconds_sum{transport=\"tcp\"}", elapsed.as_secs_f64()),
        ("kvferry_pull_bytes_bucket{transport=\"tcp\",le=\"1000000\"}", 0.0),
        ("kvferry_pull_bytes_bucket{transport=\"tcp\",le=\"3000000\"}", 1.0),
        ("kvferry_pull_moving_seconds_bucket{transport=\"tcp\",le=\"100\"}", 1.0),
        ("kvferry_pull_waiting_seconds_bucket{transport=\"tcp\",le=\"100\"}", 1.0),
    ] {
        assert_eq!(value(ranks_port, series), Some(expected), "{series}");
    }
    let [moving, waiting] = ["moving", "waiting"].map(|part| {
        value(port, &format!("kvferry_pull_{part}_seconds_sum{{transport=\"tcp\"}}")).unwrap()
    });
    assert!(moving > 0.0 && waiting > 0.0);
    assert!((moving + waiting - elapsed.as_secs_f64()).abs() < 1e-9);

    for draining in [true, false] {
        scheduler.set_draining(draining).unwrap();
        assert_eq!(value(port, "kvferry_draining"), Some(u8::from(draining).into()));
    }
}
