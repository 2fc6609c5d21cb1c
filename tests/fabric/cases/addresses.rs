//! AF_IB, port spaces and partitions.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ibcm::mad::ServiceId;
use ibcm::mad::cm::{CmMad, Message};
use ibcm::mad::port::{Envelope, MadPort};
use ibcm::{Address, ErrorKind, IbAddress, Pkey, PortSpace, RejectReason, Service};
use ibcm_tests::{both, connect, options};

use crate::cases::harness::{Sent, builder, gid, in_fabric, open, write_file};

fn refusal(error: ibcm::Error) -> RejectReason {
    error.rejection().unwrap_or_else(|| panic!("{error}")).reason
}

struct ClaimingToBeThePeer(Arc<dyn MadPort>);

impl MadPort for ClaimingToBeThePeer {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        let Ok(mut parsed) = CmMad::parse(&mad.bytes) else { return self.0.send(mad) };
        if let Message::Request(request) = &mut parsed.message {
            request.primary.local_gid = request.primary.remote_gid;
        }
        self.0.send(&Envelope { peer: mad.peer, bytes: parsed.encode() })
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        self.0.receive()
    }
}

impl AsFd for ClaimingToBeThePeer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

in_fabric! {
    fn any_service_id_connects_with_no_ip_and_no_global_route_header() {
        let (stack, sent) = Sent::by(builder(2));
        let service = IbAddress { service: Service::Id(ServiceId(0x1000_0000_0000_1234)), ..IbAddress::new(gid(3), 0) };
        let listener = open(3).listen(service).unwrap();
        let bytes: Vec<u8> = (0..92).collect();
        let (client, server) = connect(&stack, &listener, &options().private_data(&bytes));
        assert_eq!(server.private_data(), bytes);
        assert_eq!([client.peer_address(), server.local_address()], [Address::from(service); 2]);
        assert_eq!(server.peer_address(), IbAddress::new(gid(2), 0).into());
        for (end, lid) in [(&client, 3), (&server, 2)] {
            let address = end.qp_attributes().unwrap().address.unwrap();
            assert_eq!((address.lid.0, address.global), (lid, None));
        }
        assert_eq!(sent.of(7, 0x10)[0].peer.vector.global, None);
        let error = stack.connect_with(service, &options().private_data(b"x")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }

    fn a_request_with_no_ip_header_reaches_only_af_ib_listeners_which_take_ip_too() {
        let hosts = write_file("hosts", "10.0.0.2 fe80::2:c900:0:21\n10.0.0.3 fe80::2:c900:0:31\n");
        let [near, far] = [2, 3].map(|host| builder(host).hosts(&hosts).open().unwrap());
        let _by_ip = far.listen("[::]:1").unwrap();
        assert_eq!(refusal(near.connect(IbAddress::new(gid(3), 1)).unwrap_err()), RejectReason::Consumer);

        let by_gid = far.listen("[gid:::]:2").unwrap();
        let hello = options().private_data(b"hello");
        let (_client, server) = both(|| near.connect_with("10.0.0.3:2", &hello).unwrap(), || by_gid.accept().unwrap());
        assert_eq!((server.private_data()[1], &server.private_data()[36..41]), (0x40, &b"hello"[..]));
        assert_eq!(far.listen(IbAddress::new(gid(2), 3)).unwrap_err().kind(), ErrorKind::NoGid);
    }

    fn a_listener_on_loopback_takes_its_own_host_and_no_other_that_claims_its_gid() {
        let hosts = write_file("hosts", "10.0.0.2 fe80::2:c900:0:21\n10.0.0.3 fe80::2:c900:0:31\n");
        let far = builder(3).hosts(&hosts).open().unwrap();
        connect(&far, &far.listen("10.0.0.3:6").unwrap(), &options());
        let listener = far.listen("127.0.0.1:7").unwrap();
        both(|| far.connect_with("127.0.0.1:7", &options()).unwrap(), || listener.accept().unwrap());

        let honest = builder(2).hosts(&hosts).open().unwrap();
        assert_eq!(refusal(honest.connect("10.0.0.3:7").unwrap_err()), RejectReason::Consumer);
        drop(honest);
        let lying = builder(2).hosts(&hosts).wrap_ports(|port| Arc::new(ClaimingToBeThePeer(port)));
        assert_eq!(refusal(lying.open().unwrap().connect("10.0.0.3:7").unwrap_err()), RejectReason::InvalidGid);
    }

    fn the_ib_port_space_has_ports_of_its_own() {
        let (near, sent) = Sent::by(builder(2));
        let in_space = options().port_space(PortSpace::InfiniBand);
        let listener = open(3).listen_with("[gid:::]:7", &in_space).unwrap();
        connect(&near, &listener, &in_space);
        assert_eq!(sent.of(7, 0x10)[0].bytes[32..40], 0x013f_0007_u64.to_be_bytes());
        assert_eq!(refusal(near.connect(listener.addresses()[0]).unwrap_err()), RejectReason::InvalidServiceId);
    }

    fn a_limited_member_reaches_a_full_one_but_no_other_limited_one() {
        let (limited, full) = (open(2), open(3));
        let (in_partition, listener) = (options().pkey(Pkey(2)), full.listen("[gid:::]:7").unwrap());
        let (client, server) = connect(&limited, &listener, &in_partition);
        for (end, stack, entry) in [(&client, &limited, Pkey(2)), (&server, &full, Pkey(0x8002))] {
            let index = end.qp_attributes().unwrap().pkey_index.unwrap();
            assert_eq!(stack.ports()[0].pkeys[usize::from(index)], entry);
        }
        client.send(b"hello").unwrap();
        let error = limited.connect_with(IbAddress::new(gid(4), 7), &in_partition).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoRoute, "{error}");
    }
}
