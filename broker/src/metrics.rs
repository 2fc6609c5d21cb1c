//! The broker's metrics. The server updates them, and `ibcmd` serves their text to Prometheus.

use std::mem::{Discriminant, discriminant};
use std::sync::OnceLock;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ibcm_mad::cm::{Message, RejectReason};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

type Label = (&'static str, &'static str);
/// One direction's series for each kind of message, in the order of their first use.
type MadSeries = [OnceLock<(Discriminant<Message>, Counter)>; 16];

/// A broker's counters. No peer or client can add labels to them without limit.
#[derive(Debug)]
pub struct Metrics {
    registry: Registry,
    mads: Family<[Label; 2], Counter>,
    rejects: Family<[(&'static str, String); 2], Counter>,
    retries: Counter,
    drops: Family<[Label; 1], Counter>,
    unsent: Counter,
    expelled: Counter,
    setup: Family<[Label; 1], Histogram>,
    levels: [Gauge; 4],
    /// Cached series for the counts that every connection makes, which saves a lookup by labels.
    sent_series: MadSeries,
    received_series: MadSeries,
    setup_series: [OnceLock<Histogram>; 2],
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("ibcm");
        let all = &mut registry;
        // From 100 µs to 52 s.
        let buckets: fn() -> Histogram = || Histogram::new(exponential_buckets(1e-4, 2.0, 20));
        let setup = Family::new_with_constructor(buckets);
        all.register("setup_seconds", "Time from a REQ to its connection", setup.clone());
        Self {
            setup,
            mads: add(all, "mads", "CM messages sent and received"),
            rejects: add(all, "rejects", "REJs sent and received, by reason"),
            retries: add(all, "retries", "CM messages sent again"),
            drops: add(all, "drops", "MADs dropped, by cause"),
            unsent: add(all, "unsent", "MADs that a port failed to send"),
            expelled: add(all, "clients_expelled", "Clients disconnected for bad input"),
            levels: [
                add(all, "clients", "Clients"),
                add(all, "listeners", "Listeners of all clients"),
                add(all, "connections", "Connections of all clients"),
                add(all, "groups", "Multicast memberships of all clients"),
            ],
            registry,
            sent_series: Default::default(),
            received_series: Default::default(),
            setup_series: Default::default(),
        }
    }
}

impl Metrics {
    /// Encodes all metrics in the OpenMetrics text format.
    pub fn text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }

    pub(crate) fn sent(&self, message: &Message) {
        self.count("sent", &self.sent_series, message);
    }

    pub(crate) fn received(&self, message: &Message) {
        self.count("received", &self.received_series, message);
    }

    fn count(&self, direction: &'static str, series: &MadSeries, message: &Message) {
        let kind = discriminant(message);
        let create = || {
            let labels = [("direction", direction), ("message", message.name())];
            (kind, self.mads.get_or_create(&labels).clone())
        };
        let mut known = series.iter().map(|one| one.get_or_init(create));
        known.find(|(its, _)| *its == kind).expect("the CM has 11 messages").1.inc();
        if let Message::Reject(reject) = message {
            let reason = match reject.reason {
                RejectReason::Unknown(_) => "unknown".to_owned(),
                known => u16::from(known).to_string(),
            };
            let labels = [("direction", direction.to_owned()), ("reason", reason)];
            self.rejects.get_or_create(&labels).inc();
        }
    }

    pub(crate) fn resent(&self) {
        self.retries.inc();
    }

    pub(crate) fn dropped(&self, cause: &'static str) {
        self.drops.get_or_create(&[("cause", cause)]).inc();
    }

    pub(crate) fn expelled(&self) {
        self.expelled.inc();
    }

    pub(crate) fn established(&self, active: bool, took: Duration) {
        let side = if active { "active" } else { "passive" };
        let create = || self.setup.get_or_create(&[("side", side)]).clone();
        self.setup_series[usize::from(active)].get_or_init(create).observe(took.as_secs_f64());
    }

    pub(crate) fn set_levels(
        &self,
        clients: usize,
        listeners: usize,
        connections: usize,
        groups: usize,
    ) {
        for (gauge, level) in self.levels.iter().zip([clients, listeners, connections, groups]) {
            gauge.set(level as i64);
        }
    }

    pub(crate) fn set_unsent(&self, total: u64) {
        self.unsent.inner().fetch_max(total, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use ibcm_mad::CommId;
    use ibcm_mad::cm::{AdditionalInfo, Answered, Reject};

    use super::*;

    fn reject(reason: u16) -> Message {
        Message::Reject(Reject {
            sender: CommId(1),
            receiver: CommId(2),
            answered: Answered::Other,
            reason: reason.into(),
            info: AdditionalInfo::new(&[]).unwrap(),
            private_data: [0; 148],
        })
    }

    #[test]
    fn each_count_appears_under_its_documented_name() {
        let metrics = Metrics::default();
        metrics.sent(&reject(8));
        metrics.received(&reject(28));
        metrics.resent();
        metrics.dropped("malformed");
        metrics.expelled();
        metrics.established(true, Duration::from_millis(500));
        metrics.set_levels(1, 2, 3, 4);
        metrics.set_unsent(5);
        let text = metrics.text();
        for line in [
            r#"ibcm_mads_total{direction="sent",message="REJ"} 1"#,
            r#"ibcm_rejects_total{direction="sent",reason="8"} 1"#,
            r#"ibcm_rejects_total{direction="received",reason="28"} 1"#,
            "ibcm_retries_total 1",
            r#"ibcm_drops_total{cause="malformed"} 1"#,
            "ibcm_clients_expelled_total 1",
            r#"ibcm_setup_seconds_sum{side="active"} 0.5"#,
            "ibcm_clients 1",
            "ibcm_listeners 2",
            "ibcm_connections 3",
            "ibcm_groups 4",
            "ibcm_unsent_total 5",
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in\n{text}");
        }
    }

    #[test]
    fn unknown_reject_reasons_share_one_series() {
        let metrics = Metrics::default();
        (1000..2000).for_each(|reason| metrics.received(&reject(reason)));
        let text = metrics.text();
        let series: Vec<_> = text.lines().filter(|line| line.starts_with("ibcm_rejects")).collect();
        assert_eq!(series, [r#"ibcm_rejects_total{direction="received",reason="unknown"} 1000"#]);
    }
}
