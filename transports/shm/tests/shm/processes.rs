//! Who may read whom, and what is left when a producer dies.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use kvferry_engine::testing::conformance::{Pair, Side, Subject, contiguous, eventually};
use kvferry_engine::transport::{Caller, GrantId, Read, TransportError, async_trait};
use kvferry_shm::Shm;

use crate::child::{PRODUCER_SEED, REGION_BYTES, Wire, play_part, spawn};

/// What a consumer makes of a producer, when neither is the other's ancestor.
fn between_siblings(producer: &str, consumer: &str) -> String {
    let (near, far) = UnixStream::pair().unwrap();
    let mut producer = spawn(&format!("producer {producer}"), near);
    let consumer = spawn(&format!("consumer {consumer}"), far).wait_with_output().unwrap();
    assert!(producer.wait().unwrap().success());
    String::from_utf8(consumer.stderr).unwrap()
}

#[test]
fn yama_is_named_where_it_forbids_and_is_lifted_only_on_request() {
    play_part();
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or("0".into());
    let (by_default, on_request) = match scope.trim() {
        "0" => ("read", "read"),
        "1" => ("`transport.shm.allow_ptrace = true`", "read"),
        _ => ("Yama's ptrace_scope", "Yama's ptrace_scope"),
    };
    for (producer, expected) in
        [("unprivileged", by_default), ("unprivileged traceable", on_request)]
    {
        let found = between_siblings(producer, "unprivileged");
        let is_expected =
            if expected == "read" { found == "read" } else { found.contains(expected) };
        assert!(is_expected, "{producer}: {found}");
    }
}

#[test]
fn a_producer_that_the_kernel_protects_is_unusable_with_the_reason() {
    play_part();
    let found = between_siblings("unprivileged undumpable", "unprivileged");
    assert!(found.starts_with("the kernel forbids reading the producer's memory"), "{found}");
}

#[test]
fn a_seccomp_filter_is_noticed_at_the_start() {
    play_part();
    let found = between_siblings("", "confined");
    assert!(
        found.starts_with("process_vm_readv fails here") && found.contains("seccomp"),
        "{found}"
    );
}

fn maps_inode(inode: u64) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let is_read_only_view = |row: &str| {
        let fields: Vec<_> = row.split_whitespace().collect();
        fields[1] == "r--s" && fields[4] == inode.to_string()
    };
    maps.lines().any(is_read_only_view)
}

fn shared_inode(pid: u32) -> u64 {
    let mut paths =
        std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(|fd| fd.unwrap().path());
    let is_shared =
        |path: &_| std::fs::read_link(path).unwrap().to_string_lossy().contains("memfd");
    std::fs::metadata(paths.find(is_shared).unwrap()).unwrap().ino()
}

#[test]
fn a_killed_producer_fails_reads_and_its_memory_is_unmapped_unasked() {
    play_part();
    for words in ["producer", "producer shared"] {
        let (near, far) = UnixStream::pair().unwrap();
        let mut producer = spawn(words, near);
        let subject = Subject::new(Shm);
        subject.run(async {
            let consumer = Side::start(&subject, &[REGION_BYTES], 2);
            let described = Wire(far).into_producer();
            let connection = consumer.endpoint.connect(described.clone()).await.unwrap();
            let read_all = async || {
                let (read, _fence) = Read::new(GrantId(1), contiguous(0, 0, REGION_BYTES));
                connection.read(read).await
            };
            assert_eq!(read_all().await, Ok(()));
            consumer.assert_holds(
                &Side::start(&subject, &[REGION_BYTES], PRODUCER_SEED).regions,
                words,
            );
            let inode = words.ends_with("shared").then(|| shared_inode(producer.id()));
            assert_eq!(connection.path().is_some(), inode.is_some_and(maps_inode));
            assert_eq!(connection.path().is_some(), inode.is_some());

            producer.kill().unwrap();
            producer.wait().unwrap();
            assert!(read_all().await.unwrap_err().to_string().contains("has exited"));
            eventually("the mapping is gone", || !inode.is_some_and(maps_inode)).await;
        });
    }
}

#[test]
fn a_mapping_goes_with_its_connection() {
    let subject = crate::shared_memory();
    subject.run(async {
        let Pair { link, producer, .. } = Pair::start(&subject, &[4096]).await;
        let inode = rustix::fs::fstat(producer.regions[0].shared_file().unwrap()).unwrap().st_ino;
        assert!(maps_inode(inode));
        drop(link);
        eventually("the mapping is gone", || !maps_inode(inode)).await;
    });
}

/// Changes the last byte of the challenge, so that the process which the answer names is readable,
/// but is not the one that heard it.
struct Namesake(Arc<dyn Caller>);

#[async_trait]
impl Caller for Namesake {
    async fn call(&self, mut request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        *request.last_mut().unwrap() ^= 1;
        self.0.call(request).await
    }
}

#[test]
fn a_process_that_merely_has_the_producers_pid_is_not_read() {
    let subject = Subject::new(Shm);
    subject.run(async {
        let pair = Pair::start(&subject, &[4096]).await;
        let (_service, mut producer) = pair.producer.serve();
        producer.service = Arc::new(Namesake(producer.service.clone()));
        match pair.consumer.endpoint.connect(producer).await.err() {
            Some(TransportError::Unusable(cause)) => assert!(cause.contains("is not the producer")),
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn a_relayed_proof_does_not_cover_other_memory() {
    let subject = Subject::new(Shm);
    subject.run(async {
        let pair = Pair::start(&subject, &[4096]).await;
        let (_service, mut liar) = pair.producer.serve();
        liar.regions[0].len += 1;
        let refusal = pair.consumer.endpoint.connect(liar).await.err().unwrap();
        assert!(refusal.to_string().contains("is not the producer"), "{refusal}");
    });
}
