//! Attaching a datagram queue pair to multicast groups, and detaching it.
//!
//! The device is asked once for each group, however many `Attachment`s there are. Joining the group
//! at the subnet administrator is a separate step, which this crate does not take.

use ibcm_mad::{Gid, Lid};

use super::groups::Group;
use crate::{Error, QpControl, Result};

/// Keeps a queue pair alive and attached to a multicast group (`ibv_attach_mcast`).
/// Dropping the last one for that group detaches it.
#[derive(Debug)]
#[must_use = "dropping it detaches the queue pair"]
#[doc(alias = "ibv_detach_mcast")]
pub struct Attachment {
    control: QpControl,
    gid: Gid,
}

impl QpControl {
    /// Attaches a datagram queue pair to a group that its port has joined. On RoCE `lid` is 0. If
    /// the queue pair is attached to the group under another LID, it moves to this one, and the
    /// earlier attachments follow.
    ///
    /// # Errors
    ///
    /// [`Error::NotForDatagrams`] if the queue pair is not UD, and [`Error::Device`] if the device
    /// refuses. After a refusal it tries to restore the earlier LID.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_group(&self, gid: Gid, lid: Lid) -> Result<Attachment> {
        self.change_group(gid, |group| {
            let before = group.attached;
            if let Err(error) = self.set_attached(gid, group, Some(lid)) {
                // The first error is the one to report.
                let _ = self.set_attached(gid, group, before);
                return Err(error);
            }
            group.guards += 1;
            Ok(())
        })?;
        Ok(Attachment { control: self.clone(), gid })
    }

    fn change_group(&self, gid: Gid, change: impl FnOnce(&mut Group) -> Result<()>) -> Result<()> {
        let mut groups = self.groups().ok_or(Error::NotForDatagrams)?.lock();
        let group = groups.entry(gid).or_default();
        let changed = change(group);
        if group.guards == 0 && group.attached.is_none() {
            groups.remove(&gid);
        }
        changed
    }

    fn set_attached(&self, gid: Gid, group: &mut Group, wanted: Option<Lid>) -> Result<()> {
        let backend = self.device().backend();
        if let Some(old) = group.attached.filter(|&old| Some(old) != wanted) {
            // SAFETY: we keep the queue pair alive, and it is attached.
            unsafe { backend.detach_group(self.handle(), gid, old) }
                .map_err(|cause| Error::system("detach from a multicast group", cause))?;
            group.attached = None;
        }
        if let (None, Some(new)) = (group.attached, wanted) {
            // SAFETY: we keep the queue pair alive, and it is not attached.
            unsafe { backend.attach_group(self.handle(), gid, new) }
                .map_err(|cause| Error::system("attach to a multicast group", cause))?;
            group.attached = wanted;
        }
        Ok(())
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // If the device refuses, the queue pair stays attached.
        let _ = self.control.change_group(self.gid, |group| {
            group.guards -= 1;
            if group.guards == 0 {
                self.control.set_attached(self.gid, group, None)
            } else {
                Ok(())
            }
        });
    }
}
