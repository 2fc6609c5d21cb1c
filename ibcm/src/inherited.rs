//! What stands for a stack in a child of `fork`, where threads that are gone may hold its locks.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_cm_core::id::{Binding, FoundPaths, IdKey, PathQuery, Resolution, Sharing};
use ibcm_cm_core::{Link, PortId, RandomChoices, Transmit};
use ibcm_datapath::Device;
use ibcm_host::{DatagramTerms, Error, Host, Input, Joining, Losses, Result};
use ibcm_sys::PerProcess;

use crate::runtime::Runtime;
use crate::{Address, Gid, Group, Paths, Pkey, PortReport, PortSpace};

/// A runtime that has stopped, and has no ID and no port.
pub(crate) fn runtime() -> &'static Runtime {
    static STAND_IN: PerProcess<Runtime> = PerProcess::new();
    STAND_IN.get_or_init(|| {
        let runtime =
            Runtime::new(Arc::new(Inherited), Box::new(RandomChoices::from_seed([0; 32])));
        runtime.shut_down();
        runtime
    })
}

struct Inherited;

macro_rules! answer {
    ($($name:ident($($argument:ty),*) $(-> $result:ty = $value:expr)?;)+) => {$(
        fn $name(&self, $(_: $argument),*) $(-> $result)? { $($value)? }
    )+};
}

impl Host for Inherited {
    fn stand_in(&self, peer: Address) -> Address {
        peer
    }

    answer! {
        bind(Address, PortSpace, Sharing) -> Result<Binding> = Err(Error::Inherited);
        listen(&Binding) -> Result<()> = Err(Error::Inherited);
        resolve(IdKey, Address, Address, Option<Pkey>, Duration) -> Result<Poll<Resolution>> = Err(Error::Inherited);
        path(IdKey, &PathQuery, Duration) -> Result<Poll<FoundPaths>> = Err(Error::Inherited);
        link(&Paths) -> Result<Link> = Err(Error::Inherited);
        device(PortId) -> Result<Device> = Err(Error::Inherited);
        datagram_terms(PortId, Address, Option<Pkey>, PortSpace) -> Result<DatagramTerms> = Err(Error::Inherited);
        first_address(Address) -> Result<Address> = Err(Error::Inherited);
        join(IdKey, &Joining, Duration) -> Result<Poll<Group>> = Err(Error::Inherited);
        receive(Option<Instant>, &mut Vec<Input>) -> io::Result<bool> = Err(io::Error::other(Error::Inherited));
        look_up(&str) -> Option<(Gid, Vec<IpAddr>)> = None;
        gid_index(PortId, Gid) -> Option<u8> = None;
        losses() -> Losses = Losses::default();
        survey() -> Vec<PortReport> = Vec::new();
        release(&Binding);
        doubt(&Link);
        send(Transmit);
        leave(IdKey, Address);
        flush(Instant);
        wake();
    }
}
