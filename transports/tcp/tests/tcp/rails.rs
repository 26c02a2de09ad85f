//! Rails on loopback. Real cables are cut in `tests/processes`.

use kvferry_engine::testing::conformance::{Pair, Subject, contiguous};
use kvferry_engine::transport::{Service, TransportError};
use kvferry_tcp::Tcp;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::peers::{Welcome, knock};

const MIB: u64 = 1 << 20;

pub fn subject() -> Subject {
    Subject::new(Tcp).options(json!({ "rails": ["127.0.0.1", "127.0.0.2"] }))
}

/// The optional fields are written out again, so that a change to them shows.
async fn greet(
    service: &dyn Service,
    streams: u64,
    wishes: &str,
) -> Result<(Welcome, Option<Value>), TransportError> {
    let hello = postcard::to_stdvec(&(1_u32, streams)).unwrap();
    let answer = service.answer([&hello, wishes.as_bytes()].concat()).await?;
    let (welcome, terms) = postcard::take_from_bytes(&answer).unwrap();
    Ok((welcome, serde_json::from_slice(terms).ok()))
}

#[test]
fn a_producer_names_its_rails_and_keeps_one_set_of_streams_for_each_pair() {
    let subject = subject();
    subject.run(async {
        let pair = Pair::start(&subject, &[8 * MIB]).await;
        let (service, _) = pair.producer.serve();
        let (_, terms) = greet(&*service, 1, "").await.unwrap();
        assert_eq!(terms, Some(json!({ "rails": ["127.0.0.1", "127.0.0.2"] })));
        for (streams, wishes, cause) in [
            (1, r#"{"pair":[0,2]}"#, "no such rail"),
            (1, r#"{"pair":[16,0]}"#, "no such rail"),
            (19, r#"{"pair":[0,0]}"#, "1 to 18 streams"),
        ] {
            let error = greet(&*service, streams, wishes).await.unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }

        let (first, _) = greet(&*service, 2, r#"{"pair":[15,0]}"#).await.unwrap();
        let mut stream = knock(first.port, first.tokens[0].0).await.unwrap();
        let (second, _) = greet(&*service, 2, r#"{"pair":[15,0]}"#).await.unwrap();
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0, "the pair's old stream stays open");
        assert!(knock(first.port, first.tokens[1].0).await.is_none());
        assert!(knock(second.port, second.tokens[0].0).await.is_some());

        pair.read_and_check(&contiguous(1, 0, 4 * MIB), "a healthy peer, afterwards").await;
        drop(service);
        pair.close().await;
    });
}
