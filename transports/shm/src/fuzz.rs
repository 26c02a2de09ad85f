//! What the fuzzer feeds.

use std::time::Instant;

use kvferry_engine::transport::{BoardView, GrantId};

use crate::service::{Hello, Scope, Welcome};

/// Gives any bytes to each parser of a peer's input. It panics only on a fault of kvferry's.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    if let Ok(Hello { scope, .. }) = postcard::from_bytes(bytes) {
        let _ = Scope::current().check_same(&scope);
    }
    if let Some((Welcome { board: Some(notice), .. }, _)) = Welcome::decode(bytes, &[4096; 2]) {
        BoardView::new(notice, Instant::now()).shows(GrantId(u64::MAX), Some);
    }
}
