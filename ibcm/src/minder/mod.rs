//! The thread that looks after connections while their owners are idle: it probes their peers,
//! reads the devices' events, and tells the peer of a connection whose queue pair has failed.
//! It also tends the pools.

mod wards;

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ibcm_cm_core::id::IdKey;
use ibcm_datapath::{AsyncEvent, Device, QpControl, Sign, WcStatus};
use ibcm_sys::{Crew, Mutex};
use ibcm_sys::{Wakeup, time_until};
use rustix::event::{PollFd, PollFlags, poll};
use wards::Wards;

use crate::connection::Life;
use crate::runtime::Runtime;
use crate::{Error, ErrorKind};

/// After a failure that the peer has caused, our DREQ waits this long. If it overtook the device's
/// NAK, the peer's request would be flushed and its cause lost.
const NAK_HEAD_START: Duration = Duration::from_millis(250);

/// Any thread may call it, under any lock but the runtime's.
#[derive(Default)]
pub(crate) struct Minder {
    pub crew: Crew,
    wards: Mutex<Wards>,
    chores: Mutex<Vec<(Instant, IdKey, Chore)>>,
    /// Held from reading an incident until its connection knows.
    reading: Mutex<()>,
    wakeup: OnceLock<Wakeup>,
}

/// What is too slow for a thread that polls.
enum Chore {
    Establish,
    Disconnect,
}

impl Minder {
    /// Before its thread starts.
    pub fn prepare(self: &Arc<Self>) -> io::Result<()> {
        let wakeup = Wakeup::new()?;
        self.wakeup.get_or_init(|| wakeup);
        let minder = Arc::downgrade(self);
        self.crew.on_death(move || drop(minder.upgrade().inspect(|minder| minder.wake())));
        Ok(())
    }

    pub fn wake(&self) {
        self.wakeup.get().inspect(|wakeup| wakeup.raise());
    }

    pub fn mind(&self, key: IdKey, life: &Arc<Life>, pair: &QpControl, every: Option<Duration>) {
        let is_sooner = self.wards.lock().add(key, life.clone(), pair, every, Instant::now());
        is_sooner.then(|| self.wake());
    }

    pub fn release(&self, key: IdKey) {
        // The queue pair may end with it, which is slow.
        let _dropped_unlocked = { self.wards.lock().remove(key) };
    }

    /// Acts on what a connection's completions say.
    pub fn hear(&self, key: IdKey, life: &Life, sign: Sign) {
        match sign {
            Sign::Received => self.establish(key, life),
            Sign::Failed(_) if life.now().end.is_some() => {}
            Sign::Failed(WcStatus::Flushed) => {
                self.seek_cause(key);
                self.fail(key, life, WcStatus::Flushed.into(), NAK_HEAD_START);
            }
            Sign::Failed(failure) => {
                use WcStatus::{LocalAccess, LocalLength, RemoteInvalidRequest};
                let may_be_ours_to_nak =
                    matches!(failure, LocalAccess | LocalLength | RemoteInvalidRequest);
                let delay = if may_be_ours_to_nak { NAK_HEAD_START } else { Duration::ZERO };
                self.fail(key, life, failure.into(), delay);
            }
            _ => {}
        }
    }

    /// If the device has said why a connection's queue pair failed, that ends the connection now.
    pub fn seek_cause(&self, key: IdKey) {
        let device = self.wards.lock().device(key);
        device.inspect(|device| _ = self.read_incidents(device));
    }

    pub fn follow(&self, key: IdKey, life: &Life, incident: AsyncEvent) {
        match incident {
            AsyncEvent::FirstPacket => self.establish(key, life),
            _ => self.fail(key, life, Error::new(ErrorKind::Transfer, incident), NAK_HEAD_START),
        }
    }

    fn establish(&self, key: IdKey, life: &Life) {
        if !life.now().confirmed {
            life.confirm();
            self.leave(key, Chore::Establish, Duration::ZERO);
        }
    }

    fn fail(&self, key: IdKey, life: &Life, cause: Error, delay: Duration) {
        life.end(Some(cause));
        self.leave(key, Chore::Disconnect, delay);
    }

    fn leave(&self, key: IdKey, chore: Chore, delay: Duration) {
        self.chores.lock().push((Instant::now() + delay, key, chore));
        self.wake();
    }

    fn read_incidents(&self, device: &Device) -> ibcm_datapath::Result<()> {
        let _reading = self.reading.lock();
        while let Some((qpn, incident)) = device.take_incident()? {
            let ward = self.wards.lock().find(device, qpn);
            ward.inspect(|(key, life)| self.follow(*key, life, incident));
        }
        Ok(())
    }

    /// Waits for anything to do, and reads the incidents that have come.
    fn sleep(&self, devices: &[Device], until: Option<Instant>, broken: &mut Vec<Device>) {
        let Some(wakeup) = self.wakeup.get() else { return };
        let heard = devices.iter().filter(|device| !broken.contains(device));
        let heard: Vec<_> = heard.filter_map(|it| Some((it, it.incidents()?))).collect();
        let descriptors = heard.iter().map(|&(_, fd)| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let mut watched: Vec<_> = descriptors.chain([PollFd::new(wakeup, PollFlags::IN)]).collect();
        let _looked_at_below = poll(&mut watched, time_until(until).as_ref());
        wakeup.clear();
        for (&(device, _), watched) in heard.iter().zip(&watched) {
            let is_gone = watched.revents().intersects(PollFlags::ERR | PollFlags::HUP);
            if is_gone || !watched.revents().is_empty() && self.read_incidents(device).is_err() {
                broken.push(device.clone());
            }
        }
    }
}

/// Runs until the stack stops, or another of its threads dies.
pub(crate) fn mind(runtime: &Runtime) {
    let (minder, mut broken) = (&runtime.minder, Vec::new());
    while minder.crew.casualty().is_none() && !runtime.with(|state, _| state.stopped) {
        let now = Instant::now();
        let chores: Vec<_> = minder.chores.lock().extract_if(.., |chore| chore.0 <= now).collect();
        for (_, key, chore) in chores {
            // Either fails only if the connection is past that point.
            match chore {
                Chore::Establish => _ = runtime.with(|state, now| state.manager.notify(now, key)),
                Chore::Disconnect => _ = runtime.disconnect(key),
            }
        }
        let due = minder.wards.lock().take_due(Instant::now());
        for (key, life) in due {
            life.probe().unwrap_or_else(|cause| minder.fail(key, &life, cause, Duration::ZERO));
        }
        let devices: Vec<_> = runtime.domains.lock().iter().map(|it| it.device().clone()).collect();
        broken.retain(|device| devices.contains(device));
        let more_spares = runtime.spares.tend();
        let next_chore = minder.chores.lock().iter().map(|&(due, ..)| due).min();
        let next_probe = minder.wards.lock().next_due();
        let until = [next_probe, next_chore, more_spares].into_iter().flatten().min();
        minder.sleep(&devices, until, &mut broken);
    }
}
