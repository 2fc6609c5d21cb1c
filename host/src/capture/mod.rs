//! Writing every MAD of a port to a pcap file.

mod file;
mod frame;
mod watch;

use std::sync::Arc;

pub use file::Capture;
use frame::Ends;
use ibcm_mad::port::{Direction, Envelope, MadPort, PortTables, TappedPort};
pub use watch::{Watch, Watched};

impl Capture {
    /// Has it record the MADs of a port with these tables.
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
