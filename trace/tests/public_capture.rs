//! Other people's recordings, of RoCE and of InfiniBand hardware.

use std::path::PathBuf;

use ibcm_test_kit::replay::*;
use ibcm_trace::replay::Verdict;

#[test]
#[ignore = "needs the public captures in IBCM_CAPTURES"]
fn each_replays_clean_and_fails_where_it_is_corrupted() {
    let folder = PathBuf::from(std::env::var_os("IBCM_CAPTURES").unwrap());
    for (name, conversations, fields) in [("rping", 1, 8), ("rdma_cm", 2, 21), ("infiniband", 4, 9)]
    {
        let mads = read(&folder.join(format!("{name}.pcap")));
        assert_eq!(verdicts(&mads), vec![Verdict::Clean; conversations], "{name}");
        assert_eq!(assert_corruptions_fail(&mads), fields, "{name}");
    }
}
