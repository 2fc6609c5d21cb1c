//! The stand-in adapter's asynchronous events. Each context subscribes, and gets a copy of every
//! event that a test or the sysfs thread reports.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use ibcm_datapath::backend::DeviceEvent;
use ibcm_sys::Wakeup;

#[derive(Default)]
pub(super) struct Events(Mutex<Vec<Weak<Queue>>>);

pub(super) struct Queue {
    unread: Mutex<VecDeque<DeviceEvent>>,
    /// Readable while the queue has an unread event.
    pub wakeup: Wakeup,
}

impl Events {
    pub fn subscribe(&self) -> Arc<Queue> {
        let queue = Arc::new(Queue { unread: Mutex::default(), wakeup: Wakeup::new().unwrap() });
        self.0.lock().unwrap().push(Arc::downgrade(&queue));
        queue
    }

    pub fn send(&self, event: DeviceEvent) {
        for queue in self.0.lock().unwrap().iter().filter_map(Weak::upgrade) {
            let mut unread = queue.unread.lock().unwrap();
            unread.push_back(event);
            queue.wakeup.raise();
        }
    }
}

impl Queue {
    pub fn take(&self) -> Option<DeviceEvent> {
        let mut unread = self.unread.lock().unwrap();
        if unread.len() == 1 {
            self.wakeup.clear();
        }
        unread.pop_front()
    }
}
