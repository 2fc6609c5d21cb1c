//! The UD queue pair on which an `Interface` sends and receives its ARP and ND frames.

use std::time::Instant;

use ibcm_datapath::{
    AddressCache, Attachment, Bell, CompletionQueue, DatagramQueuePair, Destination, Device,
    HEADER_ROOM, Pool, QueueSizes, Sender,
};
use ibcm_mad::{AddressVector, QpAttributes, QpState, Qpn};
use ibcm_mcast::Group;

use crate::Result;

const DEPTH: u32 = 128;
/// Other hosts' IP broadcasts arrive too, and one that does not fit would fail the queue pair.
const LARGEST_FRAME: usize = 4096;
const LARGEST_OWN_FRAME: usize = 256;
const CACHED_ADDRESSES: usize = 256;

pub(crate) struct Wire {
    queue_pair: DatagramQueuePair<()>,
    completions: CompletionQueue<()>,
    addresses: AddressCache,
    /// The buffers for sends, and those for receives.
    pools: [Pool; 2],
    port: u8,
    pkey_index: u16,
    /// Known once a group is joined. Until then the queue pair is in RESET.
    qkey: Option<u32>,
}

impl Wire {
    pub fn new(device: &Device, port: u8, pkey_index: u16) -> Result<Self> {
        let (domain, sizes) =
            (device.create_domain()?, QueueSizes::default().sends(DEPTH).receives(DEPTH));
        let mut completions = CompletionQueue::new(device, sizes.completions())?;
        let queue_pair = DatagramQueuePair::new(&domain, &mut completions, &sizes)?;
        let pool = |size| domain.pool(DEPTH as usize, size);
        let pools = [pool(LARGEST_OWN_FRAME)?, pool(HEADER_ROOM + LARGEST_FRAME)?];
        let addresses = AddressCache::new(&domain, port, CACHED_ADDRESSES);
        completions.arm()?;
        Ok(Self { queue_pair, completions, addresses, pools, port, pkey_index, qkey: None })
    }

    pub fn qpn(&self) -> Qpn {
        self.queue_pair.number()
    }

    pub fn bell(&self) -> Bell {
        self.completions.bell()
    }

    /// Brings the queue pair to RTS and posts its receives, or later changes its Q_Key.
    pub fn start(&mut self, qkey: u32) -> Result<()> {
        if self.qkey.is_none() {
            for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
                let attributes =
                    QpAttributes::for_datagrams(state, self.port, self.pkey_index, qkey);
                self.queue_pair.control().modify(&attributes)?;
            }
            self.qkey = Some(qkey);
            while let Ok(buffer) = self.pools[1].take() {
                self.queue_pair.post_recv(buffer, ()).map_err(|refused| refused.error)?;
            }
        } else if self.qkey != Some(qkey) {
            let mut attributes = QpAttributes::for_state(QpState::ReadyToSend);
            attributes.qkey = Some(qkey);
            self.queue_pair.control().modify(&attributes)?;
            self.qkey = Some(qkey);
        }
        Ok(())
    }

    pub fn attach(&self, group: &Group) -> Result<Attachment> {
        Ok(self.queue_pair.control().attach_group(group.gid, group.lid)?)
    }

    /// A frame that cannot be sent is lost, as on any link.
    pub fn send(&mut self, frame: &[u8], address: &AddressVector, qpn: Qpn) {
        let mut send = || -> ibcm_datapath::Result<()> {
            let mut buffer = self.pools[0].take()?;
            buffer.fill_from(frame)?;
            let to = Destination {
                handle: self.addresses.get(address)?,
                qpn,
                qkey: self.qkey.unwrap_or(0),
            };
            Ok(self.queue_pair.send(buffer, &to, None, ())?)
        };
        send().unwrap_or_else(|cause| tracing::debug!("an IPoIB frame was not sent: {cause}"));
    }

    /// Takes a queue's worth at most, so that a flood cannot hold the receiving thread.
    pub fn receive(&mut self, mut take: impl FnMut(&[u8], Sender)) {
        let bell = self.bell();
        if let Err(cause) = bell.wait(Some(Instant::now())).and_then(|_| self.completions.arm()) {
            return tracing::debug!("cannot wait for IPoIB frames: {cause}");
        }
        let mut count = 0;
        for mut done in self.completions.poll().take(DEPTH as usize) {
            count += 1;
            if let Some((sender, buffer)) = done.sender().zip(done.take_buffer()) {
                take(&buffer[HEADER_ROOM..], sender);
                // If the post fails, the queue pair carries on with one receive fewer.
                let _ = self.queue_pair.post_recv(buffer, ());
            }
        }
        // More may be waiting, so the descriptor is made readable again.
        if count == DEPTH {
            bell.ring();
        }
    }
}
