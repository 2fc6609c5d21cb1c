//! `rdma_set_option`, which maps each option to a setting of the stack's ID. The states and queue
//! pair types that allow an option are those of Linux's `rdma_set_reuseaddr`, `rdma_set_afonly` and
//! `rdma_set_ack_timeout`.

use std::ffi::{c_int, c_void};

use ibcm::PathRecord;
use ibcm::cm::IdState;
use ibcm::mad::{Lid, Timeout};
use ibcm_datapath::verbs::abi::IBV_QPT_RC;

use crate::abi::{self, CmId, PathData};
use crate::calls::with;
use crate::entry::bytes;
use crate::error::{Error, Result, require};
use crate::identifier::Identifier;

fn sized<const N: usize>(value: &[u8]) -> Result<[u8; N]> {
    value
        .try_into()
        .map_err(|_| Error::invalid(format!("the option takes {N} bytes, not {}", value.len())))
}

fn flag(value: &[u8]) -> Result<bool> {
    Ok(c_int::from_ne_bytes(sized(value)?) != 0)
}

impl Identifier {
    fn set_option(&self, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
        let state = self.id.state();
        match (level, name) {
            (abi::RDMA_OPTION_ID, abi::RDMA_OPTION_ID_TOS) => {
                let [type_of_service] = sized(value)?;
                self.id.configure(|options| {
                    (options.type_of_service, options.uses_default_tos) = (type_of_service, false)
                })?;
            }
            (abi::RDMA_OPTION_ID, abi::RDMA_OPTION_ID_REUSEADDR) => {
                let reuses = flag(value)?;
                require(
                    state == IdState::Idle || reuses && state != IdState::Listening,
                    "it is too late for that",
                )?;
                self.id.configure(|options| options.sharing.reuse_address = reuses)?;
            }
            (abi::RDMA_OPTION_ID, abi::RDMA_OPTION_ID_AFONLY) => {
                let is_only = flag(value)?;
                require(
                    matches!(state, IdState::Idle | IdState::Bound),
                    "it is too late for that",
                )?;
                self.id.configure(|options| options.sharing.ipv6_only = is_only)?;
            }
            (abi::RDMA_OPTION_ID, abi::RDMA_OPTION_ID_ACK_TIMEOUT) => {
                let [exponent] = sized(value)?;
                require(
                    [IBV_QPT_RC, abi::IBV_QPT_XRC_SEND].contains(&self.public.qp_type.get()),
                    "its queue pair awaits no ACKs",
                )?;
                self.id.configure(|options| {
                    options.ack_timeout = Some(Timeout::from_exponent(exponent))
                })?;
            }
            (abi::RDMA_OPTION_IB, abi::RDMA_OPTION_IB_PATH) => self.set_path(value)?,
            _ => return Err(Error::new(libc::ENOSYS, "there is no such option")),
        }
        Ok(())
    }

    /// Sets the route from an array of `ibv_path_data`. Like Linux's `ucma_set_ib_path`, it takes
    /// the first entry that is GMP, primary and bidirectional. A `ROUTE_RESOLVED` event follows.
    pub fn set_path(&self, value: &[u8]) -> Result<()> {
        self.device()?;
        let (entries, rest) = value.as_chunks::<{ size_of::<PathData>() }>();
        require(rest.is_empty(), "the value is no array of ibv_path_data")?;
        let entry =
            entries.iter().find(|entry| entry.starts_with(&abi::PATH_FOR_ALL.to_ne_bytes()));
        let record = entry.and_then(|entry| {
            PathRecord::from_bytes(&entry[std::mem::offset_of!(PathData, path)..])
        });
        let mut path =
            record.ok_or_else(|| Error::invalid("no path is GMP, primary and bidirectional"))?.path;
        // Programs copy the record of a request, whose LIDs mean nothing on RoCE.
        if path.source_lid == Lid::PERMISSIVE {
            (path.source_lid, path.destination_lid) = (Lid(0), Lid(0));
        }
        Ok(self.id.set_route(path)?)
    }
}

export! { "1.0"
    fn rdma_set_option(id: *const CmId, level: c_int, name: c_int, value: *const c_void, length: usize) -> c_int {
        const LONGEST: usize = 1 << 20;
        // SAFETY: the program's promise.
        unsafe {
            with("rdma_set_option", id, |identifier| {
                require(length <= LONGEST, "the value is too long")?;
                if value.is_null() && length > 0 {
                    return Err(Error::new(libc::EFAULT, "the value is null"));
                }
                identifier.set_option(level, name, bytes(value, length))
            })
        }
    }
}
