//! The subnet changes under two running stacks.

use ibcm::mad::port::PortState;
use ibcm::{ErrorKind, IbAddress, Listener, Stack};
use ibcm_tests::{TIMEOUT, both, eventually, options};

use crate::cases::harness::{gid, in_fabric, open, run};

struct Hosts {
    near: Stack,
    far: Stack,
    listener: Listener,
}

impl Hosts {
    /// Two hosts that have the path between them in the cache.
    fn warm() -> Self {
        let (near, far) = (open(2), open(3));
        let hosts = Self { listener: far.listen("[gid:::]:7").unwrap(), near, far };
        hosts.talk();
        hosts
    }

    /// Connects the hosts, and returns the LIDs that the connection used.
    fn talk(&self) -> [u16; 2] {
        let (client, server) = both(
            || {
                self.near
                    .connect_with(IbAddress::new(gid(3), 7), &options())
                    .inspect_err(|_| self.far.shut_down())
            },
            || self.listener.accept_timeout(TIMEOUT),
        );
        let (client, server) = (client.unwrap(), server.unwrap());
        client.send(b"hello").unwrap();
        assert_eq!(server.recv().unwrap().unwrap(), b"hello");
        [client.path().source_lid.0, client.path().destination_lid.0]
    }

    fn settle(&self, holds: impl Fn([ibcm::mad::port::PortStatus; 2]) -> bool) {
        eventually(|| holds([&self.near, &self.far].map(|stack| stack.ports()[0].status.unwrap())));
    }

    fn move_lid(&self, host: usize, lid: u16) {
        run(&format!(r#"stop-sm h1; sim 'Baselid "h{host}"[1] {lid}'; start-sm h1; await-sm h1"#));
        self.settle(|ports| ports[host - 2].lid.0 == lid);
    }
}

in_fabric! {
    fn a_query_that_waits_for_a_dead_sm_is_answered_by_its_successor() {
        let hosts = Hosts::warm();
        run("start-sm h4; await-sm h4 'Entering STANDBY'; stop-sm h1");
        let route = hosts.near.route(IbAddress::new(gid(4), 7), &options()).unwrap();
        assert_eq!(route.path().destination_lid.0, 4);
        hosts.settle(|ports| ports.iter().all(|port| port.sm_lid.0 == 4));
        hosts.talk();
    }

    fn a_pulled_cable_is_named_and_connections_work_once_it_is_back() {
        let hosts = Hosts::warm();
        run(r#"sim 'Unlink "h2"'"#);
        hosts.settle(|ports| ports[0].state == PortState::Down);
        assert_eq!(hosts.near.connect(IbAddress::new(gid(3), 7)).unwrap_err().kind(), ErrorKind::PortDown);
        run(r#"sim 'ReLink "h2"'"#);
        hosts.settle(|ports| ports[0].state == PortState::Active);
        hosts.talk();

        run(r#"sim 'Unlink "h3"'"#);
        eventually(|| hosts.near.route(IbAddress::new(gid(3), 7), &options()).is_err());
        run(r#"sim 'ReLink "h3"'"#);
        eventually(|| hosts.near.route(IbAddress::new(gid(3), 7), &options()).is_ok());
        hosts.settle(|ports| ports[1].state == PortState::Active);
        hosts.talk();
    }

    fn the_first_connect_after_either_end_has_a_new_lid_works() {
        let hosts = Hosts::warm();
        hosts.move_lid(3, 7);
        assert_eq!(hosts.talk(), [2, 7]);
        hosts.move_lid(2, 8);
        assert_eq!(hosts.talk(), [8, 7]);
    }
}
