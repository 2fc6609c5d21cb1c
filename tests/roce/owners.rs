//! Finding the owner of a queue pair, for which the broker asks the kernel.

use std::task::Poll;
use std::{io, thread};

use ibcm::datapath::{CompletionQueue, Device, Domain, QueuePair};
use ibcm::mad::{QpAttributes, QpState, Qpn};
use ibcm::{Access, QueueSizes};
use ibcm_host::addr::{Lister, Listing, Owner, QueuePairOwners};

use crate::harness::{AS_NOBODY, BARE, RXE, eventually, is_entered};

const NOBODY: Owner = Owner::User { uid: 65534, thread: 0 };

fn queue_pair(domain: &Domain) -> (QueuePair<()>, CompletionQueue<()>) {
    let sizes = QueueSizes::default();
    let mut completions = CompletionQueue::new(domain.device(), sizes.completions()).unwrap();
    (QueuePair::new(domain, &mut completions, &sizes).unwrap(), completions)
}

/// Finds the owner as the broker does: it lists the queue pairs only if it must.
fn owner_of(owners: &QueuePairOwners, device: &str, qpn: Qpn) -> io::Result<Option<Owner>> {
    let mut found = owners.owner(device, qpn, &Listing::default());
    if found.is_pending() {
        found = owners.owner(device, qpn, &Lister::open().unwrap().list([device.into()]));
    }
    let Poll::Ready(found) = found else { panic!("a listing must do") };
    let any_thread = |owner| match owner {
        Owner::User { uid, .. } => Owner::User { uid, thread: 0 },
        kernel => kernel,
    };
    Ok(found?.map(any_thread))
}

/// Runs `make` on a new thread, and returns its result once the kernel has removed that thread.
fn on_an_ended_thread<T: Send>(make: impl FnOnce() -> T + Send) -> T {
    let run = || (make(), std::fs::canonicalize("/proc/thread-self").unwrap());
    let (made, entry) = thread::scope(|scope| scope.spawn(run).join().unwrap());
    eventually("the thread is gone", || !entry.exists());
    made
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_queue_pair_is_its_makers_in_reset_on_a_port_and_after_its_thread() {
    if !is_entered() {
        return BARE.start_test(AS_NOBODY).pass();
    }
    let (owners, device) =
        (QueuePairOwners::open().unwrap(), Device::open_verbs(RXE.name).unwrap());
    let owner = |qpn| owner_of(&owners, RXE.name, qpn).unwrap();
    let domain = device.create_domain().unwrap();
    let made = queue_pair(&domain);
    let qpn = made.0.number();
    assert_eq!(owner(qpn), Some(NOBODY));
    let mut init = QpAttributes::default();
    (init.state, init.port, init.pkey_index) = (Some(QpState::Init), Some(1), Some(0));
    init.access = Some(Access::empty());
    made.0.control().modify(&init).unwrap();
    assert_eq!(owner(qpn), Some(NOBODY));
    assert_eq!(owner_of(&owners, "absent0", qpn).unwrap(), None);
    drop(made);
    assert_eq!(owner(qpn), None);
    assert_eq!(owner(Qpn::GENERAL_SERVICES), Some(Owner::Kernel));

    let orphan = on_an_ended_thread(|| queue_pair(&domain));
    assert_eq!(owner(orphan.0.number()), Some(NOBODY));
    let [apart, nameless] = [device, Device::open_verbs(RXE.name).unwrap()]
        .map(|device| on_an_ended_thread(|| queue_pair(&device.create_domain().unwrap())));
    assert_eq!([(); 2].map(|()| owner(apart.0.number())), [Some(NOBODY); 2]);
    let error = owner_of(&owners, RXE.name, nameless.0.number()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::NotFound, "{error}");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_device_that_is_made_anew_is_found_again() {
    BARE.enter(|| {
        let owners = QueuePairOwners::open().unwrap();
        let _interface = BARE.change(
            "modprobe dummy numdummies=0 && ip link add owned up type dummy",
            "ip link delete owned && modprobe -r dummy",
        );
        for _ in 0..2 {
            let _device =
                BARE.change("rdma link add rxe7 type rxe netdev owned", "rdma link delete rxe7");
            let made = queue_pair(&Device::open_verbs("rxe7").unwrap().create_domain().unwrap());
            assert_eq!(
                owner_of(&owners, "rxe7", made.0.number()).unwrap(),
                Some(Owner::User { uid: 0, thread: 0 })
            );
        }
        assert_eq!(owner_of(&owners, "rxe7", Qpn::GENERAL_SERVICES).unwrap(), None);
    });
}
