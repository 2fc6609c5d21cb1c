//! Moves the program's queue pair from state to state, and handles its vendor options (ECE). The
//! stack supplies the attributes, and libibverbs applies them. `handshake`, `queues` and `convert`
//! call in here.
//!
//! Programs set and destroy `id->qp` by themselves, so it is read anew in each call and never kept.

use std::ffi::c_int;

use ibcm::cm::IdState;
use ibcm::mad::cm::Ece;
use ibcm::mad::{QpAttributes, QpState};
use ibcm_datapath::verbs::abi::{Qp, QpAttr};
use ibcm_datapath::verbs::raw_attributes;
use ibcm_sys::MutexGuard;

use crate::abi::{self, CmId};
use crate::calls::with;
use crate::entry::{given, given_mut};
use crate::error::{Result, check, require};
use crate::identifier::Identifier;
use crate::verbs::verbs;

pub const TO_READY: [QpState; 3] = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];

/// Checks the result of an ECE call. `EOPNOTSUPP` counts as success, because it only means that the
/// device has no vendor options.
fn optional(call: &str, errno: c_int) -> Result<()> {
    check(call, if errno == libc::EOPNOTSUPP { 0 } else { errno })
}

pub fn query_ece(queue_pair: *mut Qp) -> Result<Ece> {
    let mut ece = abi::Ece::default();
    // SAFETY: the caller has it from libibverbs.
    optional("ibv_query_ece", unsafe { (verbs()?.ibv_query_ece)(queue_pair, &mut ece) })?;
    Ok(Ece { vendor: ece.vendor_id, options: ece.options })
}

/// Applies the peer's vendor options to a queue pair. Another vendor's options mean nothing to our
/// device, so then it sets none.
pub fn follow_ece(queue_pair: *mut Qp, ours: Ece, theirs: Ece) -> Result<()> {
    let options = if theirs.vendor == ours.vendor { theirs.options } else { 0 };
    let mut ece = abi::Ece { vendor_id: ours.vendor, options, comp_mask: 0 };
    // SAFETY: the caller has it from libibverbs or from the program.
    optional("ibv_set_ece", unsafe { (verbs()?.ibv_set_ece)(queue_pair, &mut ece) })
}

impl Identifier {
    /// Its queue pair, which `rdma_destroy_qp` leaves alone until the guard is dropped.
    pub fn queue_pair(&self) -> Option<(*mut Qp, MutexGuard<'_, ()>)> {
        let guard = self.using_qp.lock();
        Some((self.public.qp.get(), guard)).filter(|(queue_pair, _)| !queue_pair.is_null())
    }

    pub fn has_queue_pair(&self) -> bool {
        self.queue_pair().is_some()
    }

    /// The attributes that move the ID's queue pair to `state`. An ID that is only bound can have a
    /// queue pair too, which goes to INIT with no remote access rights.
    pub fn qp_attributes(&self, state: QpState) -> Result<QpAttributes> {
        use IdState::{Bound, Listening, ResolvingAddress};
        let has_no_peer = matches!(self.id.state(), Bound | Listening | ResolvingAddress);
        if !has_no_peer || state != QpState::Init || self.is_for_datagrams() {
            return Ok(self.id.qp_attributes(state)?);
        }
        let mut attributes = QpAttributes::for_state(state);
        attributes.port = Some(self.public.port_num.get());
        (attributes.pkey_index, attributes.access) = (Some(0), Some(Default::default()));
        Ok(attributes)
    }

    pub fn modify(&self, queue_pair: *mut Qp, attributes: &QpAttributes) -> Result<()> {
        let (mut raw, mask) = raw_attributes(attributes, self.public.port_num.get());
        // SAFETY: the caller has it from libibverbs or from the program.
        check("ibv_modify_qp", unsafe { (verbs()?.ibv_modify_qp)(queue_pair, &mut raw, mask) })
    }

    /// Moves its queue pair, if it has one, to RTS.
    pub fn make_ready(&self) -> Result<()> {
        let initialised = self.state.lock().initialised;
        let Some((queue_pair, _using)) = self.queue_pair() else { return Ok(()) };
        // SAFETY: the program has it from libibverbs, which keeps its state there.
        let is_in_init = unsafe { (*queue_pair).state } == u32::from(QpState::Init);
        let initialised = initialised.filter(|_| is_in_init);
        self.id.make_ready(
            |init| initialised == Some((queue_pair.addr(), init.port, init.pkey_index)),
            |attributes| self.modify(queue_pair, attributes),
        )
    }

    /// Moves the ID's queue pair, if it has one, to ERR.
    pub fn flush(&self) -> Result<()> {
        let Some((queue_pair, _using)) = self.queue_pair() else { return Ok(()) };
        self.modify(queue_pair, &QpAttributes::for_state(QpState::Error))
    }
}

export! { "1.2"
    fn rdma_init_qp_attr(id: *const CmId, attributes: *mut QpAttr, mask: *mut c_int) -> c_int {
        // SAFETY: the program's promise. It may have set only the state.
        unsafe {
            with("rdma_init_qp_attr", id, |identifier| {
                require(!attributes.is_null() && !mask.is_null(), "the attributes or the mask are null")?;
                identifier.device()?;
                let wanted = identifier.qp_attributes((&raw const (*attributes).qp_state).read().into())?;
                let (raw, bits) = raw_attributes(&wanted, identifier.public.port_num.get());
                // Programs that are older than `rate_limit` have no room for it.
                let length = std::mem::offset_of!(QpAttr, rate_limit);
                attributes.cast::<u8>().copy_from_nonoverlapping((&raw const raw).cast(), length);
                mask.write(bits);
                Ok(())
            })
        }
    }
}

export! { "1.3"
    fn rdma_set_local_ece(id: *const CmId, ece: *const abi::Ece) -> c_int {
        // SAFETY: the program's promise.
        unsafe {
            with("rdma_set_local_ece", id, |identifier| {
                let ece = given("the ECE", ece)?;
                require(!identifier.has_queue_pair(), "the ID has a queue pair, whose options count")?;
                require(ece.vendor_id != 0 && ece.comp_mask == 0, "the ECE has no vendor, or has a comp_mask")?;
                identifier.state.lock().our_ece = Ece { vendor: ece.vendor_id & 0xff_ffff, options: ece.options };
                Ok(())
            })
        }
    }

    fn rdma_get_remote_ece(id: *const CmId, ece: *mut abi::Ece) -> c_int {
        // SAFETY: the program's promise.
        unsafe {
            with("rdma_get_remote_ece", id, |identifier| {
                require(!identifier.has_queue_pair(), "the ID has a queue pair, which has taken the options")?;
                let theirs = identifier.state.lock().their_ece;
                *given_mut("the ECE", ece)? = abi::Ece { vendor_id: theirs.vendor, options: theirs.options, comp_mask: 0 };
                Ok(())
            })
        }
    }
}
