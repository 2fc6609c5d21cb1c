//! Joins and leaves multicast groups. When the program reads a join's event, the ID's queue pair is
//! attached to the group unless the join is send-only, as in rdma-core's `ucma_process_join`. The
//! stack joins a group only once for each ID, so repeated joins are counted here.

use std::ffi::c_int;
use std::time::Duration;

use ibcm::cm::IdState;
use ibcm::mad::Qpn;
use ibcm::{Address, ErrorKind, Group};
use ibcm_datapath::verbs::raw_address;
use libc::sockaddr;

use crate::abi::{self, CmId, JoinAttr, Opaque};
use crate::addresses;
use crate::calls::{start, with};
use crate::entry::given;
use crate::error::{Error, Result, check, require};
use crate::event::Event;
use crate::identifier::{Identifier, Membership, State};
use crate::verbs::verbs;

const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

impl Identifier {
    unsafe fn join(
        &self,
        address: *const sockaddr,
        send_only: bool,
        context: Opaque,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let group = unsafe { addresses::read(address) }?.with_port(0);
        self.device()?;
        require(self.is_for_datagrams(), "only an ID for datagrams can join")?;
        require(
            matches!(self.id.state(), IdState::Bound | IdState::AddressResolved),
            "the ID is past resolving its address",
        )?;
        // Hold the lock until the join is recorded, as another thread may take its event.
        let mut state = self.state.lock();
        let joined = self.start_join(group, send_only);
        let earlier = state.groups.get_mut(&group).filter(|it| it.send_only == send_only);
        match (joined, earlier) {
            (Err(error), Some(membership)) if error.kind() == ErrorKind::AddressInUse => {
                membership.contexts.push(context);
                membership.unreported += 1;
                self.id.announce_group(group);
            }
            (joined, _) => {
                joined?;
                let contexts = vec![context];
                let membership = Membership { contexts, unreported: 1, send_only, attached: None };
                state.groups.insert(group, membership);
            }
        }
        Ok(())
    }

    fn start_join(&self, group: Address, send_only: bool) -> ibcm::Result<()> {
        if send_only {
            self.id.join_send_only(group, JOIN_TIMEOUT)
        } else {
            self.id.join(group, JOIN_TIMEOUT)
        }
    }

    pub fn detach(&self, membership: &mut Membership) {
        if let (Some(group), Some((queue_pair, _using)), Ok(verbs)) =
            (membership.attached.take(), self.queue_pair(), verbs())
        {
            // SAFETY: the queue pair is the program's, which may have detached it already.
            let _ = unsafe { (verbs.ibv_detach_mcast)(queue_pair, &group.gid.into(), group.lid.0) };
        }
    }

    fn attach(&self, membership: &mut Membership, group: Group) -> Result<()> {
        membership.attached = Some(group).filter(|_| !membership.send_only);
        let Some((queue_pair, _using)) = self.queue_pair().filter(|_| !membership.send_only) else {
            return Ok(());
        };
        // SAFETY: the queue pair is the program's.
        check("ibv_attach_mcast", unsafe {
            (verbs()?.ibv_attach_mcast)(queue_pair, &group.gid.into(), group.lid.0)
        })
    }

    /// Fills in a join's event and attaches the queue pair. Returns the event's type, or `None` if
    /// the program has left the group in the meantime.
    pub fn describe_join(
        &self,
        event: &mut Event,
        address: Address,
        outcome: ibcm::Result<Group>,
    ) -> Option<u32> {
        let state = &mut *self.state.lock();
        let membership = state.groups.get_mut(&address)?;
        let join = membership.contexts.len() - membership.unreported.max(1);
        event.public.param.ud.private_data = membership.contexts[join];
        event.mark(&mut state.unacknowledged, (address, join));
        membership.unreported = membership.unreported.saturating_sub(1);
        if membership.unreported > 0 && outcome.is_ok() {
            self.id.announce_group(address);
        } else if membership.unreported > 0 {
            // The stack forgets a group whose join failed, so the next pending join starts again.
            let started = self.start_join(address, membership.send_only);
            started.unwrap_or_else(|error| _ = Error::from(error).log("rdma_join_multicast"));
        }
        self.detach(membership);
        let attached = outcome.map_err(Error::from).and_then(|group| {
            event.public.param.ud.ah_attr = raw_address(group.address, self.public.port_num.get());
            (event.public.param.ud.qp_num, event.public.param.ud.qkey) =
                (Qpn::MULTICAST.0, group.qkey);
            self.attach(membership, group)
        });
        Some(event.either(
            attached,
            abi::RDMA_CM_EVENT_MULTICAST_JOIN,
            abi::RDMA_CM_EVENT_MULTICAST_ERROR,
        ))
    }

    /// Undoes the latest join, and waits for its events, after which its context may be freed.
    fn leave(&self, group: Address) -> Result<()> {
        let mut state = self.state.lock();
        let join = Some((group, self.undo_join(&mut state, group)?));
        // A synchronous ID holds its last event itself.
        let reported = if state.is_synchronous { 0 } else { state.reported };
        drop(state);
        self.await_acknowledgements("rdma_leave_multicast", |it| {
            it.join == join && it.serial < reported
        });
        Ok(())
    }

    /// Undoes the latest join of a group, and returns its index among that group's joins.
    fn undo_join(&self, state: &mut State, group: Address) -> Result<usize> {
        if let Some(shared) = state.groups.get_mut(&group).filter(|it| it.contexts.len() > 1) {
            shared.contexts.pop();
            // Withdraw this join's pending event, unless it also has to report a change in the
            // group.
            let is_known = |now| shared.send_only || shared.attached == Some(now);
            if shared.unreported == 1 && self.id.group(group).is_some_and(is_known) {
                self.id.withdraw_announcement(group);
            }
            shared.unreported = shared.unreported.saturating_sub(1);
            return Ok(shared.contexts.len());
        }
        let membership = state.groups.remove(&group);
        self.detach(
            &mut membership
                .ok_or_else(|| Error::new(libc::EADDRNOTAVAIL, "that group has not been joined"))?,
        );
        // The stack does not know the group if its join failed.
        let _ = self.id.leave(group);
        Ok(0)
    }
}

export! { "1.0"
    fn rdma_join_multicast(id: *const CmId, address: *const sockaddr, context: Opaque) -> c_int {
        // SAFETY: the program's promise.
        unsafe { start("rdma_join_multicast", id, |identifier| identifier.join(address, false, context)) }
    }

    fn rdma_leave_multicast(id: *const CmId, address: *const sockaddr) -> c_int {
        // SAFETY: the program's promise.
        unsafe { with("rdma_leave_multicast", id, |identifier| identifier.leave(addresses::read(address)?.with_port(0))) }
    }
}

export! { "1.1"
    fn rdma_join_multicast_ex(id: *const CmId, wanted: *const JoinAttr, context: Opaque) -> c_int {
        const BOTH: u32 = abi::RDMA_CM_JOIN_MC_ATTR_ADDRESS | abi::RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        // SAFETY: the program's promise.
        unsafe {
            start("rdma_join_multicast_ex", id, |identifier| {
                let wanted = given("the attributes", wanted)?;
                if wanted.comp_mask > BOTH {
                    return Err(Error::new(libc::ENOTSUP, "comp_mask has bits that have no meaning"));
                }
                require(wanted.comp_mask == BOTH, "both the address and the flags are needed")?;
                require(wanted.join_flags <= abi::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, "there is no such join flag")?;
                identifier.join(wanted.addr, wanted.join_flags == abi::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, context)
            })
        }
    }
}
