//! Connections between IDs that have no queue pairs, and so cost no descriptors.

use std::cell::Cell;
use std::time::Duration;

use ibcm::cm::{Event, EventChannel, EventKind, Id, Parameters};
use ibcm::mad::{Qpn, Timeout};
use ibcm::{Address, Stack};
use ibcm_tests::TIMEOUT;

/// A stack with one channel.
pub struct End {
    pub stack: Stack,
    pub channel: EventChannel,
    pub early_resends: bool,
    last_qpn: Cell<u32>,
}

impl End {
    pub fn new(stack: Stack) -> Self {
        Self {
            channel: stack.event_channel(),
            stack,
            early_resends: true,
            last_qpn: Cell::new(100),
        }
    }

    #[track_caller]
    pub fn next(&self) -> Event {
        self.channel.next_event_timeout(TIMEOUT).unwrap().expect("no event came")
    }

    pub fn is_quiet(&self) -> bool {
        self.channel.next_event_timeout(Duration::ZERO).unwrap().is_none()
    }

    pub fn parameters(&self) -> Parameters {
        let mut parameters = Parameters::default();
        parameters.qpn = Some(Qpn(self.last_qpn.replace(self.last_qpn.get() + 1)));
        parameters
    }

    pub fn listen(&self, backlog: usize) -> (Id, Address) {
        let id = self.channel.create_id().unwrap();
        id.configure(|options| options.early_resends = self.early_resends).unwrap();
        id.bind((self.stack.addresses()[0], 0)).and_then(|()| id.listen(backlog)).unwrap();
        let address = id.local_address().unwrap();
        (id, address)
    }

    /// An ID with its route resolved. It leaves the channel's other events alone.
    pub fn routed(&self, peer: impl Into<Address>, resend_interval: Duration) -> Id {
        let id = self.stack.synchronous_id(Default::default()).unwrap();
        id.configure(|options| options.cm_timeout = Timeout::at_least(resend_interval)).unwrap();
        id.configure(|options| options.early_resends = self.early_resends).unwrap();
        id.resolve_address(peer, TIMEOUT).and_then(|()| id.resolve_route(TIMEOUT)).unwrap();
        id.migrate(&self.channel).unwrap();
        id
    }

    pub fn ask(&self, peer: impl Into<Address>, resend_interval: Duration) -> Id {
        let id = self.routed(peer, resend_interval);
        id.connect(&self.parameters()).unwrap();
        id
    }

    #[track_caller]
    pub fn accept(&self) -> Id {
        let event = self.next();
        let EventKind::ConnectRequest(id, _) = event.kind else { panic!("{event:?}") };
        id.accept(&self.parameters()).unwrap();
        id
    }

    /// Accepts as many requests as `clients` has, and completes their handshakes.
    pub fn serve(&self, asking: &End, clients: &[Id]) -> Vec<Id> {
        let servers: Vec<_> = clients.iter().map(|_| self.accept()).collect();
        asking.expect(clients.len(), |kind| matches!(kind, EventKind::ConnectResponse(_)));
        clients.iter().for_each(|id| id.establish().unwrap());
        self.expect(clients.len(), |kind| matches!(kind, EventKind::Established(_)));
        servers
    }

    #[track_caller]
    pub fn expect(&self, count: usize, is_expected: fn(&EventKind) -> bool) {
        for _ in 0..count {
            let event = self.next();
            assert!(is_expected(&event.kind), "{event:?}");
        }
    }
}
