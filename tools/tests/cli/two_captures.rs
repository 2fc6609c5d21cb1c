//! `decode`, given a capture from each end.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use ibcm::mad::Qpn;
use ibcm::mad::cm::CmMad;
use ibcm::mad::port::{Envelope, MadPort};
use ibcm::{Connection, Options, Stack};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;

use crate::running::{Outcome, ibcmctl, run};

/// How many copies were lost, by the client's comm ID, the sender and the message.
type Losses = BTreeMap<(u64, String, String), u64>;

struct Record {
    random: StdRng,
    losses: Losses,
    /// How many MADs are on their way.
    in_flight: usize,
}

/// Sends a tenth of the MADs to a queue pair that does not exist. So the sender's capture, which
/// is beneath this, has them, and the receiver's does not.
struct Lossy {
    inner: Arc<dyn MadPort>,
    address: &'static str,
    record: Arc<Mutex<Record>>,
}

impl MadPort for Lossy {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        let (record, mut mad) = (&mut *self.record.lock().unwrap(), mad.clone());
        if record.random.random_bool(0.1) {
            let message = CmMad::parse(&mad.bytes).unwrap().message;
            let id = message.comm_ids()[usize::from(self.address != CLIENT)].unwrap();
            *record
                .losses
                .entry((id.0.into(), self.address.into(), message.name().into()))
                .or_default() += 1;
            mad.peer.qpn = Qpn(0xfffffe);
        } else {
            record.in_flight += 1;
        }
        self.inner.send(&mad)
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        let mad = self.inner.receive()?;
        self.record.lock().unwrap().in_flight -= usize::from(mad.is_some());
        Ok(mad)
    }
}

impl AsFd for Lossy {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

const CLIENT: &str = "127.20.0.1";
const SERVER: &str = "127.20.0.2";

fn connect_100_times(folder: &Path) -> Losses {
    let record = Record { random: StdRng::seed_from_u64(20), losses: Losses::new(), in_flight: 0 };
    let record = Arc::new(Mutex::new(record));
    let [client, server] = [CLIENT, SERVER].map(|address| {
        let record = record.clone();
        let builder = Stack::builder().devices(format!("soft:{address}").parse().unwrap());
        let lossy = move |inner| Arc::new(Lossy { inner, address, record: record.clone() }) as _;
        builder.capture(folder.join(address)).wrap_ports(lossy).open().unwrap()
    });
    let options = Options::new()
        .timeout(Duration::from_secs(120))
        .resend_interval(Duration::from_millis(250));
    let listener = server.listen_with((SERVER, 7), &options).unwrap();
    for _ in 0..100 {
        let (near, far): (Connection, Connection) = thread::scope(|scope| {
            let far = scope.spawn(|| listener.accept().unwrap());
            (client.connect_with((SERVER, 7), &options).unwrap(), far.join().unwrap())
        });
        near.disconnect();
        assert!([near, far].iter().all(|it| it.wait_closed(Duration::from_secs(120))));
    }
    // An answer to a late copy may still be on its way, or about to be sent.
    let is_quiet = || record.lock().unwrap().in_flight == 0;
    while !(is_quiet() && {
        thread::sleep(Duration::from_millis(200));
        is_quiet()
    }) {}
    record.lock().unwrap().losses.clone()
}

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn reported(folder: &Path, files: &str) -> Losses {
    let output = ibcmctl(&format!("--json decode {files}")).current_dir(folder).output().unwrap();
    let outcome = Outcome::from(output);
    let (findings, mads) = (objects(&outcome.stderr), objects(&outcome.success()));
    assert_eq!(mads.iter().map(|mad| mad["conversation"].as_u64()).max(), Some(Some(100)));
    // An overloaded machine may be slow.
    let findings = findings.iter().filter(|it| it["finding"] != "slow");
    findings
        .map(|it| {
            assert_eq!(it["finding"], "lost", "{it}");
            let request =
                mads.iter().find(|mad| mad["conversation"] == it["conversation"]).unwrap();
            let lost = mads
                .iter()
                .find(|mad| (&mad["file"], &mad["frame"]) == (&it["file"], &it["frame"]))
                .unwrap();
            let [sender, receiver, message] =
                [&lost["src"], &lost["dst"], &it["message"]].map(|it| it.as_str().unwrap());
            assert!(
                it["text"]
                    .as_str()
                    .unwrap()
                    .ends_with(&format!("left {sender} and never reached {receiver}"))
            );
            (
                (request["fields"]["sender"].as_u64().unwrap(), sender.into(), message.into()),
                it["copies"].as_u64().unwrap(),
            )
        })
        .collect()
}

#[test]
fn every_lost_message_is_named_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let losses = connect_100_times(folder.path());
    assert!(losses.len() > 30);
    assert_eq!(reported(folder.path(), &format!("{CLIENT} {SERVER}")), losses);
    assert_eq!(reported(folder.path(), &format!("{SERVER} {CLIENT}")), losses);
    let text = Outcome::from(
        ibcmctl(&format!("decode {CLIENT} {SERVER}")).current_dir(&folder).output().unwrap(),
    )
    .success();
    assert!(text.starts_with(&format!("file 1: {CLIENT}\nfile 2: {SERVER}\n")), "{text}");
    assert_eq!(text.matches("|  lost: ").count() as u64, losses.values().sum::<u64>());
}

#[test]
#[ignore = "needs editcap and mergecap"]
fn our_own_captures_can_be_shifted_and_merged() {
    let folder = tempfile::tempdir().unwrap();
    let shell = |script: &str| {
        let mut command = Command::new("sh");
        Outcome::from(command.args(["-ec", script]).current_dir(&folder).output().unwrap())
            .success()
    };
    run(&format!("demo --capture {}/a", folder.path().display())).success();
    let times = |file: &str| -> Vec<i64> {
        let output = run(&format!("--json decode {}/{file}", folder.path().display())).success();
        objects(&output)
            .iter()
            .map(|mad| (mad["time"].as_f64().unwrap() * 1e9).round() as i64)
            .collect()
    };
    let plain = times("a");
    assert!(plain.iter().any(|nanos| nanos % 1000 != 0));
    let shifted: Vec<_> =
        [0].into_iter().chain(plain[1..].iter().map(|it| it + 3_000_000_000)).collect();
    for format in ["pcap", "pcapng"] {
        shell(&format!("editcap -F {format} -r a b 1; editcap -F {format} -t 3 a c 1; cat b c >d"));
        assert_eq!(times("d"), shifted, "{format}");
        shell(&format!("editcap -F {format} -t 0.007 a b; mergecap -w c a b"));
        assert_eq!(times("c"), plain, "{format}");
    }

    let losses = connect_100_times(folder.path());
    shell(&format!(
        "editcap -t 3600 {SERVER} late; editcap -t 0.007 {SERVER} b; mergecap -w merged {CLIENT} b"
    ));
    assert_eq!(reported(folder.path(), &format!("{CLIENT} late")), losses);
    assert_eq!(reported(folder.path(), "merged"), losses);
}
