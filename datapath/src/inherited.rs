//! What stands for a device in a child of `fork`, whose queues are still its parent's.

use std::io;
use std::os::fd::RawFd;

use ibcm_mad::{Access, QpAttributes, Qpn};

use crate::seam::{
    Backend, Handle, Limits, Object, PartialPost, QueuePairParts, ReceiveRequest, Registration,
    SendRequest, Sharing, WorkCompletion,
};

pub(crate) struct Inherited;

/// The layers above know it by its kind.
pub(crate) fn refusal() -> io::Error {
    let cause = "the device was inherited through fork; open a new stack in the child";
    io::Error::new(io::ErrorKind::StaleNetworkFileHandle, cause)
}

macro_rules! refuse {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {$(
        unsafe fn $name(&self, $(_: $argument),*) -> io::Result<$result> {
            Err(refusal())
        }
    )+};
}

// SAFETY: it touches nothing.
unsafe impl Backend for Inherited {
    fn name(&self) -> &str {
        "inherited"
    }

    fn limits(&self) -> Limits {
        Limits::default()
    }

    fn create_domain(&self) -> io::Result<Handle> {
        Err(refusal())
    }

    fn create_channel(&self) -> io::Result<(Handle, RawFd)> {
        Err(refusal())
    }

    unsafe fn post_send(&self, _: Handle, _: &[SendRequest]) -> Result<(), PartialPost> {
        Err(PartialPost { accepted: 0, cause: refusal() })
    }

    unsafe fn post_receive(&self, _: Handle, _: &[ReceiveRequest]) -> Result<(), PartialPost> {
        Err(PartialPost { accepted: 0, cause: refusal() })
    }

    refuse! {
        register(Handle, *mut [u8], Access, Sharing) -> Registration;
        take_notification(Handle) -> Option<Handle>;
        create_completion_queue(u32, Handle) -> Handle;
        arm(Handle) -> ();
        poll(Handle, &mut [WorkCompletion]) -> usize;
        create_queue_pair(&QueuePairParts) -> (Handle, Qpn);
        modify(Handle, &QpAttributes) -> ();
        query(Handle) -> QpAttributes;
        destroy(Object, Handle) -> ();
    }
}
