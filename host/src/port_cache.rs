//! A port's status, GIDs and P_Keys, kept until the device reports a change.
//!
//! On mlx5 each read of sysfs is up to five firmware commands. The events come by a device context
//! of the cache's own, so that they reach a host that makes no queue pairs too. A port with no
//! events has its tables read again after a short time.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};
use std::{io, mem};

use ibcm_cm_core::PortId;
use ibcm_datapath::Device;
use ibcm_datapath::backend::{DeviceEvent, PortEvent};
use ibcm_mad::port::{GidEntry, LinkLayer, PortStatus, PortTables};
use ibcm_mad::{Gid, Pkey};
use ibcm_sys::{Mutex, MutexGuard, Poller};

use crate::source::Source;

/// On a port with no events: how long the tables are kept, and how old they may be after a lookup
/// has missed.
const LIFETIME: Duration = Duration::from_millis(500);
const LIFETIME_AFTER_MISS: Duration = Duration::from_millis(50);
/// No event tells of a write to configfs.
const TOS_LIFETIME: Duration = Duration::from_secs(1);
/// How often a P_Key table that keeps changing is read again. Its next event covers the rest.
const PKEY_REREADS: usize = 4;

bitflags::bitflags! {
    /// What has happened at a port since its host last looked.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Changes: u8 {
        /// Its status or a table may differ.
        const TABLES = 1;
        const PKEYS = 1 << 1;
        const ACTIVE = 1 << 2;
        /// The subnet manager may have lost the port's groups and subscriptions.
        const REREGISTER = 1 << 3;
        const FATAL = 1 << 4;
    }
}

/// Opens a context of the port's device, if it can be had and has events.
pub(crate) type OpenEvents = Box<dyn Fn() -> Option<Device> + Send + Sync>;

pub(crate) struct PortCache {
    tables: Arc<dyn PortTables>,
    /// The host's number for the port, and the device's.
    port: (PortId, u8),
    poller: Arc<Poller>,
    changes: AtomicU8,
    state: Mutex<State>,
}

struct State {
    /// `None` once the port has been removed.
    open_events: Option<OpenEvents>,
    events: Option<Device>,
    /// With no events, when the entries below were last dropped.
    since: Option<Instant>,
    /// The port's status, and whether it needs a GRH.
    status: Option<(PortStatus, bool)>,
    /// The entries in use, among the first `gids_read` of the table.
    gids: Vec<Arc<GidEntry>>,
    gids_read: u16,
    /// An outdated table stays, to be compared with the next.
    pkeys: Option<Arc<[Pkey]>>,
    are_pkeys_current: bool,
    tos: Option<(Instant, Option<u8>)>,
}

impl State {
    fn forget_gids(&mut self) {
        self.gids.clear();
        self.gids_read = 0;
    }

    fn forget_all(&mut self) {
        (self.status, self.are_pkeys_current) = (None, false);
        self.forget_gids();
    }
}

impl PortCache {
    pub fn new(
        tables: Arc<dyn PortTables>,
        port: (PortId, u8),
        poller: Arc<Poller>,
        open_events: OpenEvents,
    ) -> Self {
        let state = State {
            open_events: Some(open_events),
            events: None,
            since: None,
            status: None,
            gids: Vec::new(),
            gids_read: 0,
            pkeys: None,
            are_pkeys_current: false,
            tos: None,
        };
        Self { tables, port, poller, changes: AtomicU8::new(0), state: Mutex::new(state) }
    }

