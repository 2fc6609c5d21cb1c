//! The SA client over the kernel's umad, which ibsim bypasses, against a mock SA on the other guest.
//!
//! They use IPv6 GIDs: over IPv4 the kernel matches no response to its request.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, iter};

use ibcm::mad::port::{GidKind, HardwarePort, MadAddress, MadPort, PortTables, UmadPort};
use ibcm::mad::sa::{self, Method, Notice, PathRecord, Records, SaMad, Status, Trap};
use ibcm::mad::{AddressVector, Gid, GlobalRoute, Lid, Pkey, Qpn, ServiceId};
use ibcm_sa_client::{Answer, Class, Event, PathQuery, SaClient, SaError, Settings};
use ibcm_tests::TIMEOUT;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::ioctl::{Updater, ioctl, opcode};

use crate::harness::{BARE, LINUX, is_entered};

/// Tells the test on a guest that it is the SA.
const AS_SA: &str = "LAB_AS_SA";

const fn port(number: u16) -> Gid {
    Gid(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, number).octets())
}

/// The mock gives as many paths as the last part of the GID says.
const ONE_PATH: Gid = port(1);
const MANY_PATHS: Gid = port(200);
/// The mock never answers a query for this GID.
const IGNORED: Gid = port(0xdead);
/// For this GID, the mock answers the first attempt only when the second has come.
const LATE: Gid = port(2);
/// For this GID, the mock reports that [`ONE_PATH`] is down, and answers once that Report has been
/// answered.
const REPORTING: Gid = port(3);

/// How long `UmadPort` lets the kernel wait, and a margin.
const KERNEL_EXPIRY: Duration = Duration::from_secs(12);

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn tables_late_answers_reports_and_silence_pass_through_umad() {
    if !is_entered() {
        let mut mock = LINUX.start_test(format!("{AS_SA}=1"));
        mock.wait_for("the SA is ready");
        return BARE.start_test("").pass();
    }
    if env::var_os(AS_SA).is_some() {
        serve();
    }
    let mut first = Client::open();
    assert!(first.mads.receives_reports());
    assert_eq!(first.ask(ONE_PATH, false, TIMEOUT).unwrap().len(), 1);

    // 12,800 bytes of records, where the port's buffer starts with room for 200.
    let table = first.ask(MANY_PATHS, true, TIMEOUT).unwrap();
    assert!(table.iter().map(|record| record.path.destination_lid).eq((1..=200).map(Lid)));

    assert_eq!(first.ask(LATE, true, TIMEOUT).unwrap().len(), 2);

    let mut second = Client::open();
    assert!(!second.mads.receives_reports());
    assert_eq!(second.ask(MANY_PATHS, true, TIMEOUT), Ok(table));

    assert_eq!(first.ask(REPORTING, true, TIMEOUT).unwrap().len(), 3);
    let notice = Notice::about(Trap::PortDown, ONE_PATH);
    assert_eq!(first.client.poll_event(), Some(Event::Notice(notice)));

    assert_eq!(first.ask(IGNORED, false, KERNEL_EXPIRY), Err(SaError::TimedOut));
    assert!(first.client.counters().resent > 3);
    // The Report took this path out of the cache, so it is asked for again. That also shows that
    // the port works after the kernel has timed requests out.
    assert_eq!(first.ask(ONE_PATH, false, TIMEOUT).unwrap().len(), 1);
}

struct Client {
    mads: UmadPort,
    client: SaClient<()>,
}

impl Client {
    fn open() -> Self {
        let [port] = HardwarePort::all().unwrap().try_into().ok().unwrap();
        let ours = (&port as &dyn PortTables)
            .gids()
            .map(Result::unwrap)
            .find(|entry| entry.kind == GidKind::RoceV2 && entry.gid.to_ip() == BARE.v6);
        let route = GlobalRoute {
            gid: LINUX.v6.into(),
            gid_index: ours.unwrap().index,
            hop_limit: 64,
            ..Default::default()
        };
        let vector = AddressVector { global: Some(route), ..Default::default() };
        let sa = MadAddress { vector, qpn: Qpn::GENERAL_SERVICES, pkey_index: 0 };
        let mut client = SaClient::new(Settings::default(), 1);
        client.set_port(Instant::now(), Lid(0), Some(sa));
        Self { mads: UmadPort::open_sa(&port).unwrap(), client }
    }

