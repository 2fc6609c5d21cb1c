//! The back end that a child of `fork` gets for a device that it has inherited.
//!
//! The device's queues still belong to the parent, so every call here fails, even `destroy`.
//! `Device::backend` chooses this back end.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use ibcm_mad::{Access, QpAttributes, Qpn};

use crate::backend::{
    Backend, Handle, Limits, Object, PartialPost, QpInitAttributes, ReceiveRequest, Registration,
    RequestList, SendRequest, Sharing, WorkCompletion,
};

pub(crate) struct Inherited;

/// The error of every call. The layers above recognise it by its kind.
pub(crate) fn error() -> io::Error {
    let cause = "the device was inherited through fork; open a new stack in the child";
    io::Error::new(io::ErrorKind::StaleNetworkFileHandle, cause)
}

macro_rules! refuse {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {$(
        unsafe fn $name(&self, $(_: $argument),*) -> io::Result<$result> {
            Err(error())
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
        Err(error())
    }

    fn create_channel(&self) -> io::Result<(Handle, RawFd)> {
        Err(error())
    }

    unsafe fn post_send(
        &self,
        _: Handle,
        _: RequestList<'_, SendRequest>,
    ) -> Result<(), PartialPost> {
        Err(PartialPost { accepted: 0, cause: error() })
    }

    unsafe fn post_receive(
        &self,
        _: Handle,
        _: RequestList<'_, ReceiveRequest>,
    ) -> Result<(), PartialPost> {
        Err(PartialPost { accepted: 0, cause: error() })
    }

    refuse! {
        register(Handle, *mut [u8], Access, Sharing) -> Registration;
        take_notification(Handle) -> Option<Handle>;
        create_completion_queue(u32, Handle, u16) -> Handle;
        register_dmabuf(Handle, BorrowedFd<'_>, usize, usize, Access) -> Registration;
        resize_completion_queue(Handle, u32) -> ();
        arm(Handle) -> ();
        poll(Handle, &mut [WorkCompletion]) -> usize;
        create_queue_pair(&mut QpInitAttributes) -> (Handle, Qpn);
        modify(Handle, &QpAttributes) -> ();
        query(Handle) -> QpAttributes;
        destroy(Object, Handle) -> ();
    }
}
