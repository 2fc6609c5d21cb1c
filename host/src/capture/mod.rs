//! Writing every MAD of a port to a pcap file.

mod file;
mod frame;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use file::Capture;
use frame::Ends;
use ibcm_mad::port::{Direction, Envelope, MadPort, PortTables, TappedPort};
use ibcm_sys::Mutex;

/// Reading a port's tables costs far more than writing a frame.
const TABLES_TRUSTED_FOR: Duration = Duration::from_millis(500);

impl Capture {
    /// Has it record the MADs of a port with these tables.
    pub fn tap(
        self: Arc<Self>,
        mads: Arc<dyn MadPort>,
        tables: Arc<dyn PortTables>,
    ) -> Arc<dyn MadPort> {
        let known = Mutex::new((Instant::now(), HashMap::new()));
        let observer = move |direction: Direction, mad: &Envelope| {
            let indices =
                (mad.peer.vector.global.map(|route| route.gid_index), mad.peer.pkey_index);
            let local = {
                let (since, entries) = &mut *known.lock();
                if since.elapsed() > TABLES_TRUSTED_FOR {
                    (*since, *entries) = (Instant::now(), HashMap::new());
                }
                *entries.entry(indices).or_insert_with(|| frame::Local::read(&*tables, indices))
            };
            self.record(direction, &Ends::new(direction, &local, &mad.peer), &mad.bytes);
        };
        Arc::new(TappedPort::new(mads, observer))
    }
}
