//! The kinds of query, and the MAD that asks each. `send` fills in the transaction ID.

use ibcm_mad::sa::{ClassPortInfo, InformInfo, Method, NodeRecord, PathMask, PathRecord};
use ibcm_mad::sa::{SaMad, Trap};
use ibcm_mad::{Gid, Guid, Lid, Pkey, ServiceId};

use crate::{Class, MemberCall, MemberMethod, PathQuery, SaError};

/// What makes two path queries the same. The cache relies on the destination being first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PathKey {
    pub destination: Gid,
    source: Gid,
    pkey: Pkey,
    service_id: Option<ServiceId>,
    class: Option<Class>,
    all: bool,
}

impl PathKey {
    pub fn new(query: &PathQuery, by_service: bool) -> Self {
        let PathQuery { source, destination, pkey, service_id, class, all } = *query;
        // An answer that all services share must not have been chosen for one of them.
        let service_id = by_service.then_some(service_id);
        let class = (!matches!(class, Class::Qos(0) | Class::Traffic(0))).then_some(class);
        Self { destination, source, pkey, service_id, class, all }
    }

    /// The first of all keys with this destination.
    pub fn first_for(destination: Gid) -> Self {
        Self { destination, ..Self::default() }
    }

    pub fn no_path(&self) -> SaError {
        SaError::NoPath { destination: self.destination, pkey: self.pkey }
    }

    /// The destination's GUID, if it is in our subnet, whose ports the SA would know.
    pub fn local_guid(&self) -> Option<Guid> {
        const LINK_LOCAL: u128 = 0xfe80 << 48;
        let [ours, theirs] = [self.source, self.destination].map(|gid| u128::from_be_bytes(gid.0));
        [ours >> 64, LINK_LOCAL].contains(&(theirs >> 64)).then_some(Guid(theirs as u64))
    }

    /// The PathRecord query. It names the fields that Linux's `cma_query_ib_route` names, but
    /// leaves out the service ID and the class unless the key has them.
    fn request(&self, has_qos: bool) -> SaMad {
        const MAX_PATHS: u8 = 127;
        let (method, path_count) =
            if self.all { (Method::GetTable, MAX_PATHS) } else { (Method::Get, 1) };
        let mut record = PathRecord { reversible: true, path_count, ..PathRecord::default() };
        record.path.source = self.source;
        record.path.destination = self.destination;
        record.path.pkey = self.pkey;
        let mut mask = PathMask::SOURCE | PathMask::DESTINATION | PathMask::PKEY;
        mask |= PathMask::REVERSIBLE | PathMask::PATH_COUNT;
        if let Some(service_id) = self.service_id {
            record.service_id = service_id;
            mask |= PathMask::SERVICE_ID;
        }
        match self.class {
            Some(Class::Qos(class)) if has_qos => {
                record.qos_class = class;
                mask |= PathMask::QOS_CLASS;
            }
            Some(Class::Traffic(class)) => {
                record.path.traffic_class = class;
                mask |= PathMask::TRAFFIC_CLASS;
            }
            Some(Class::Qos(_)) | None => {}
        }
        SaMad::request(0, method, mask.bits(), record)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum QueryKind {
    Paths(PathKey),
    Member(MemberCall),
    Node(Lid),
    Subscription(Trap),
}

impl QueryKind {
    /// Whether one answer serves all who ask it. A join must not share one from before a leave.
    pub fn is_shared(&self) -> bool {
        !matches!(self, Self::Member(call) if call.method != MemberMethod::Get)
    }

    /// The query's first request. `has_qos` is `None` until the SA has been asked, and a path query
    /// with a QoS class then starts by asking for ClassPortInfo.
    pub fn first_request(&self, has_qos: Option<bool>) -> SaMad {
        match (self, has_qos) {
            (Self::Paths(PathKey { class: Some(Class::Qos(_)), .. }), None) => {
                SaMad::request(0, Method::Get, 0, ClassPortInfo::default())
            }
            (Self::Paths(key), _) => key.request(has_qos == Some(true)),
            (Self::Member(call), _) => {
                let method = match call.method {
                    MemberMethod::Get => Method::Get,
                    MemberMethod::Set => Method::Set,
                    MemberMethod::Delete => Method::Delete,
                };
                SaMad::request(0, method, call.mask.bits(), call.record)
            }
            (&Self::Node(lid), _) => {
                let record = NodeRecord { lid, ..NodeRecord::default() };
                SaMad::request(0, Method::Get, NodeRecord::BY_LID, record)
            }
            (Self::Subscription(trap), _) => subscription(*trap, true),
        }
    }
}

pub(crate) fn subscription(trap: Trap, subscribe: bool) -> SaMad {
    SaMad::request(0, Method::Set, 0, InformInfo::for_trap(trap, subscribe))
}

/// Asks whether a port exists, since "no records" does not say why there is no path.
pub(crate) fn port_lookup(port_guid: Guid) -> SaMad {
    let record = NodeRecord { port_guid, ..NodeRecord::default() };
    SaMad::request(0, Method::Get, NodeRecord::BY_PORT_GUID, record)
}