    /// The state, with nothing in it that is older than `lifetime` and not covered by events.
    fn lock(&self, lifetime: Duration) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.events.is_none() && state.since.is_none_or(|since| since.elapsed() >= lifetime) {
            // Subscribe before any table is read, so that no change is missed in between.
            state.events = state.open_events.as_ref().and_then(|open| open()).filter(|device| {
                let source = Source::PortEvents(self.port.0);
                device.incidents().is_some_and(|events| source.watch(&self.poller, events).is_ok())
            });
            state.since = Some(Instant::now());
            state.forget_all();
        }
        state
    }

    /// Whether the device reports changes, so that nobody has to poll. It subscribes if need be.
    pub fn has_events(&self) -> bool {
        self.lock(LIFETIME).events.is_some()
    }

    /// Takes in the changes up to now. A lookup that has missed tries again after this.
    pub fn refresh(&self) {
        let mut state = self.lock(LIFETIME_AFTER_MISS);
        while let Some(event) = state.events.as_ref().and_then(|it| it.take_event().ok()?) {
            let changes = match event {
                DeviceEvent::Port(number, event) if number == self.port.1 => match event {
                    PortEvent::Error | PortEvent::GidChange => Changes::empty(),
                    PortEvent::PkeyChange => Changes::PKEYS,
                    PortEvent::Active => Changes::ACTIVE | Changes::REREGISTER,
                    PortEvent::LidChange | PortEvent::SmChange | PortEvent::ClientReregister => {
                        Changes::REREGISTER
                    }
                },
                DeviceEvent::Fatal => Changes::FATAL,
                _ => continue,
            };
            // Drivers send one event for all that the subnet manager changes, so every table is
            // dropped.
            state.forget_all();
            self.note(changes);
        }
    }

    pub fn note(&self, changes: Changes) {
        self.changes.fetch_or((changes | Changes::TABLES).bits(), Release);
        self.poller.wake();
    }

    pub fn has_changes(&self) -> bool {
        self.changes.load(Acquire) != 0
    }

    pub fn take_changes(&self) -> Changes {
        Changes::from_bits_retain(self.changes.swap(0, Acquire))
    }

    /// Drops all tables, after a change that causes no device event, such as an interface's MTU.
    pub fn forget_all(&self) {
        self.state.lock().forget_all();
    }

    /// Drops the cached status. Call it before reporting that a port is down: no event tells of a
    /// link that awaits its subnet manager, and mlx4 and mlx5 send none when the manager moves.
    pub fn forget_status(&self) {
        self.state.lock().status = None;
    }

    /// Closes the context for events, even if others still hold this cache.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.open_events = None;
        if let Some(events) = state.events.take().as_ref().and_then(Device::incidents) {
            self.poller.unwatch(events);
        }
    }

    /// The port's status: cached if events keep it current, and otherwise read afresh.
    pub fn current_status(&self) -> io::Result<PortStatus> {
        let mut state = self.lock(LIFETIME);
        if state.events.is_none() {
            state.status = None;
        }
        Ok(self.status_in(&mut state)?.0)
    }

    /// Whether the port refuses an address with no global route, as a virtual function does.
    pub fn needs_grh(&self) -> bool {
        self.status_in(&mut self.lock(LIFETIME)).is_ok_and(|(_, needs_grh)| needs_grh)
    }

    fn status_in(&self, state: &mut State) -> io::Result<(PortStatus, bool)> {
        if let Some(known) = state.status {
            return Ok(known);
        }
        let mut status = self.tables.status()?;
        let on_infiniband =
            state.events.as_ref().filter(|_| status.link_layer == LinkLayer::InfiniBand);
        let queried = on_infiniband.and_then(|device| device.query_port(self.port.1));
        status.mtu = queried.map_or(status.mtu, |port| port.mtu);
        Ok(*state.status.insert((status, queried.is_some_and(|port| port.needs_grh))))
    }

    /// The first entry up to the index `last` that is wanted. The table is read only that far.
    fn find_gid(
        &self,
        last: u8,
        is_wanted: impl Fn(&GidEntry) -> bool,
    ) -> io::Result<Option<Arc<GidEntry>>> {
        let mut state = self.lock(LIFETIME);
        let mut found = state.gids.iter().find(|entry| is_wanted(entry)).cloned();
        while found.is_none() && state.gids_read <= last.min(self.last_gid_index()).into() {
            let entry = self.tables.gid(state.gids_read as u8)?.map(Arc::new);
            state.gids_read += 1;
            state.gids.extend(entry.clone());
            found = entry.filter(|entry| is_wanted(entry));
        }
        Ok(found)
    }

    pub fn entry_at(&self, index: u8) -> io::Result<Option<Arc<GidEntry>>> {
        self.find_gid(index, |entry| entry.index == index)
    }

    pub fn entry_of(&self, gid: Gid) -> Option<Arc<GidEntry>> {
        self.find_gid(u8::MAX, |entry| entry.gid == gid).ok()?
    }

    pub fn pkey_table(&self) -> io::Result<Arc<[Pkey]>> {
        let mut state = self.lock(LIFETIME);
        if let Some(table) = state.pkeys.as_ref().filter(|_| state.are_pkeys_current) {
            return Ok(table.clone());
        }
        // sysfs gives one entry at a time, so a read that overlaps a change can miss a P_Key that
        // only moved, and that would end its sockets. A changed table is therefore read again.
        let mut table: Arc<[Pkey]> = self.tables.pkeys()?.into();
        for _ in 0..PKEY_REREADS {
            if state.pkeys.as_ref().is_none_or(|before| *before == table) {
                break;
            }
            self.note(Changes::PKEYS);
            state.pkeys = Some(mem::replace(&mut table, self.tables.pkeys()?.into()));
        }
        state.pkeys = Some(table.clone());
        state.are_pkeys_current = true;
        Ok(table)
    }
}

impl PortTables for PortCache {
    fn status(&self) -> io::Result<PortStatus> {
        Ok(self.status_in(&mut self.lock(LIFETIME))?.0)
    }

    fn gid(&self, index: u8) -> io::Result<Option<GidEntry>> {
        Ok(self.entry_at(index)?.as_deref().cloned())
    }

    fn last_gid_index(&self) -> u8 {
        self.tables.last_gid_index()
    }

    fn pkeys(&self) -> io::Result<Vec<Pkey>> {
        Ok(self.pkey_table()?.to_vec())
    }

    fn default_tos(&self) -> Option<u8> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.tos.take_if(|(expiry, _)| *expiry <= now);
        state.tos.get_or_insert_with(|| (now + TOS_LIFETIME, self.tables.default_tos())).1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives these P_Key tables in turn, and then the last one for ever.
    struct Tables(Mutex<Vec<[u16; 2]>>);

    impl PortTables for Tables {
        fn status(&self) -> io::Result<PortStatus> {
            unreachable!()
        }

        fn gid(&self, _: u8) -> io::Result<Option<GidEntry>> {
            unreachable!()
        }

        fn last_gid_index(&self) -> u8 {
            0
        }

        fn pkeys(&self) -> io::Result<Vec<Pkey>> {
            let mut tables = self.0.lock();
            let table = if tables.len() > 1 { tables.remove(0) } else { tables[0] };
            Ok(table.map(Pkey).into())
        }
    }

    #[test]
    fn a_p_key_that_moves_while_the_table_is_read_is_not_missed() {
        let (before, during, after) = ([0xffff, 0x8001], [0xffff, 0xffff], [0x8001, 0xffff]);
        let tables = Arc::new(Tables(Mutex::new(vec![before, during, after])));
        let poller = Arc::new(Poller::new().unwrap());
        let cache = PortCache::new(tables, (PortId(0), 1), poller, Box::new(|| None));
        assert_eq!(*cache.pkey_table().unwrap(), before.map(Pkey));
        assert!(!cache.has_changes());
        cache.forget_all();
        assert_eq!(*cache.pkey_table().unwrap(), after.map(Pkey));
        assert!(cache.take_changes().contains(Changes::PKEYS));
    }
}
