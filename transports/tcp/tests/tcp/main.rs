//! The TCP transport, over real sockets on loopback.

mod encryption;
mod panics;
mod peers;
mod rails;
mod streams;

use kvferry_engine::testing::conformance::Subject;
use kvferry_tcp::Tcp;

mod default_options {
    use super::*;

    kvferry_engine::conformance!(Subject::new(Tcp));
}

mod encrypted {
    use super::*;

    kvferry_engine::conformance!(
        Subject::new(Tcp).encrypted().large_bytes(16 << 20).overtaken_bytes(1 << 30)
    );
}

mod more_streams_than_threads_and_no_pipelining {
    use super::*;

    kvferry_engine::conformance!(
        Subject::new(Tcp)
            .options(serde_json::json!({ "threads": 1, "streams": 3, "window": 1 }))
            .large_bytes(12 << 20)
    );
}

mod over_encrypted_rails {
    use super::*;

    kvferry_engine::conformance!(
        rails::subject().encrypted().large_bytes(16 << 20).overtaken_bytes(1 << 30)
    );
}
