//! `devices`: lists each port, its GIDs, and whether ibcm can run its CM there. It opens a stack
//! and prints what `Stack::ports` reports.

use ibcm::PortReport;
use ibcm::mad::port::{GidEntry, GidKind, LinkLayer};
use serde_json::{Value, json};

use crate::{Context, Result};

pub fn run(context: &Context) -> Result<()> {
    let ports = context.open()?.ports();
    let text: Vec<_> = ports.iter().map(describe).collect();
    let json: Vec<_> = ports.iter().map(to_json).collect();
    context.result(text.join("\n\n"), json!({ "ports": json }))
}

fn describe(port: &PortReport) -> String {
    let mut facts = Vec::new();
    if let Some(status) = port.status {
        facts.extend([status.state.to_string(), status.link_layer.to_string()]);
        facts.extend(status.mtu.bytes().map(|bytes| format!("MTU {bytes}")));
        if status.link_layer == LinkLayer::InfiniBand {
            facts.push(format!("LID {}, SM at LID {}", status.lid, status.sm_lid));
        }
        facts.push(format!("node GUID {}", status.node_guid));
    }
    let cm = port.obstacle.as_ref().map_or("available".into(), |why| format!("unavailable: {why}"));
    let mut lines = vec![format!("{}  {}", port.name, facts.join(", ")), format!("  CM     {cm}")];
    if let Some(reach) = &port.reach {
        lines.push(format!("  To     {}", reach.reaches()));
        lines.push(format!("  From   {}", reach.reached_by()));
    }
    lines.extend(port.gids.iter().map(|entry| {
        let interface = entry.interface.as_deref().unwrap_or_default().escape_debug();
        let line = format!("  GID {:<3}{:<27} {}  {interface}", entry.index, entry.gid, entry.kind);
        line.trim_end().to_owned()
    }));
    if port.status.is_some_and(|status| status.link_layer == LinkLayer::InfiniBand) {
        lines.push(format!("  P_Keys {}", strings(&port.pkeys).join(" ")));
        lines.extend(port.addresses.iter().map(|ip| format!("  IP     {ip}")));
    }
    lines.join("\n")
}

fn to_json(port: &PortReport) -> Value {
    let gid = |entry: &GidEntry| {
        json!({
            "index": entry.index,
            "gid": entry.gid.to_string(),
            "type": entry.kind.to_string(),
            "address": (entry.kind != GidKind::InfiniBand).then(|| entry.gid.to_ip().to_string()),
            "interface": entry.interface,
        })
    };
    json!({
        "name": port.name,
        "state": port.status.map(|status| status.state.to_string()),
        "link_layer": port.status.map(|status| status.link_layer.to_string()),
        "mtu": port.status.and_then(|status| status.mtu.bytes()),
        "node_guid": port.status.map(|status| status.node_guid.to_string()),
        "lid": port.status.map(|status| status.lid.0),
        "sm_lid": port.status.map(|status| status.sm_lid.0),
        "pkeys": strings(&port.pkeys),
        "addresses": strings(&port.addresses),
        "cm_available": port.obstacle.is_none(),
        "obstacle": port.obstacle.as_ref().map(ToString::to_string),
        "reach": port.reach.as_ref().map(|reach| json!({
            "to_linux": reach.reaches_linux(),
            "from_linux": reach.owns_class(),
            "to": reach.reaches(),
            "from": reach.reached_by(),
        })),
        "gids": port.gids.iter().map(gid).collect::<Vec<_>>(),
    })
}

fn strings(all: &[impl ToString]) -> Vec<String> {
    all.iter().map(ToString::to_string).collect()
}
