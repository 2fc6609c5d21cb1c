//! Hosts that are full members only of their tenant's partition.

use ibcm::{Datagram, IbAddress, Pkey};
use ibcm_tests::{connect, options, receive};

use crate::cases::harness::{builder, enter_with, gid};

const TENANTS: &str =
    "Default=0x7fff, ipoib : ALL=limited, SELF=full; Tenant=0x0042, ipoib, indx0 : ALL=full;";

#[test]
#[ignore = "needs ibsim and OpenSM: run `.ci/run fabric`"]
fn two_tenants_connect_by_gid_and_by_ip_with_no_p_key_given() {
    enter_with(TENANTS, || {
        let address = |host| format!("10.0.0.{host}/24").parse().unwrap();
        let [near, far] = [2, 3].map(|host| builder(host).address(address(host)).open().unwrap());
        for listener in [far.listen(IbAddress::new(gid(3), 7)), far.listen("10.0.0.3:8")] {
            let (client, server) = connect(&near, &listener.unwrap(), &options());
            client.send(b"hello").unwrap();
            assert_eq!(server.recv().unwrap().unwrap(), b"hello");
            assert_eq!([client.path().pkey, server.path().pkey], [Pkey(0x8042); 2]);
        }
        for any in ["[gid:::]:0", "0.0.0.0:0"] {
            let [from, to] = [&near, &far].map(|stack| Datagram::bind(stack, any).unwrap());
            from.send_to(b"hello", to.reachable_address()).unwrap();
            assert_eq!(receive(&to).0, b"hello");
        }
    });
}
