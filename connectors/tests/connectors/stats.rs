//! What a host that asks for statistics at every step is given.

use kvferry_connectors::Stat;
use kvferry_connectors::testing::Setup;

use crate::support::Pair;

#[test]
fn histograms_are_listed_whole_after_a_pull_and_not_again_until_the_next() {
    let mut pair = Pair::transferring(Setup::dense(1), Setup::dense(2));
    for (pulls, id, first) in [(2, "a", 0), (4, "b", 100)] {
        let request = pair.prefill(id, first..first + 50);
        pair.decode.serve(request);
        let stats = pair.decode.stats();
        let sum = |name: &str| Stat::sum(&stats, "transfer", &format!("kvferry_{name}"));
        for name in ["seconds", "moving_seconds", "waiting_seconds", "bytes"] {
            assert_eq!(sum(&format!("pull_{name}_count")), pulls, "{name}");
        }
        assert_eq!(sum("pull_bytes_sum"), sum("pulled_bytes_total"));
        let parts = sum("pull_moving_seconds_sum") + sum("pull_waiting_seconds_sum");
        assert_eq!(parts, sum("pull_seconds_sum"));

        let is_bucket = |stat: &Stat| stat.labels.iter().any(|(label, _)| label == "bucket");
        assert!(stats.iter().any(is_bucket) && !pair.decode.stats().iter().any(is_bucket));
    }
}
