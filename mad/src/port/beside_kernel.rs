//! A wrapper that makes a port speak our own class version, and leaves the standard one to the
//! kernel. It only rewrites the version byte of each CM MAD, in both directions.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::{Envelope, MadPort};
use crate::cm::{BESIDE_KERNEL_VERSION, CLASS, CLASS_VERSION};

/// Wraps any port, and exchanges [`CLASS_VERSION`] and [its own](Self::CLASS_VERSION) in CM MADs.
///
/// It lets a CM of your own, which knows only the standard version, run beside the kernel's. A
/// stack speaks both by itself.
pub struct BesideKernelPort {
    inner: Arc<dyn MadPort>,
    /// The version that changes places with ours.
    other: u8,
}

impl BesideKernelPort {
    /// The class version on the wire, which ib_cm does not claim.
    pub const CLASS_VERSION: u8 = BESIDE_KERNEL_VERSION;

    /// Wraps `inner`.
    pub fn new(inner: Arc<dyn MadPort>) -> Self {
        Self { inner, other: CLASS_VERSION }
    }

    /// Lets our version cross ibsim, which discards all but 1 and 2, as the obsolete version 1.
    pub fn across_ibsim(inner: Arc<dyn MadPort>) -> Self {
        Self { inner, other: 1 }
    }
}

fn exchange_with(other: u8, mut mad: Envelope) -> Envelope {
    match &mut mad.bytes[..] {
        [_, CLASS, version @ BesideKernelPort::CLASS_VERSION, ..] => *version = other,
        [_, CLASS, version, ..] if *version == other => *version = BesideKernelPort::CLASS_VERSION,
        _ => {}
    }
    mad
}

impl MadPort for BesideKernelPort {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        self.inner.send(&exchange_with(self.other, mad.clone()))
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        Ok(self.inner.receive()?.map(|mad| exchange_with(self.other, mad)))
    }
}

impl AsFd for BesideKernelPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::port::MadAddress;
    use crate::{AddressVector, Qpn, sa};

    #[test]
    fn only_the_cms_two_versions_change_places() {
        let peer = MadAddress { vector: AddressVector::default(), qpn: Qpn(1), pkey_index: 0 };
        let passed = |bytes: &[u8]| exchange_with(2, Envelope { peer, bytes: bytes.into() }).bytes;
        assert_eq!(passed(&[1, 7, 2, 3]), [1, 7, 0x42, 3]);
        assert_eq!(passed(&[1, 7, 0x42, 3]), [1, 7, 2, 3]);
        for other in [&[1, sa::CLASS, 2, 3][..], &[1, 7, 1, 3], &[1, 7], &[]] {
            assert_eq!(passed(other), other);
        }
    }
}
