//! A whole handoff. Prefill and decode share a process here; between hosts, only the ticket's text
//! has to travel.

use std::time::Duration;

use kvferry::model::{Arrangement, Deployment, Model, wanted};
use kvferry::pattern::{self, Content};
use kvferry::{Config, Digest, Event, Offer, Pull, Role};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Deployment::new(&Model::load("qwen3-0.6b", None)?, Arrangement::default())?;
    let (tokens, digest, kv) = (38, Digest::of(b"the prompt's tokens"), Content::uniform(7));
    let patience = Duration::from_secs(60);

    // Prefill has computed the prompt into three blocks, and offers them.
    let (prefill, computed) = (Config::default().start(Role::Solo)?, model.allocate(0, 16)?);
    prefill.register(computed.clone())?;
    let blocks = vec![vec![9, 2, 5]];
    pattern::fill(&computed, &kv, &wanted(&blocks, 0..tokens))?;
    let ticket = prefill.offer(Offer::new("request-1", tokens, digest, blocks))?.to_string();

    // Decode claims the ticket, and pulls into blocks of its own.
    let (decode, cache) = (Config::default().start(Role::Solo)?, model.allocate(0, 16)?);
    decode.register(cache.clone())?;
    let claim = decode.claim("request-1", &ticket.parse()?, digest)?;
    let target = wanted(&[vec![4, 0, 11]], 0..tokens);
    decode.pull(Pull::new(&claim, target.clone()))?;
    let (bytes, transport) = loop {
        match decode.wait(patience).ok_or("no event came")? {
            Event::Pulled { bytes, transport, .. } => break (bytes, transport),
            Event::Failed { error, .. } => return Err(error.into()),
            _ => {}
        }
    };
    pattern::check(&cache, &kv, &target)?;
    println!("pulled {bytes} bytes over {transport}");

    // Prefill learns that it may use those blocks again.
    assert!(matches!(prefill.wait(patience), Some(Event::Released { .. })));
    Ok(())
}

#[test]
fn the_example_runs() {
    main().unwrap();
}

#[test]
fn the_readme_shows_this_example() {
    let (_, rest) = include_str!("../README.md").split_once("```rust\n").unwrap();
    let (shown, _) = rest.split_once("```").unwrap();
    assert!(shown.contains("fn main") && include_str!("handoff.rs").contains(shown));
}
