//! NodeRecord, with which the client asks whether a port exists, or which node has a LID. OpenSM's
//! layout is `ib_node_record_t`.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U64};

use super::record::Record;
use crate::{Guid, Lid};

/// A port that the subnet manager knows: those fields of a NodeRecord that identify it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeRecord {
    /// Its first LID.
    pub lid: Lid,
    /// Its device.
    pub node_guid: Guid,
    /// The lower half of its first GID.
    pub port_guid: Guid,
}

impl NodeRecord {
    /// The component mask that selects by `lid`.
    pub const BY_LID: u64 = 1;
    /// The mask of a query that names only [`port_guid`](Self::port_guid).
    pub const BY_PORT_GUID: u64 = 1 << 8;
}

layout! {
    pub(super) struct NodeLayout {
        lid: U16,
        kind_and_system: [u8; 14],
        node_guid: U64,
        port_guid: U64,
        model: [u8; 12],
        description: [u8; 64],
    }
}

impl Record for NodeRecord {
    type Layout = NodeLayout;

    fn parse(wire: &NodeLayout) -> Self {
        Self {
            lid: Lid(wire.lid.get()),
            node_guid: Guid(wire.node_guid.get()),
            port_guid: Guid(wire.port_guid.get()),
        }
    }

    fn encode(&self) -> NodeLayout {
        NodeLayout {
            lid: self.lid.0.into(),
            node_guid: self.node_guid.0.into(),
            port_guid: self.port_guid.0.into(),
            ..FromZeros::new_zeroed()
        }
    }
}
