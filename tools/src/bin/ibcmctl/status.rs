//! `status`: asks the broker for its listeners, connections and multicast groups. Each row is built
//! as JSON, and the table is printed from that.

use std::time::Duration;

use ibcm::{ErrorKind, PortError, PortSpace};
use ibcm_broker::{Held, Presence, Row};
use ibcm_cm_core::State;
use serde_json::{Value, json};

use crate::format::milliseconds;
use crate::{Context, Result};

const HEADINGS: [&str; 9] =
    ["State", "Port", "Local", "Peer", "QPNs", "CommIDs", "Age", "Retries", "Process"];

pub fn run(context: &Context) -> Result<()> {
    let socket = context.socket();
    let none = || PortError::Broker {
        kind: ErrorKind::Other,
        cause: format!("no broker runs at {socket:?}; start ibcmd, or give its --socket"),
    };
    let status = ibcm_broker::status(&socket).map_err(PortError::from);
    let status = status.and_then(|status| status.ok_or_else(none)).map_err(ibcm::Error::from)?;

    let about = &status.broker;
    let ports: Vec<_> = about.ports.iter().map(|port| port.name.as_str()).collect();
    let rows: Vec<_> = status.rows.iter().map(to_json).collect();
    let manner = if about.beside_kernel { " beside the kernel's CM" } else { "" };
    let title =
        format!("ibcmd (pid {}) serves {}{manner}", about.pid, printable(&ports.join(", ")));
    let text = format!("{title}\n{}", table(&rows));
    let broker = json!({ "pid": about.pid, "beside_kernel": about.beside_kernel, "ports": ports });
    context.result(text, json!({ "broker": broker, "rows": rows }))
}

fn to_json(row: &Row) -> Value {
    let mut json = match &row.held {
        Held::Listener { local, service_id } => {
            let space = u16::try_from(service_id.0 >> 16).ok().map(PortSpace::from);
            let space = space.filter(|space| !matches!(space, PortSpace::Unknown(_)));
            json!({
                "kind": "listener",
                "state": "listen",
                "local": local.to_string(),
                "port_space": space.map(|space| space.to_string()),
                "service_id": format!("{:#018x}", service_id.0),
            })
        }
        Held::Connection { local, peer, state, qpns, comm_ids, retries } => json!({
            "kind": "connection",
            "state": name_of(*state),
            "local": local.to_string(),
            "peer": peer.to_string(),
            "qpns": qpns.map(|qpn| qpn.map(|qpn| qpn.0)),
            "comm_ids": comm_ids.map(|id| id.map(|id| id.0)),
            "retries": retries,
        }),
        Held::Group { local, group, gid, send_only } => json!({
            "kind": "group",
            "state": match (gid, send_only) {
                (None, _) => "joining",
                (Some(_), true) => "send-only",
                (Some(_), false) => "member",
            },
            "local": local.to_string(),
            "group": group.ip().map_or_else(|| group.to_string(), |ip| ip.to_string()),
            "mgid": gid.map(|gid| gid.to_string()),
            "send_only": send_only,
        }),
        _ => json!({ "kind": "other" }),
    };
    let process = &row.process;
    let presence = match process.presence {
        Presence::Present => "present",
        Presence::Absent => "absent",
        _ => "gone",
    };
    json["port"] = json!(row.port);
    json["age_ms"] = json!(milliseconds(row.age));
    json["process"] = json!({
        "pid": process.pid, "uid": process.uid, "name": process.name, "presence": presence,
    });
    json
}

fn name_of(state: State) -> &'static str {
    match state {
        State::RequestSent => "req-sent",
        State::RequestReceived => "req-received",
        State::ReplySent => "rep-sent",
        State::ReplyReceived => "rep-received",
        State::Established => "established",
        State::DisconnectSent => "dreq-sent",
        State::DisconnectReceived => "dreq-received",
        State::TimeWait => "time-wait",
        State::Idle => "closed",
    }
}

fn table(rows: &[Value]) -> String {
    let lines: Vec<_> =
        [HEADINGS.map(String::from)].into_iter().chain(rows.iter().map(cells)).collect();
    let widths: [_; HEADINGS.len()] = std::array::from_fn(|column| {
        lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0)
    });
    let lines = lines.iter().map(|cells| {
        let padded = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        padded.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn cells(row: &Value) -> [String; HEADINGS.len()] {
    let text = |value: &Value| value.as_str().map(printable);
    let or = |cell: Option<String>, blank: &str| cell.unwrap_or_else(|| blank.into());
    let pair = |value: &Value| {
        let ends = [0, 1].map(|end| or(value[end].as_u64().map(|id| format!("{id:#x}")), "-"));
        if ends == ["-", "-"] { "-".into() } else { ends.join("/") }
    };
    let suffix = |value| text(value).map(|space| format!("/{space}")).unwrap_or_default();
    let process = &row["process"];
    let absence = text(&process["presence"]).filter(|presence| presence != "present");
    [
        or(text(&row["state"]), "-").to_uppercase(),
        or(text(&row["port"]), "*"),
        or(text(&row["local"]), "-") + &suffix(&row["port_space"]),
        or(text(&row["peer"]).or(text(&row["group"])), "*"),
        pair(&row["qpns"]),
        pair(&row["comm_ids"]),
        age(Duration::from_millis(row["age_ms"].as_f64().unwrap_or_default() as u64)),
        or(row["retries"].as_u64().map(|count| count.to_string()), "-"),
        format!(
            "\"{}\",pid={},uid={}{}",
            or(text(&process["name"]), ""),
            process["pid"],
            process["uid"],
            absence.map(|absence| format!(",{absence}")).unwrap_or_default(),
        ),
    ]
}

fn printable(text: &str) -> String {
    text.escape_default().to_string()
}

fn age(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_a_process_name_cannot_reach_the_terminal() {
        let rows = [
            json!({
                "state": "listen", "local": "0.0.0.0:7", "port_space": "tcp", "age_ms": 3_725_000,
                "process": { "pid": 4, "uid": 0, "name": "a\n\x1b[2J\"", "presence": "absent" },
            }),
            json!({
                "state": "req-sent", "port": "rxe0:1", "local": "10.0.0.1:9", "peer": "10.0.0.2:7",
                "qpns": [17, null], "comm_ids": [null, null], "retries": 2, "age_ms": 1500.5,
                "process": { "pid": 5, "uid": 9, "name": "b", "presence": "present" },
            }),
        ];
        let expected = r#"
State     Port    Local          Peer        QPNs    CommIDs  Age    Retries  Process
LISTEN    *       0.0.0.0:7/tcp  *           -       -        1h02m  -        "a\n\u{1b}[2J\"",pid=4,uid=0,absent
REQ-SENT  rxe0:1  10.0.0.1:9     10.0.0.2:7  0x11/-  -        1s     2        "b",pid=5,uid=9"#;
        assert_eq!(table(&rows), expected.trim_start());
    }
}
