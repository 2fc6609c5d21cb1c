//! `resolve` and `path`: print the result of address resolution and of route resolution for a host,
//! without connecting to it.

use std::time::Duration;

use clap::Args;
use ibcm::mad::port::GidKind;
use ibcm::{Address, Gid, IbAddress, Options, PathRecord, Pkey, Stack, Target, ToAddresses};
use serde_json::{Value, json};

use crate::format::milliseconds;
use crate::values::{source, time};
use crate::{Context, Result};

#[derive(Args)]
pub struct Arguments {
    /// An IP address, a name or a GID
    #[arg(value_name = "HOST")]
    host: String,
    /// The partition, in hex [default: that of our address, or else 0xffff]
    #[arg(long, value_name = "P_KEY")]
    pkey: Option<Pkey>,
    /// The local address to start from: an IP address, or gid:GID
    #[arg(long, value_name = "ADDR", value_parser = source)]
    source: Option<Address>,
    /// How long to wait for an answer
    #[arg(long, short = 'w', value_name = "TIME", default_value = "15", value_parser = time)]
    timeout: Duration,
}

impl Arguments {
    fn options(&self) -> Options {
        let options = self.source.into_iter().fold(Options::new(), Options::source);
        self.pkey.into_iter().fold(options, Options::pkey).timeout(self.timeout)
    }

    /// A GID looks like an IPv6 address, and is told from one by the prefix of a subnet of ours.
    fn addresses(&self, stack: &Stack) -> Result<Vec<Address>> {
        if let Ok(with_port) = self.host.parse::<Target>() {
            return Ok(with_port.to_addresses(stack)?);
        }
        let host = self.host.trim().trim_start_matches('[').trim_end_matches(']');
        let entries = || stack.ports().into_iter().flat_map(|port| port.gids);
        let in_subnet = |gid: &Gid| {
            entries().any(|ours| ours.kind == GidKind::InfiniBand && ours.gid.0[..8] == gid.0[..8])
        };
        Ok(match host.parse().ok().filter(in_subnet) {
            Some(gid) => vec![IbAddress::new(gid, 0).into()],
            None => format!("[{host}]:0").to_addresses(stack)?,
        })
    }
}

pub fn resolve(context: &Context, given: &Arguments) -> Result<()> {
    let stack = context.open()?;
    let found = stack.resolve(&given.addresses(&stack)?[..], &given.options())?;
    let is_a_name = given.host.matches(':').count() < 2;
    let resolver = if found.resolver == "given" && is_a_name { "hosts" } else { found.resolver };
    let ip = |address: Address| address.ip().map(|ip| ip.to_string());
    let fields = [
        Field::plain("address", "address", ip(found.peer)),
        Field::plain("gid", "GID", found.destination.to_string()),
        Field::plain("pkey", "P_Key", found.pkey.to_string()),
        Field::plain("resolver", "resolver", resolver),
        Field::plain("device", "device", found.device),
        Field::plain("port", "port", found.port),
        Field::plain("source_address", "source address", ip(found.local)),
        Field::plain("source_gid", "source GID", found.source.to_string()),
    ];
    context.result(Field::lines(&fields), Field::object(&fields))
}

pub fn path(context: &Context, given: &Arguments, all: bool) -> Result<()> {
    let stack = context.open()?;
    let route = stack.route(&given.addresses(&stack)?[..], &given.options().all_paths(all));
    let records = route.map_err(|error| error.with_step("find a path to"))?.paths();
    let paths: Vec<_> = records.iter().map(describe).collect();
    let text: Vec<_> = paths.iter().map(|fields| Field::lines(fields)).collect();
    let json: Vec<_> = paths.iter().map(|fields| Field::object(fields)).collect();
    context.result(text.join("\n\n"), json!({ "paths": json }))
}

fn describe(record: &PathRecord) -> Vec<Field> {
    let path = &record.path;
    let lifetime = path.packet_lifetime;
    let rate = ibcm::mad::sa::gigabits(path.rate)
        .map_or("the port's own".into(), |rate| format!("{rate} Gb/s"));
    vec![
        Field::plain("dgid", "destination GID", path.destination.to_string()),
        Field::plain("sgid", "source GID", path.source.to_string()),
        Field::plain("dlid", "destination LID", path.destination_lid.0),
        Field::plain("slid", "source LID", path.source_lid.0),
        Field::plain("pkey", "P_Key", path.pkey.to_string()),
        Field::plain("sl", "service level", path.service_level),
        Field::plain("mtu", "MTU", path.mtu.bytes()).with(format!("{} bytes", path.mtu)),
        Field::plain("rate", "rate", path.rate).with(format!("{rate} (code {})", path.rate)),
        Field::plain("packet_lifetime", "packet lifetime", lifetime.exponent()).with(format!(
            "{} ms (code {})",
            milliseconds(lifetime.duration()),
            lifetime.exponent()
        )),
        Field::plain("hop_limit", "hop limit", path.hop_limit),
        Field::plain("flow_label", "flow label", path.flow_label),
        Field::plain("traffic_class", "traffic class", path.traffic_class),
        Field::plain("qos_class", "QoS class", record.qos_class),
        Field::plain("reversible", "reversible", record.reversible)
            .with(if record.reversible { "yes" } else { "no" }.into()),
        Field::plain("preference", "preference", record.preference),
    ]
}

/// One fact, for JSON and in words.
struct Field {
    key: &'static str,
    value: Value,
    label: &'static str,
    words: String,
}

impl Field {
    fn plain(key: &'static str, label: &'static str, value: impl Into<Value>) -> Self {
        let value = value.into();
        Self {
            key,
            label,
            words: value.as_str().map_or_else(|| value.to_string(), str::to_owned),
            value,
        }
    }

    fn with(self, words: String) -> Self {
        Self { words, ..self }
    }

    fn lines(fields: &[Self]) -> String {
        let known = fields.iter().filter(|field| !field.value.is_null());
        known
            .map(|field| format!("{:<16} {}", field.label, field.words))
            .collect::<Vec<_>>()
            .join("\n")
    }

    fn object(fields: &[Self]) -> Value {
        fields.iter().map(|field| (field.key, field.value.clone())).collect()
    }
}
