//! Records MADs in pcap files.
//!
//! [`Capture`] taps the ports of a host or of a broker's client. [`Watch`] reads the kernel's
//! tracepoints, and so also sees ib_cm's traffic. `frame` rebuilds the packet around each MAD.

mod file;
mod frame;
mod watch;

use std::sync::Arc;

pub use file::Capture;
use frame::Ends;
use ibcm_mad::port::{Direction, Envelope, MadPort, PortTables, TappedPort};
pub use watch::{Watch, Watched};

impl Capture {
    /// Wraps a port so that its MADs are recorded. `tables` supplies our end's addresses.
    pub fn tap(
        self: Arc<Self>,
        mads: Arc<dyn MadPort>,
        tables: Arc<dyn PortTables>,
    ) -> Arc<dyn MadPort> {
        let observer = move |direction: Direction, mad: &Envelope| {
            let indices =
                (mad.peer.vector.global.map(|route| route.gid_index), mad.peer.pkey_index);
            let local = frame::Local::read(&*tables, indices);
            self.record(direction, &Ends::new(direction, &local, &mad.peer), &mad.bytes);
        };
        Arc::new(TappedPort::new(mads, observer))
    }
}
