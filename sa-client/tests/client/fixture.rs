//! A client, a clock, and the SA's side of the wire.

use std::iter::from_fn;
use std::net::Ipv6Addr;
use std::ops::{Deref, DerefMut};
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_mad::port::{Envelope, MadAddress};
use ibcm_mad::sa::{Method, Notice, PathRecord, Records, SaMad, Status, Trap};
use ibcm_mad::{AddressVector, Gid, Lid, Pkey, Qpn, ServiceId};
use ibcm_sa_client::{Answer, Class, PathQuery, SaClient, SaError, Settings};

pub const OUR_LID: Lid = Lid(2);
pub const TIMEOUT: Duration = Duration::from_secs(20);

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn at_lid(lid: u16) -> MadAddress {
    let vector = AddressVector { lid: Lid(lid), ..Default::default() };
    MadAddress { vector, qpn: Qpn::GENERAL_SERVICES, pkey_index: 0 }
}

pub fn host(number: u16) -> Gid {
    Gid(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 1, number).octets())
}

pub fn to(number: u16) -> PathQuery {
    PathQuery {
        source: host(0),
        destination: host(number),
        pkey: Pkey(0x8001),
        service_id: ServiceId(0x0106_1234),
        class: Class::Qos(0),
        all: false,
    }
}

/// A MAD that the client sent.
#[derive(Clone, Debug)]
pub struct Sent {
    pub to: MadAddress,
    pub mad: SaMad,
}

impl Sent {
    #[track_caller]
    pub fn path(&self) -> PathRecord {
        let Records::Paths(paths) = &self.mad.records else { panic!("{self:?}") };
        paths[0]
    }

    /// The response to this MAD as umad delivers it, with the upper half of the transaction ID
    /// overwritten.
    pub fn response(&self, status: Status, records: impl Into<Records>) -> Envelope {
        let mut response = self.mad.response(status, records);
        response.transaction_id |= 0xabcd << 32;
        Envelope { peer: self.to, bytes: response.encode() }
    }

    pub fn echo(&self, status: Status) -> Envelope {
        self.response(status, self.mad.records.clone())
    }
}

pub struct Fixture {
    client: SaClient<u32>,
    pub now: Instant,
}

impl Fixture {
    /// A fixture with an SA at LID 1, and no subscriptions.
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn subscribing() -> Self {
        Self::with(|settings| settings.subscribe = true)
    }

    pub fn with(change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::default();
        settings.subscribe = false;
        change(&mut settings);
        let mut fixture = Self { client: SaClient::new(settings, 7), now: Instant::now() };
        fixture.move_to(OUR_LID, Some(1));
        fixture
    }

    pub fn move_to(&mut self, lid: Lid, sm: Option<u16>) {
        self.client.set_port(self.now, lid, sm.map(at_lid));
    }

    /// Asks for paths, and returns how many there are.
    pub fn ask(&mut self, query: PathQuery, waiter: u32) -> Poll<Result<usize, SaError>> {
        let outcome = self.client.paths(self.now, &query, self.now + TIMEOUT, waiter);
        outcome.map_ok(|paths| paths.len())
    }

    /// Makes a query that is not cached, and returns the request that it sends.
    #[track_caller]
    pub fn request(&mut self, query: PathQuery) -> Sent {
        assert!(self.ask(query, 0).is_pending());
        self.one()
    }

    /// Makes a query that is not cached, and answers every request that is sent.
    #[track_caller]
    pub fn fetch(&mut self, query: PathQuery) {
        assert!(self.ask(query, 0).is_pending());
        self.sent().iter().for_each(|sent| self.deliver(&sent.echo(Status::Success)));
        assert!(self.outcome().is_ok());
    }

    pub fn deliver(&mut self, mad: &Envelope) {
        self.client.receive(self.now, mad);
    }

    pub fn report(&mut self, from: u16, trap: Trap, about: Gid) {
        let report = SaMad::request(0x55 << 32 | 9, Method::Report, 0, Notice::about(trap, about));
        self.deliver(&Envelope { peer: at_lid(from), bytes: report.encode() });
    }

    pub fn sent(&mut self) -> Vec<Sent> {
        let parse = |mad: Envelope| Sent { to: mad.peer, mad: SaMad::parse(&mad.bytes).unwrap() };
        from_fn(|| self.client.poll_transmit()).map(parse).collect()
    }

    #[track_caller]
    pub fn one(&mut self) -> Sent {
        let [sent] = self.sent().try_into().unwrap();
        sent
    }

    pub fn answers(&mut self) -> Vec<(u32, Result<Answer, SaError>)> {
        from_fn(|| self.client.poll_answer()).collect()
    }

    #[track_caller]
    pub fn outcome(&mut self) -> Result<Answer, SaError> {
        let [(_, outcome)] = self.answers().try_into().unwrap();
        outcome
    }

    /// Goes to the next timer, and gives the time that passed.
    pub fn tick(&mut self) -> Duration {
        let pause = self.client.next_deadline().unwrap() - self.now;
        self.now += pause;
        self.client.handle_timers(self.now);
        pause
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.client.next_deadline().is_some_and(|next| next <= end) {
            self.tick();
        }
        self.now = end;
    }
}

impl Deref for Fixture {
    type Target = SaClient<u32>;

    fn deref(&self) -> &Self::Target {
        &self.client
    }
}

impl DerefMut for Fixture {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.client
    }
}
