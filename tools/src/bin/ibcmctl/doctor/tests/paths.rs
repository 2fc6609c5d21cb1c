//! Asking a mock subnet administrator for a path.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use ibcm::mad::port::{Envelope, MadAddress, MadPort};
use ibcm::mad::sa::{Records, SaMad, Status};
use ibcm::mad::{AddressVector, Lid, Qpn};
use ibcm::{Path, Pkey};
use ibcm_sys::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use super::super::infiniband::{ask, path_query};

/// Gives each request the next status, or no answer.
struct Sa {
    script: Mutex<std::vec::IntoIter<Option<Status>>>,
    answer: Mutex<Option<Envelope>>,
    never_readable: OwnedFd,
}

impl AsFd for Sa {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.never_readable.as_fd()
    }
}

impl MadPort for Sa {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        let request = SaMad::parse(&mad.bytes).unwrap();
        let Records::Paths(asked) = &request.records else { panic!("{request:?}") };
        let mut record = asked[0];
        record.path.destination_lid = Lid(7);
        *self.answer.lock() = self.script.lock().next().unwrap().map(|status| Envelope {
            peer: mad.peer,
            bytes: request.response(status, record).encode(),
        });
        Ok(())
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        Ok(self.answer.lock().take())
    }
}

fn path(script: Vec<Option<Status>>) -> Result<Path, String> {
    let sa = Sa {
        script: script.into_iter().into(),
        answer: Mutex::default(),
        never_readable: eventfd(0, EventfdFlags::CLOEXEC).unwrap(),
    };
    let [ours, theirs] = ["fe80::2", "fe80::3"].map(|gid| gid.parse().unwrap());
    let at = MadAddress { vector: AddressVector::default(), qpn: Qpn(1), pkey_index: 0 };
    ask(&sa, at, path_query(ours, theirs, Pkey::DEFAULT), Duration::ZERO)
        .map_err(|it| it.to_string())
}

#[test]
fn a_lost_or_busy_query_is_repeated() {
    let path = path(vec![None, Some(Status::Busy), Some(Status::Success)]).unwrap();
    assert_eq!((path.destination, path.destination_lid), ("fe80::3".parse().unwrap(), Lid(7)));
}

#[test]
fn a_refusal_is_told_from_silence() {
    assert!(path(vec![Some(Status::NoRecords)]).unwrap_err().contains("no path (no records)"));
    assert!(path(vec![None; 3]).unwrap_err().contains("does not answer"));
}
