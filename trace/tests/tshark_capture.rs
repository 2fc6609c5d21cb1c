//! We read each CM field as tshark does, in our recordings and in the public captures.
//!
//! Left out are a path's flow label and packet rate, which tshark 4.0 misreads. It shows no fields
//! of MRA and SIDR.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::Ipv6Addr;
use std::path::Path;
use std::process::Command;

use ibcm_test_kit::replay::group;
use ibcm_trace::Reader;
use serde_json::Value;

/// For each message, tshark's name below `infiniband.cm.` and ours.
const FIELDS: [(&str, &str); 6] = [
    (
        "REQ",
        "req=sender req.serviceid=service_id req.localcaguid=node_guid req.localqkey=qkey \
         req.localqpn=qpn req.responderres=responder_resources req.localeecn=eecn \
         req.initdepth=initiator_depth req.remoteeecn=remote_eecn \
         req.remoteresptout=remote_cm_timeout req.transpsvctype=transport \
         req.e2eflowctrl=flow_control req.startpsn=starting_psn \
         req.localresptout=local_cm_timeout req.retrcount=retry_count req.pkey=pkey \
         req.pppmtu=mtu req.rdcexist=rdc_exists req.rnrretrcount=rnr_retry_count \
         req.maxcmretr=max_cm_retries req.srq=srq req.prim_locallid=primary/local_lid \
         req.prim_remotelid=primary/remote_lid req.prim_localgid=primary/local_gid \
         req.prim_remotegid=primary/remote_gid req.prim_localgid_ipv4=primary/local_gid \
         req.prim_remotegid_ipv4=primary/remote_gid req.prim_tfcclass=primary/traffic_class \
         req.prim_hoplim=primary/hop_limit req.prim_sl=primary/service_level \
         req.prim_subnetlocal=primary/subnet_local req.prim_localacktout=primary/ack_timeout \
         req.alt_locallid=alternate/local_lid req.alt_remotelid=alternate/remote_lid \
         req.alt_localgid=alternate/local_gid req.alt_remotegid=alternate/remote_gid \
         req.alt_tfcclass=alternate/traffic_class req.alt_hoplim=alternate/hop_limit \
         req.alt_sl=alternate/service_level req.alt_subnetlocal=alternate/subnet_local \
         req.alt_localacktout=alternate/ack_timeout req.serviceid.dport=ip/destination_port \
         req.ip_cm.sport=ip/source_port req.ip_cm.sip4=ip/source req.ip_cm.dip4=ip/destination \
         req.ip_cm.private=private_data req.private=private_data",
    ),
    (
        "REP",
        "rep=sender rep.remotecommid=receiver rep.localqkey=qkey rep.localqpn=qpn \
         rep.localeecn=eecn rep.startpsn=starting_psn rep.respres=responder_resources \
         rep.initdepth=initiator_depth rep.tgtackdelay=target_ack_delay \
         rep.failoveracc=failover rep.e2eflowctrl=flow_control rep.rnrretrcount=rnr_retry_count \
         rep.srq=srq rep.localcaguid=node_guid rep.private=private_data",
    ),
    ("RTU", "rtu.localcommid=sender rtu.remotecommid=receiver rtu.private=private_data"),
    (
        "REJ",
        "rej.localcommid=sender rej.remotecommid=receiver rej.msgrej=answered rej.reason=reason \
         rej.private=private_data",
    ),
    (
        "DREQ",
        "dreq.localcommid=sender dreq.remotecommid=receiver req.remoteqpneecn=receiver_qpn \
         dreq.private=private_data",
    ),
    ("DREP", "drsp.localcommid=sender drsp.remotecommid=receiver drsp.private=private_data"),
];

fn pairs() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    FIELDS.into_iter().flat_map(|(message, pairs)| {
        let pairs = pairs.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        pairs.map(move |(theirs, ours)| (message, theirs, ours))
    })
}

fn agree(name: &str, theirs: &str, ours: &Value) -> bool {
    let number = |text: &str| match text.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.parse().ok(),
    };
    match ours {
        Value::String(ours) if name == "private_data" => {
            theirs.strip_prefix(ours).is_some_and(|rest| rest.bytes().all(|it| it == b'0'))
        }
        Value::String(ours) if name.starts_with("alternate/") => {
            u128::from_str_radix(theirs, 16).ok().map(Ipv6Addr::from) == Some(ours.parse().unwrap())
        }
        Value::String(ours) => ours == theirs || ours.strip_prefix("::ffff:") == Some(theirs),
        Value::Bool(ours) => number(theirs) == Some((*ours).into()),
        ours => ours.as_u64().is_some_and(|ours| number(theirs) == Some(ours)),
    }
}

/// Counts the comparisons of each field.
fn compare(path: &Path, counts: &mut BTreeMap<&str, usize>) {
    let mut tshark = Command::new("tshark");
    tshark.arg("-r").arg(path).args(["-n", "-Y", "infiniband.mad.mgmtclass == 7", "-Tfields"]);
    tshark.args(["-eframe.number", "-eframe.time_relative"]);
    tshark.args(pairs().map(|(_, theirs, _)| format!("-einfiniband.cm.{theirs}")));
    let output = tshark.output().expect("tshark is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let rows = String::from_utf8(output.stdout).unwrap();
    let mads = Reader::new(File::open(path).unwrap()).unwrap().flatten();
    let mads: Vec<_> = mads.filter(|mad| mad.bytes[1] == ibcm_mad::cm::CLASS).collect();
    assert_eq!(mads.len(), rows.lines().count(), "{path:?}");
    for (mad, row) in mads.iter().zip(rows.lines()) {
        let object: Value =
            serde_json::from_str(&group(std::slice::from_ref(mad))[0].last_as_json().to_string())
                .unwrap();
        let cells: Vec<_> = row.split('\t').collect();
        assert_eq!(cells[0], mad.frame.to_string(), "{path:?}");
        assert!((cells[1].parse::<f64>().unwrap() - mad.time.0 as f64 / 1e9).abs() < 1e-8, "{row}");
        for ((message, field, name), theirs) in pairs().zip(&cells[2..]) {
            if object["message"] == message && !theirs.is_empty() {
                let ours = object.pointer(&format!("/fields/{name}")).unwrap_or(&Value::Null);
                assert!(
                    agree(name, theirs, ours),
                    "{path:?} {}: {field} {theirs} {ours}",
                    mad.frame
                );
                *counts.entry(field).or_default() += 1;
            }
        }
    }
}

#[test]
#[ignore = "needs tshark, and the public captures in $IBCM_CAPTURES"]
fn every_cm_field_agrees_with_tshark() {
    let public = std::env::var("IBCM_CAPTURES").expect("IBCM_CAPTURES names a folder");
    let mut counts = BTreeMap::new();
    for folder in [concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/traces"), &public] {
        let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        for path in paths.filter(|path| path.extension().is_some_and(|it| it == "pcap")) {
            compare(&path, &mut counts);
        }
    }
    let unseen: Vec<_> = pairs().filter(|(_, field, _)| !counts.contains_key(field)).collect();
    assert!(unseen.is_empty(), "never compared: {unseen:?}");
}
