//! Lists every field of a MAD by name. `ladder` prints the list for `decode -v`, and `json` for
//! `decode --json`, so the names here are part of the JSON format.

use ibcm_mad::cm::*;
use ibcm_mad::sa::{self, Records, SaMad};
use ibcm_mad::{CommId, Gid, Guid, Lid, Mtu, Pkey, Psn, Qpn, ServiceId, Timeout};

use crate::content::{Content, Header, unpadded};
use crate::summary::{Attribute, Span, split_private};

pub type Fields = Vec<(&'static str, Value)>;

pub enum Value {
    Flag(bool),
    Number(u32),
    /// A number that people read in hex.
    Id(u32),
    /// A number and what it stands for.
    Code(u32, String),
    /// Text that this crate formatted. It never holds a peer's bytes, so it needs no escaping.
    Text(String),
    /// Bytes from a peer, which must be escaped or shown in hex.
    Bytes(Vec<u8>),
    Group(Fields),
    List(Vec<Fields>),
}

/// Lists the named fields of `$it` under their own names, and then any `"key" => value` pairs.
macro_rules! fields {
    ($it:expr; $($name:ident)* $(; $($key:literal => $value:expr),+)?) => {
        vec![$((stringify!($name), Value::from($it.$name)),)* $($(($key, Value::from($value)),)+)?]
    };
}

macro_rules! values {
    ($($($kind:ty),+ => |$it:ident| $value:expr;)+) => {
        $($(impl From<$kind> for Value {
            fn from($it: $kind) -> Self {
                $value
            }
        })+)+
    };
}

values! {
    bool => |it| Self::Flag(it);
    u8, u16 => |it| Self::Number(it.into());
    u32 => |it| Self::Number(it);
    u64 => |it| Self::Text(format!("{it:#018x}"));
    Lid => |it| it.0.into();
    CommId, Qpn, Psn, Pkey => |it| Self::id(it.0);
    Guid, ServiceId, Gid => |it| Self::Text(it.to_string());
    Timeout => |it| Self::Code(it.exponent().into(), Span(it.duration()).to_string());
    Mtu, Transport, Answered, SidrStatus, AlternatePathStatus, sa::Method =>
        |it| Self::Code(u8::from(it).into(), it.to_string());
    RejectReason, sa::Status, sa::Trap => |it| Self::Code(u16::from(it).into(), it.to_string());
    sa::Selector => |it| Self::Code(it as u32, format!("{it:?}").to_lowercase());
    sa::JoinState => |it| it.bits().into();
    AdditionalInfo => |it| Self::Bytes(it.bytes().to_vec());
    &[u8] => |it| Self::Bytes(unpadded(it).to_vec());
    Ece => |it| Self::Group(fields!(it; ; "vendor" => Self::id(it.vendor),
        "options" => Self::id(it.options)));
    RequestedPath => |it| Self::Group(fields!(it; local_lid remote_lid local_gid remote_gid
        flow_label rate traffic_class hop_limit service_level subnet_local ack_timeout));
    sa::Redirection => |it| Self::Group(fields!(it; gid traffic_class service_level flow_label
        lid pkey qpn; "qkey" => Self::id(it.qkey)));
}

impl Value {
    fn id(number: impl Into<u32>) -> Self {
        Self::Id(number.into())
    }
}

impl<const N: usize> From<[u8; N]> for Value {
    fn from(bytes: [u8; N]) -> Self {
        bytes[..].into()
    }
}

pub fn of(content: &Content, bytes: &[u8; 256]) -> Fields {
    let header = Header::of(bytes);
    let mut fields = fields!(header; class class_version transaction_id);
    fields.extend(match content {
        Content::Cm(mad) => of_cm(&mad.message),
        Content::Sa(mad) => of_sa(mad, bytes),
        _ => fields!(header; method status attribute modifier; "data" => &bytes[Header::SIZE..]),
    });
    if let Content::Transfer { whole: Some(Ok(mad)), .. } = content {
        fields.push(("records", records(mad, bytes)));
    }
    fields
}

fn with_private(mut fields: Fields, service: ServiceId, data: &[u8]) -> Fields {
    let (header, rest) = split_private(service, data);
    if let Some(IpHeader { source, destination }) = header {
        let ip = fields!(header; ; "source" => Value::Text(source.ip().to_string()),
            "source_port" => source.port(), "destination" => Value::Text(destination.to_string()),
            "destination_port" => service.port());
        fields.push(("ip", Value::Group(ip)));
    }
    fields.push(("private_data", rest.into()));
    fields
}

fn of_cm(message: &Message) -> Fields {
    match message {
        Message::Request(it) => {
            let fields = fields!(it; sender service_id node_guid qpn starting_psn transport
                responder_resources initiator_depth remote_cm_timeout local_cm_timeout
                max_cm_retries retry_count rnr_retry_count flow_control srq pkey mtu eecn
                remote_eecn rdc_exists ece primary alternate; "qkey" => Value::id(it.qkey));
            with_private(fields, it.service_id, &it.private_data)
        }
        Message::Mra(it) => fields!(it; sender receiver answered service_timeout private_data),
        Message::Reject(it) => fields!(it; sender receiver answered reason info private_data),
        Message::Reply(it) => fields!(it; sender receiver node_guid qpn starting_psn
            responder_resources initiator_depth target_ack_delay failover rnr_retry_count
            flow_control srq eecn ece private_data; "qkey" => Value::id(it.qkey)),
        Message::Rtu(it) | Message::DisconnectReply(it) => {
            fields!(it; sender receiver private_data)
        }
        Message::DisconnectRequest(it) => fields!(it; sender receiver receiver_qpn private_data),
        Message::SidrRequest(it) => {
            let fields = fields!(it; pkey service_id; "request_id" => Value::id(it.request_id));
            with_private(fields, it.service_id, &it.private_data)
        }
        Message::SidrReply(it) => fields!(it; status qpn service_id ece info private_data;
            "request_id" => Value::id(it.request_id), "qkey" => Value::id(it.qkey)),
        Message::LoadAlternatePath(it) => {
            fields!(it; sender receiver receiver_qpn remote_cm_timeout path private_data)
        }
        Message::AlternatePathResponse(it) => fields!(it; sender receiver status info private_data),
    }
}

fn records(mad: &SaMad, bytes: &[u8; 256]) -> Value {
    fn each<R>(records: &[R], fields: impl Fn(&R) -> Fields) -> Vec<Fields> {
        records.iter().map(fields).collect()
    }
    Value::List(match &mad.records {
        Records::ClassPortInfo(all) => each(all, |it| {
            fields!(it; base_version class_version response_time redirect;
                "capabilities" => Value::id(it.capabilities))
        }),
        Records::Notices(all) => each(
            all,
            |it| fields!(it; generic kind producer trap issuer_lid toggle_and_count details issuer_gid),
        ),
        Records::InformInfo(all) => each(all, |it| {
            fields!(it; gid first_lid last_lid generic subscribe kind trap qpn response_time
                producer)
        }),
        Records::Nodes(all) => each(all, |it| fields!(it; lid node_guid port_guid)),
        Records::Paths(all) => each(all, |it| {
            let mut fields = fields!(it.path; source destination source_lid destination_lid pkey
                flow_label hop_limit traffic_class service_level mtu rate packet_lifetime);
            fields.extend(fields!(it; service_id reversible qos_class preference path_count
                mtu_selector rate_selector lifetime_selector));
            fields
        }),
        Records::Members(all) => each(all, |it| {
            fields!(it; group port lid mtu_selector mtu traffic_class pkey rate_selector rate
                lifetime_selector packet_lifetime service_level flow_label hop_limit scope
                join_state proxy; "qkey" => Value::id(it.qkey))
        }),
        _ => vec![vec![("data", bytes[56..].into())]],
    })
}

fn of_sa(mad: &SaMad, bytes: &[u8; 256]) -> Fields {
    let attribute = mad.records.attribute();
    fields!(mad; method status mask;
        "attribute" => Value::Code(attribute.into(), Attribute(attribute).to_string()),
        "records" => records(mad, bytes))
}
