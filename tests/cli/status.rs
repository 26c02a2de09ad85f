//! Seeing inside a running engine: `kvferry status` and the Prometheus endpoint.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use kvferry::model::{Arrangement, Deployment, Model, wanted};
use kvferry::{Config, Digest, Offer, Pull, Role};

use crate::command::{Files, Listener, Outcome, SHORT, assert_mentions, eventually, kvferry};

#[test]
fn status_says_why_blocks_are_held_and_escapes_what_clients_wrote() {
    let model = Model::load("qwen3-0.6b", None).unwrap();
    let cache = Deployment::new(&model, Arrangement::default()).unwrap().allocate(0, 4).unwrap();
    let config = Config::default();
    let scheduler = config.start(Role::Scheduler { ranks: 1 }).unwrap();
    let address = scheduler.address().to_string();
    let mut joining = config.clone();
    joining.engine.scheduler = Some(address.clone());
    let rank = joining.start(Role::Rank { rank: 0, ranks: 1 }).unwrap();
    rank.register(cache).unwrap();
    let status = || kvferry(&["status", &address, "--json"]).json();
    eventually("the rank joined", || status()["ranks"].get(0).map(drop));

    let (digest, hour) = (Digest::of(b"prompt"), std::time::Duration::from_secs(3600));
    let offer = |id, block| Offer::new(id, 9, digest, vec![vec![block]]).lease(hour);
    scheduler.offer(offer("forgotten\x1b[2J\n", 0)).unwrap();
    let ticket = scheduler.offer(offer("queued", 1)).unwrap();
    let consumer = config.start(Role::Solo).unwrap();
    consumer.claim("queued", &ticket, digest).unwrap();

    let json =
        eventually("the claim shows", || Some(status()).filter(|s| s["holds"][1]["claims"] == 1));
    assert_eq!((&json["hold_count"], &json["holds"][0]["tokens"]), (&2.into(), &9.into()));
    let text = kvferry(&["status", &address]).succeeds();
    let line = |id| text.lines().find(|line| line.contains(id)).unwrap();
    assert_mentions(line("forgotten"), &[r"forgotten\u{1b}[2J\n", "no consumer has claimed it"]);
    assert!(line("queued").ends_with("  claimed"), "{text}");
    assert_mentions(&text, &["scheduler of 1 rank: 2 holds", "rank 0 of 1", "inbound"]);
}

#[test]
fn neither_form_of_status_prints_a_control_direction_or_separator_character() {
    let marks = "\x07\x7f\u{85}\u{9b}\u{61c}\u{200f}\u{2028}\u{2029}\u{202e}\u{2067}";
    let scheduler = Config::default().start(Role::Scheduler { ranks: 1 }).unwrap();
    let hour = std::time::Duration::from_secs(3600);
    for mark in marks.chars() {
        let offer = Offer::new(format!("id{mark}"), 9, Digest::of(b"prompt"), vec![vec![0]]);
        scheduler.offer(offer.lease(hour)).unwrap();
    }
    let address = scheduler.address().to_string();
    let text = kvferry(&["status", &address]).succeeds();
    let json = kvferry(&["status", &address, "--json"]).succeeds();
    let parsed: serde_json::Value = serde_json::from_str(&json).unwrap();
    for (index, mark) in marks.chars().enumerate() {
        assert!(!text.contains(mark) && !json.contains(mark), "{mark:?} is raw");
        assert_mentions(&text, &[&format!("id{}", mark.escape_unicode())]);
        assert_eq!(parsed["holds"][index]["request"], format!("id{mark}"));
    }
}

#[test]
fn status_lists_a_pull_that_waits_with_its_stage() {
    let model = Model::load("qwen3-0.6b", None).unwrap();
    let cache = Deployment::new(&model, Arrangement::default()).unwrap().allocate(0, 4).unwrap();
    let config: Config = "peer_timeout = '1h'".parse().unwrap();
    let rankless = config.start(Role::Scheduler { ranks: 1 }).unwrap();
    let consumer = config.start(Role::Solo).unwrap();
    consumer.register(cache).unwrap();
    let (digest, tables) = (Digest::of(b"prompt"), vec![vec![0]]);
    let ticket = rankless.offer(Offer::new("prefill", 9, digest, tables.clone())).unwrap();
    let claim = consumer.claim("stuck", &ticket, digest).unwrap();
    consumer.pull(Pull::new(&claim, wanted(&tables, 0..9))).unwrap();

    let address = consumer.address().to_string();
    let pull = kvferry(&["status", &address, "--json"]).json()["pulls"][0].take();
    assert!(pull["stage"] == "connecting" && pull["age"].is_f64(), "{pull}");
    let text = kvferry(&["status", &address]).succeeds();
    let line = text.lines().find(|line| line.contains("stuck")).unwrap();
    assert_mentions(line, &[&rankless.address().to_string(), "connecting"]);
}

#[test]
fn a_port_where_no_engine_answers_is_named() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = port.local_addr().unwrap().to_string();
    let hang_up = std::thread::spawn(move || port.accept().map(|(stream, _)| (drop(stream), port)));
    assert_mentions(&kvferry(&["status", &address]).fails(), &[&address]);
    hang_up.join().unwrap().unwrap();
    assert_mentions(&kvferry(&["status", "no-port"]).is_refused(), &["no-port"]);
}

fn get(address: &str, path: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn prometheus_sees_the_releases_of_real_handoffs() {
    // Below the ports that the kernel hands out, so that no other test can take it meanwhile.
    let ports = (20_000 + std::process::id() % 10_000..).map(|port| format!("127.0.0.1:{port}"));
    let address = ports.take(1000).find(|address| TcpListener::bind(address).is_ok()).unwrap();
    let files = Files::new();
    let config = files.write("kvferry.toml", format!("metrics_listen = '{address}'"));
    let listener = Listener::start(&[&SHORT[..], &["--config", &config]].concat());

    let _silent_client = TcpStream::connect(&address).unwrap();
    kvferry(&["bench", "--connect", &listener.address, "--rounds=3"]).args(SHORT).succeeds();
    let page = get(&address, "/metrics");
    assert_mentions(&page, &["200 OK", "\nkvferry_releases_total{cause=\"read\"} 5\n"]);
    assert_mentions(&get(&address, "/"), &["404"]);

    let mut second = kvferry(&["bench", "--listen", "127.0.0.1:0", "--config", &config]);
    assert_mentions(&second.args(SHORT).is_refused(), &["metrics_listen", &address]);
}
