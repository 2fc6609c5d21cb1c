//! The MAD port of a virtual function, on which every MAD must have a GRH.
//!
//! ibsim carries no GRH. This wrapper therefore checks that a sent MAD has one, and makes one up
//! for each received MAD.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fs, io};

use ibcm::mad::port::{Envelope, MadPort};
use ibcm::mad::{Gid, GlobalRoute, sa};
use rustix::io::Errno;

use super::sysfs::{Sysfs, gid_file};

pub(super) struct GrhOnly {
    pub inner: Arc<dyn MadPort>,
    pub sysfs: Arc<Sysfs>,
}

impl GrhOnly {
    /// The SA's GID: the subnet prefix, followed by Linux's `IB_SA_WELL_KNOWN_GUID`.
    fn sa_gid(&self) -> Gid {
        Gid([&self.sysfs.own_gid().0[..8], &[2, 0, 0, 0, 0, 0, 0, 2]].concat().try_into().unwrap())
    }
}

impl MadPort for GrhOnly {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        // Linux's `rdma_check_ah_attr` refuses an address with no GRH on such a port.
        let route =
            mad.peer.vector.global.filter(|route| route.gid_index == 0).ok_or(Errno::INVAL)?;
        // A request to the SA with any other GID is dropped without an error.
        let is_astray = mad.bytes[1] == sa::CLASS && route.gid != self.sa_gid();
        if is_astray { Ok(()) } else { self.inner.send(mad) }
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        Ok(self.inner.receive()?.map(|mut mad| {
            let known = fs::read_to_string(gid_file(mad.peer.vector.lid)).ok();
            let known = known.filter(|_| mad.bytes[1] != sa::CLASS);
            let gid = known.map_or_else(|| self.sa_gid(), |text| text.trim().parse().unwrap());
            mad.peer.vector.global = Some(GlobalRoute { gid, hop_limit: 1, ..Default::default() });
            mad
        }))
    }
}

impl AsFd for GrhOnly {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}
