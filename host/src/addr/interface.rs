//! Reads what a network interface decides for RoCE paths: the MTU, and the service level for each
//! type of service.
//!
//! The service level is the Ethernet priority. It comes from the mqprio qdisc or the VLAN's egress
//! map, as in Linux's `iboe_tos_to_sl`. `roce` caches the result.

use std::io;

use ibcm_mad::Mtu;
use netlink_packet_core::Nla;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVlan, LinkAttribute, LinkInfo, LinkMessage, VlanQosMapping,
};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};

use crate::addr::Routes;

/// The kernel's packet priority for each value of the throughput and delay bits.
const PRIORITIES: [u32; 4] = [0, 2, 6, 4];

/// The service level for each of [`PRIORITIES`].
type Levels = [u8; 4];

/// A network interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    /// The largest RoCE payload that fits its frames.
    pub mtu: Option<Mtu>,
    levels: Levels,
}

impl Interface {
    /// The service level for a type of service.
    pub fn service_level(&self, type_of_service: u8) -> u8 {
        self.levels[usize::from(type_of_service >> 3 & 3)]
    }
}

impl Routes {
    /// The interface with this name.
    pub fn interface(&self, name: &str) -> io::Result<Interface> {
        let link = self.link(self.interface_index(name)?)?;
        let mtu = link.attributes.iter().find_map(|attribute| match *attribute {
            LinkAttribute::Mtu(mtu) => Mtu::over_ethernet(mtu as usize),
            _ => None,
        });
        let deciding = match kind(&link) {
            Some(InfoKind::MacVlan | InfoKind::MacVtap | InfoKind::IpVlan | InfoKind::MacSec) => {
                self.parent(&link)
            }
            None | Some(InfoKind::Vlan) => None,
            Some(_) => self.first_slave(&link)?,
        };
        Ok(Interface { mtu, levels: self.levels(deciding.as_ref().unwrap_or(&link))? })
    }

    /// An interface's service levels. A VLAN uses its parent's traffic classes if there are any,
    /// and otherwise its own egress map.
    fn levels(&self, link: &LinkMessage) -> io::Result<Levels> {
        if kind(link) != Some(&InfoKind::Vlan) {
            return Ok(self.traffic_classes(link)?.unwrap_or_default());
        }
        let of_parent = self.parent(link).map(|parent| self.traffic_classes(&parent));
        Ok(of_parent.transpose()?.flatten().unwrap_or_else(|| egress_map(link)))
    }

    /// The interface on which `link` was made, unless that is in another namespace.
    fn parent(&self, link: &LinkMessage) -> Option<LinkMessage> {
        let is_foreign =
            link.attributes.iter().any(|it| matches!(it, LinkAttribute::LinkNetNsId(_)));
        link.attributes.iter().find_map(|attribute| match *attribute {
            LinkAttribute::Link(index) if !is_foreign => self.link(index).ok(),
            _ => None,
        })
    }

    fn first_slave(&self, link: &LinkMessage) -> io::Result<Option<LinkMessage>> {
        let (mut request, master) =
            (LinkMessage::default(), LinkAttribute::Controller(link.header.index));
        request.attributes.push(master.clone());
        Ok(self.dump(RouteNetlinkMessage::GetLink(request))?.into_iter().find_map(|entry| {
            match entry {
                RouteNetlinkMessage::NewLink(slave) if slave.attributes.contains(&master) => {
                    Some(slave)
                }
                _ => None,
            }
        }))
    }

    /// The interface's map from priority to traffic class, if its root qdisc is mqprio.
    fn traffic_classes(&self, link: &LinkMessage) -> io::Result<Option<Levels>> {
        if !link.attributes.contains(&LinkAttribute::Qdisc("mqprio".into())) {
            return Ok(None);
        }
        let all = self.dump(RouteNetlinkMessage::GetQueueDiscipline(TcMessage::default()))?;
        let root = (link.header.index as i32, TcHandle::ROOT);
        Ok(all.iter().find_map(|entry| match entry {
            RouteNetlinkMessage::NewQueueDiscipline(qdisc)
                if (qdisc.header.index, qdisc.header.parent) == root =>
            {
                mqprio_map(qdisc)
            }
            _ => None,
        }))
    }
}

fn info(link: &LinkMessage) -> impl Iterator<Item = &LinkInfo> {
    link.attributes.iter().flat_map(|attribute| match attribute {
        LinkAttribute::LinkInfo(info) => &info[..],
        _ => &[],
    })
}

fn kind(link: &LinkMessage) -> Option<&InfoKind> {
    info(link).find_map(|entry| if let LinkInfo::Kind(kind) = entry { Some(kind) } else { None })
}

/// `tc_mqprio_qopt` starts with the number of classes, and then has the class of each priority.
fn mqprio_map(qdisc: &TcMessage) -> Option<Levels> {
    let option = qdisc.attributes.iter().find_map(|attribute| match attribute {
        TcAttribute::Options(options) => options.first(),
        _ => None,
    })?;
    let mut bytes = vec![0; option.value_len()];
    option.emit_value(&mut bytes);
    let [count, classes @ ..] = *bytes.first_chunk::<17>()?;
    (count > 0).then(|| PRIORITIES.map(|priority| classes[priority as usize] & 0xf))
}

fn egress_map(vlan: &LinkMessage) -> Levels {
    let mut levels = Levels::default();
    for entry in info(vlan) {
        let LinkInfo::Data(InfoData::Vlan(settings)) = entry else { continue };
        for setting in settings {
            let InfoVlan::EgressQos(mappings) = setting else { continue };
            for mapping in mappings {
                if let VlanQosMapping::Mapping(from, to) = *mapping
                    && let Some(index) = PRIORITIES.iter().position(|&priority| priority == from)
                {
                    levels[index] = (to & 7) as u8;
                }
            }
        }
    }
    levels
}

#[cfg(test)]
#[test]
fn a_vlans_egress_map_gives_the_service_level() {
    let map = [(2, 3), (6, 5)].map(|(from, to)| VlanQosMapping::Mapping(from, to));
    let info = [LinkInfo::Data(InfoData::Vlan(vec![InfoVlan::EgressQos(map.into())]))];
    let mut link = LinkMessage::default();
    link.attributes.push(LinkAttribute::LinkInfo(info.into()));
    let vlan = Interface { levels: egress_map(&link), mtu: None };
    assert_eq!([0, 0x08, 0x10, 0x18, 0x68].map(|tos| vlan.service_level(tos)), [0, 3, 5, 0, 3]);
}
