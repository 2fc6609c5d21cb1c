//! A capture on InfiniBand.

use crate::cases::harness::{Server, gid, in_fabric, run};

in_fabric! {
    fn a_capture_holds_the_sas_mads_and_the_cms() {
        let address = format!("[gid:{}]:7", gid(3));
        let _server = Server::start(&format!("-d ibsim:h3 ping --listen '{address}'"));
        run(&format!("ibcmctl -d ibsim:h2 --capture h2.pcap ping '{address}' -c 1"));
        let mads = run("ibcmctl --json decode h2.pcap");
        for part in ["\"REQ\"", "\"REP\"", "\"RTU\"", "\"DREP\"", "PathRecord", "LID "] {
            assert!(mads.contains(part), "no {part} in {mads}");
        }
    }
}