    fn ask(&mut self, to: Gid, all: bool, limit: Duration) -> Result<Arc<[PathRecord]>, SaError> {
        let query = PathQuery {
            source: port(0xffff),
            destination: to,
            pkey: Pkey::DEFAULT,
            service_id: ServiceId(0),
            class: Class::Qos(0),
            all,
        };
        let Self { mads, client } = self;
        assert!(client.paths(Instant::now(), &query, Instant::now() + limit, ()).is_pending());
        loop {
            iter::from_fn(|| client.poll_transmit()).for_each(|mad| mads.send(&mad).unwrap());
            match client.poll_answer() {
                Some(((), Ok(Answer::Paths(paths)))) => return Ok(paths),
                Some(((), outcome)) => return Err(outcome.unwrap_err()),
                None => {}
            }
            let pause = client.next_deadline().unwrap().saturating_duration_since(Instant::now());
            let pause = Timespec::try_from(pause).unwrap();
            poll(&mut [PollFd::new(mads, PollFlags::IN)], Some(&pause)).unwrap();
            while let Some(mad) = mads.receive().unwrap() {
                let parsed = SaMad::parse(&mad.bytes).expect("no notice of expiry comes through");
                assert!(parsed.method.is_response() || parsed.method == Method::Report);
                client.receive(Instant::now(), &mad);
            }
            client.handle_timers(Instant::now());
        }
    }
}

/// The mock's own agent, which shares no code with `UmadPort`.
struct Agent(File);

/// The header that umad puts before a MAD. A request's header can be used to answer it.
type UserHeader = [u8; 64];

impl Agent {
    fn register() -> Self {
        let node = File::options().read(true).write(true).open("/dev/infiniband/umad0").unwrap();
        let methods = [Method::Get, Method::Set, Method::GetTable].map(|m| 1_u64 << u8::from(m));
        let mut request = [0_u8; 40];
        request[4..8].copy_from_slice(&Qpn::GENERAL_SERVICES.0.to_ne_bytes());
        request[8..10].copy_from_slice(&[sa::CLASS, sa::CLASS_VERSION]);
        request[16..24].copy_from_slice(&methods.iter().sum::<u64>().to_ne_bytes());
        let rmpp_version = &mut request[36];
        *rmpp_version = 1;
        const REGISTER: rustix::ioctl::Opcode = opcode::read_write::<[u8; 40]>(0x1b, 4);
        // SAFETY: this opcode reads and writes exactly the 40 bytes of `ib_user_mad_reg_req2`.
        unsafe { ioctl(&node, Updater::<REGISTER, _>::new(&mut request)) }.unwrap();
        Self(node)
    }

    /// Passes over the kernel's notices of failure, which have a status.
    fn receive(&self) -> (UserHeader, SaMad) {
        let mut frame = [0; 320];
        let length = (&self.0).read(&mut frame).unwrap();
        let (header, mad) = frame[..length].split_first_chunk::<64>().unwrap();
        if header[4..8] == [0; 4] { (*header, SaMad::parse(mad).unwrap()) } else { self.receive() }
    }

    fn send(&self, mut header: UserHeader, mad: &SaMad) {
        // The kernel must wait for a Report's answer, and for a table's acknowledgements.
        let waits = matches!(mad.method, Method::Report | Method::GetTableResponse);
        let timeout_ms = if waits { TIMEOUT.as_millis() as u32 } else { 0 };
        header[8..12].copy_from_slice(&timeout_ms.to_ne_bytes());
        (&self.0).write_all(&[&header[..], &mad.encode()].concat()).unwrap();
    }
}

fn serve() -> ! {
    let agent = Agent::register();
    println!("the SA is ready");
    let (mut late, mut reporting) = (None, None);
    loop {
        let (header, request) = agent.receive();
        let Records::Paths(asked) = &request.records else {
            match request.method {
                Method::ReportResponse => reporting.iter().for_each(|to| agent.send(header, to)),
                _ => {
                    agent.send(header, &request.response(Status::Success, request.records.clone()))
                }
            }
            continue;
        };
        let asked = asked[0].path;
        let paths = (1..=asked.destination.0[15].into())
            .map(|lid| ibcm::mad::Path { destination_lid: Lid(lid), ..asked }.into());
        let response = request.response(Status::Success, Records::Paths(paths.collect()));
        match asked.destination {
            IGNORED => {}
            LATE => match late.take() {
                Some(first) => agent.send(header, &first),
                None => late = Some(response),
            },
            REPORTING if reporting.is_some() => {}
            REPORTING => {
                reporting = Some(response);
                let notice = Notice::about(Trap::PortDown, ONE_PATH);
                agent.send(header, &SaMad::request(1, Method::Report, 0, notice));
            }
            _ => agent.send(header, &response),
        }
    }
}
