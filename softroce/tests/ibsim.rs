//! The ibsim device under a real OpenSM. Each test runs itself again in a subnet of its own.

#[expect(dead_code, reason = "the loopback tests use the rest")]
mod common;

use std::os::fd::AsFd;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use common::{End, is_readable};
use ibcm_datapath::backend::{Backend, completion_flag, opcode, status};
use ibcm_mad::port::*;
use ibcm_mad::{AddressVector, Gid, GlobalRoute, Guid, Lid, Mtu, Pkey, Qpn};
use ibcm_softroce::IbsimDevice;

const CM: u8 = 7;
const SA: u8 = 3;

/// Runs the current test again, behind `wrapper`.
fn again(wrapper: &[&str]) {
    let test = thread::current().name().unwrap().to_owned();
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap());
    let output = command.args(["--ignored", "--exact", &test]).output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && out.contains("1 passed"), "{out}{err}");
}

macro_rules! fabric_tests {
    ($(fn $name:ident() $body:block)+) => {$(
        #[test]
        #[ignore = "needs ibsim and OpenSM: run `.ci/run fabric`"]
        fn $name() {
            if env::var_os("IB_FABRIC").is_none() {
                return again(&[concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/lab/ib-fabric")]);
            }
            $body
        }
    )+};
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let end = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < end, "never: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

fn open<const N: usize>(nodes: [&str; N]) -> [IbsimDevice; N] {
    nodes.map(|node| IbsimDevice::open(node).unwrap())
}

fn to(lid: u16) -> AddressVector {
    AddressVector { lid: Lid(lid), service_level: 5, ..Default::default() }
}

/// A CM message, or a query for the SA's ClassPortInfo, with `number` in its transaction ID.
fn mad(lid: u16, class: u8, number: u32) -> Envelope {
    let mut bytes = vec![0; MAD_SIZE];
    bytes[..4].copy_from_slice(&[1, class, 2, if class == CM { 3 } else { 1 }]);
    bytes[12..16].copy_from_slice(&number.to_be_bytes());
    bytes[17] = if class == CM { 0x10 } else { 1 };
    bytes[255] = 0xee;
    Envelope { peer: MadAddress { vector: to(lid), qpn: Qpn(1), pkey_index: 0 }, bytes }
}

fn next(port: &IbsimPort) -> Envelope {
    assert!(is_readable(port.as_fd(), 60), "no MAD");
    port.receive().unwrap().unwrap()
}

fn connect(devices: [&IbsimDevice; 2], pkeys: [u16; 2]) -> [End; 2] {
    let ends = [0, 1].map(|side| End::on(Arc::clone(&devices[side].data), vec![side as u8; 9000]));
    for side in [0, 1] {
        let table = devices[side].port.pkeys().unwrap();
        let index = table.iter().position(|key| *key == Pkey(pkeys[side])).unwrap() as u16;
        let peer = to(devices[1 - side].port.status().unwrap().lid.0);
        ends[side].connect_in(index, peer, ends[1 - side].qpn, Mtu::Bytes1024);
        assert_eq!(ends[side].query().address, Some(peer));
    }
    ends
}

fn transfer(devices: [&IbsimDevice; 2], pkeys: [u16; 2]) {
    let [reader, source] = connect(devices, pkeys);
    reader.post(opcode::READ, 9000, source.target);
    assert_eq!(reader.wait().status, status::SUCCESS);
    assert_eq!(reader.contents(), [1; 9000]);
}

const MGID: Gid = Gid([0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0, 0, 0, 9]);

fn with_grh(lid: u16, gid: Gid) -> AddressVector {
    AddressVector { global: Some(GlobalRoute { gid, ..Default::default() }), ..to(lid) }
}

fn gid_of(device: &IbsimDevice) -> Gid {
    device.port.gid(0).unwrap().unwrap().gid
}

fn datagram_end(device: &IbsimDevice, pkey: u16) -> End {
    let index = device.port.pkeys().unwrap().iter().position(|key| *key == Pkey(pkey)).unwrap();
    End::for_datagrams(&device.data, index as u16, 0, 8)
}

fn await_active(device: &IbsimDevice, lid: u16, sm_lid: u16) {
    eventually("active", || {
        let now = device.port.status().unwrap();
        (now.state, now.lid, now.sm_lid) == (PortState::Active, Lid(lid), Lid(sm_lid))
    });
}

#[test]
fn a_missing_simulator_is_named_with_the_node() {
    let subnet = format!("ibcm-absent-{}", std::process::id());
    let error = IbsimDevice::open_in(&subnet, "h2").unwrap_err().to_string();
    assert!(error.contains("ibsim:h2: no simulator") && error.contains(&subnet), "{error}");
}

fabric_tests! {
    fn the_tables_are_those_that_opensm_set() {
        let [h2] = open(["h2"]);
        await_active(&h2, 2, 1);
        let status = h2.port.status().unwrap();
        assert_eq!((status.node_guid, status.mtu), (Guid(0x0002_c900_0000_0020), Mtu::Bytes2048));
        assert_eq!(h2.port.gid(0).unwrap().unwrap().gid, "fe80::2:c900:0:21".parse().unwrap());
        let mut pkeys = h2.port.pkeys().unwrap();
        pkeys.retain(|key| key.is_valid());
        pkeys.sort();
        assert_eq!(pkeys, [0x0002, 0x8001, 0xffff].map(Pkey));
        assert_eq!(h2.data.name(), "ibsim:h2");
    }

    fn a_node_has_one_owner_until_that_is_dropped() {
        let refusal = |node| IbsimDevice::open(node).unwrap_err();
        for _ in 0..15 {
            let _owner = open(["h2"]);
            assert!(matches!(refusal("h2"), IbsimError::NodeTaken(_)));
        }
        assert!(matches!(refusal("h1"), IbsimError::NodeTaken(_)));
        for node in ["h9", "", &"h".repeat(99)] {
            assert!(matches!(refusal(node), IbsimError::NoSuchNode(_)));
        }
    }

    fn the_place_of_a_process_that_ended_is_taken_over() {
        if env::var_os("ABANDON").is_some() {
            return std::mem::forget(open(["h2", "h3"]));
        }
        shell(r#"sim 'Unlink "h3"'"#);
        (0..12).for_each(|_| again(&["ABANDON=1"]));
    }

    fn bursts_arrive_whole_and_in_order_unread_and_after_a_drop() {
        let [h2, h3] = open(["h2", "h3"]);
        h2.port.send(&mad(99, CM, 0)).unwrap();
        for number in 0..2000 {
            h2.port.send(&mad(3, CM, number)).unwrap();
            h3.port.send(&mad(2, CM, number)).unwrap();
        }
        let check = |port: &IbsimPort, from| {
            for number in 0..2000 {
                let got = next(port);
                assert_eq!((got.peer.vector.lid, got.peer.qpn), (Lid(from), Qpn(1)));
                assert_eq!(got.bytes[10..], mad(0, CM, number).bytes[10..]);
            }
            assert!(!is_readable(port.as_fd(), 0));
        };
        check(&h2.port, 3);
        check(&h3.port, 2);
        // This is more MADs than a socket's buffer holds.
        (0..400).for_each(|number| h2.port.send(&mad(3, CM, number)).unwrap());
        drop(h2);
        (0..400).for_each(|n| assert_eq!(next(&h3.port).bytes[10..], mad(0, CM, n).bytes[10..]));
    }

    fn the_sa_answers_a_burst_behind_queries_that_nobody_answers() {
        let [h2, _silent] = open(["h2", "h3"]);
        (0..50).for_each(|number| h2.port.send(&mad(3, SA, number)).unwrap());
        (50..10_050).for_each(|number| h2.port.send(&mad(1, SA, number)).unwrap());
        (0..10_000).for_each(|_| assert_eq!(next(&h2.port).bytes[1..6], [SA, 2, 0x81, 0, 0]));
    }

    fn data_stays_in_its_partition() {
        let [h2, h3, h4] = open(["h2", "h3", "h4"]);
        transfer([&h2, &h3], [0x8001, 0x8001]);
        transfer([&h2, &h3], [0x0002, 0x8002]);
        for (peer, pkeys) in [(&h3, [0x8001, 0xffff]), (&h4, [0x0002, 0x0002])] {
            let [writer, target] = connect([&h2, peer], pkeys);
            writer.post(opcode::WRITE, 9000, target.target);
            eventually("a drop", || peer.data.counters().dropped_wrong_key > 0);
            assert_eq!(target.contents(), [1; 9000]);
        }
    }

    fn datagrams_have_a_grh_only_if_their_handle_does_and_stay_in_their_partition() {
        let [h2, h3] = open(["h2", "h3"]);
        let [sender, receiver] = [&h2, &h3].map(|device| datagram_end(device, 0x8001));
        let outsider = datagram_end(&h2, 0xffff);
        outsider.send_to(outsider.toward(to(3), receiver.qpn));
        let global = (with_grh(3, gid_of(&h3)), completion_flag::GLOBAL_HEADER);
        for (vector, flags) in [(to(3), 0), global] {
            sender.send_to(sender.toward(vector, receiver.qpn));
            let done = receiver.wait();
            assert_eq!((done.source_qpn, done.source_lid), (sender.qpn.0, 2));
            assert_eq!((done.length, done.service_level, done.flags), (140, 5, flags));
        }
        assert_eq!(receiver.contents()[8..40], [gid_of(&h2).0, gid_of(&h3).0].concat());
        eventually("a drop", || h3.data.wrong_keys() == Some(1));
    }

    fn a_group_needs_both_its_mgid_and_its_mlid() {
        let [h2, h3] = open(["h2", "h3"]);
        let other = Gid([0xff; 16]);
        let groups = [(MGID, 0xc001), (MGID, 0xc001), (other, 0xc001), (MGID, 0xc002)];
        let ends = [&h2, &h3, &h3, &h3].map(|device| datagram_end(device, 0xffff));
        assert!(ends[0].attach(MGID, 3).is_err());
        ends.iter().zip(groups).for_each(|(end, (gid, lid))| end.attach(gid, lid).unwrap());
        ends[0].send_to(ends[0].toward(with_grh(0xc001, MGID), Qpn::MULTICAST));
        for member in &ends[..2] {
            assert_eq!(member.wait().flags, completion_flag::GLOBAL_HEADER);
            assert_eq!(member.contents()[8..40], [gid_of(&h2).0, MGID.0].concat());
        }
        assert!(ends.iter().all(End::is_idle));
        ends.iter().zip(groups).for_each(|(end, (gid, lid))| end.detach(gid, lid));
    }

    fn datagram_queue_pairs_outlive_their_lid() {
        let [h2, h3] = open(["h2", "h3"]);
        let [moved, peer] = [&h2, &h3].map(|device| datagram_end(device, 0xffff));
        moved.attach(MGID, 0xc001).unwrap();
        let old_handle = moved.toward(to(3), peer.qpn);
        shell(r#"stop-sm h1; sim 'Baselid "h2"[1] 7'; start-sm h1; await-sm h1"#);
        await_active(&h2, 7, 1);
        eventually("the move", || h2.data.address().to_string().ends_with(".0.7"));
        moved.send_to(old_handle);
        assert_eq!(peer.wait().source_lid, 7);
        for (vector, qpn) in [(to(7), moved.qpn), (with_grh(0xc001, MGID), Qpn::MULTICAST)] {
            peer.send_to(peer.toward(vector, qpn));
            assert_eq!(moved.wait().source_lid, 3);
        }
        moved.detach(MGID, 0xc001);
    }

    fn two_subnets_have_the_same_lids() {
        let [h2, h3] = open(["h2", "h3"]);
        if env::var_os("SECOND").is_none() {
            again(&["SECOND=1", concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/lab/ib-fabric")]);
            assert_eq!(h3.data.counters().packets_received, 0);
        }
        transfer([&h2, &h3], [0xffff; 2]);
    }

    fn a_pulled_cable_is_down_until_it_is_back() {
        let [h2, h3] = open(["h2", "h3"]);
        shell(r#"sim 'Unlink "h3"'"#);
        assert_eq!(h3.port.status().unwrap().state, PortState::Down);
        shell(r#"sim 'ReLink "h3"'"#);
        await_active(&h3, 3, 1);
        transfer([&h2, &h3], [0xffff; 2]);
    }

    fn data_follows_lids_that_are_swapped_or_given_late() {
        shell(r#"stop-sm h1; sim 'Baselid "h2"[1] 0'"#);
        let [h2, h3] = open(["h2", "h3"]);
        for [two, three] in [[7, 8], [8, 7]] {
            shell(&format!(
                r#"stop-sm h1; sim 'Baselid "h2"[1] {two}'; sim 'Baselid "h3"[1] {three}'
                start-sm h1; await-sm h1"#
            ));
            await_active(&h2, two, 1);
            await_active(&h3, three, 1);
            transfer([&h2, &h3], [0xffff; 2]);
            h2.port.send(&mad(three, CM, 0)).unwrap();
            assert_eq!(next(&h3.port).peer.vector.lid, Lid(two));
        }
    }

    fn failover_and_sweeps_pass_with_us_on_the_node_of_a_dead_manager() {
        let [h2] = open(["h2"]);
        shell("start-sm h4; await-sm h4 STANDBY; stop-sm h1");
        let [h1] = open(["h1"]);
        shell("await-sm h4");
        await_active(&h2, 2, 4);
        shell("stop-sm h4; start-sm h3; await-sm h3");
        await_active(&h1, 1, 3);
        h1.port.send(&mad(3, SA, 0)).unwrap();
        assert_eq!(next(&h1.port).bytes[1..6], [SA, 2, 0x81, 0, 0]);
    }
}
