//! Handles the SA's responses, which the owner feeds to `SaClient::receive`.
//!
//! A response ends its query, starts the query's next transaction, or leads to another attempt
//! because the SA is busy or redirects us. Reports go to `notices`.

use std::time::{Duration, Instant};

use ibcm_mad::port::{Envelope, MadAddress};
use ibcm_mad::sa::{ClassPortInfo, Method, PathRecord, Records, Redirection, SaMad, Status};
use ibcm_mad::{AddressVector, GlobalRoute, Lid, Qpn};
use rand::Rng;

use crate::path_cache::Outcome;
use crate::query::{QueryId, Tag};
use crate::requests::{PathKey, QueryKind, port_lookup};
use crate::{Answer, SaClient, SaError};

/// How long a failure is cached: long enough to shield the SA from a caller that retries in a loop.
const FAILURE_LIFETIME: Duration = Duration::from_millis(500);

/// Further redirects of one request wait for its timer, since they may go round in a circle.
const MAX_IMMEDIATE_REDIRECTS: u32 = 3;

impl<W> SaClient<W> {
    /// Takes a MAD of the SA class, whatever its bytes and sender.
    pub fn receive(&mut self, now: Instant, envelope: &Envelope) {
        self.counters.received += 1;
        let handled = SaMad::parse(&envelope.bytes).ok().and_then(|mad| match mad.method {
            Method::Report => self.on_report(&envelope.peer, &mad),
            _ => self.on_response(now, &envelope.peer, mad),
        });
        self.counters.dropped += u64::from(handled.is_none());
        self.start_queued(now);
    }

    pub(crate) fn is_sa(&self, sender: &MadAddress) -> bool {
        [self.sa, self.redirect].iter().flatten().any(|sa| same_port(sa, sender))
    }

    /// Gives `None` if the MAD answers no request of ours.
    fn on_response(&mut self, now: Instant, sender: &MadAddress, mad: SaMad) -> Option<()> {
        let (tag, is_sa) = (Tag::of(mad.transaction_id), self.is_sa(sender));
        let transaction = self.transactions.get_mut(&tag)?;
        let fits = match mad.status.is_redirect() {
            true => mad.method.is_response(),
            false => {
                mad.method == transaction.request.method.response()
                    && mad.records.attribute() == transaction.request.records.attribute()
            }
        };
        if !fits || !(is_sa || same_port(&transaction.sent_to, sender)) {
            return None;
        }
        transaction.timeouts = 0;
        transaction.found_busy = mad.status.is_busy() || mad.status == Status::NoResources;
        let id = transaction.query;
        if transaction.found_busy {
            self.counters.busy += 1;
            self.last_busy = Some(now);
            self.back_off(now, tag);
            return Some(());
        }
        match (self.queries[&id].kind, mad.records) {
            (_, Records::ClassPortInfo(info)) if mad.status.is_redirect() => {
                self.on_redirect(now, tag, &info.first()?.redirect)?;
            }
            (kind, Records::ClassPortInfo(info)) => {
                let has_qos = |info: &ClassPortInfo| info.capabilities_2 & ClassPortInfo::QOS != 0;
                self.has_qos = Some(info.iter().any(has_qos));
                self.start_transaction(now, id, kind.first_request(self.has_qos));
            }
            (QueryKind::Paths(key), Records::Paths(paths)) => {
                self.on_paths(now, id, key, mad.status, paths);
            }
            (QueryKind::Paths(key), _port_lookup) => {
                let error = match mad.status {
                    Status::NoRecords => SaError::UnknownGid(key.destination),
                    _ => key.no_path(),
                };
                self.cache_and_finish(now, id, key, Err(error));
            }
            (QueryKind::Member(_), Records::Members(members)) => {
                let member = members.first().copied().ok_or(SaError::Refused(mad.status));
                self.finish(id, &member.map(Answer::Member));
            }
            (QueryKind::Node(_), Records::Nodes(nodes)) => {
                let node = nodes.first().filter(|_| mad.status == Status::Success);
                let guid = node.map(|node| Answer::Node(node.node_guid));
                self.finish(id, &guid.ok_or(SaError::Refused(mad.status)));
            }
            // A subscription. If it was refused, expiry alone keeps the cache fresh.
            _ => _ = self.remove(id),
        }
        Some(())
    }

    fn on_paths(
        &mut self,
        now: Instant,
        id: QueryId,
        key: PathKey,
        status: Status,
        mut paths: Vec<PathRecord>,
    ) {
        // A table that did not come by RMPP is padded with zeros.
        paths.retain(|record| !record.path.destination.is_zero());
        paths.sort_by_key(|record| record.preference);
        let outcome = match status {
            Status::Success if !paths.is_empty() => Ok(paths.into()),
            Status::Success | Status::NoRecords => match key.local_guid() {
                Some(guid) => return self.start_transaction(now, id, port_lookup(guid)),
                None => Err(key.no_path()),
            },
            Status::InvalidGid => Err(SaError::UnknownGid(key.destination)),
            other => Err(SaError::Refused(other)),
        };
        self.cache_and_finish(now, id, key, outcome);
    }

    fn cache_and_finish(&mut self, now: Instant, id: QueryId, key: PathKey, outcome: Outcome) {
        if !self.queries[&id].is_stale {
            // Lifetimes vary, so that the paths that a job fetched at its start do not all expire
            // at once.
            let lifetime = self.settings.cache_lifetime.mul_f64(self.random.random_range(0.75..1.));
            let lifetime = if outcome.is_ok() { lifetime } else { lifetime.min(FAILURE_LIFETIME) };
            self.cache.insert(now, key, outcome.clone(), lifetime);
            self.cache.shrink_to(self.settings.max_cached);
        }
        self.finish(id, &outcome.map(Answer::Paths));
    }

    fn on_redirect(&mut self, now: Instant, tag: Tag, to: &Redirection) -> Option<()> {
        self.counters.redirects += 1;
        let transaction = self.transactions.get_mut(&tag)?;
        let Some(target) = redirected(&transaction.sent_to, to) else {
            let id = transaction.query;
            self.finish(id, &Err(SaError::Refused(Status::Redirect)));
            return Some(());
        };
        self.redirect = Some(target);
        if target != transaction.sent_to && transaction.redirects < MAX_IMMEDIATE_REDIRECTS {
            transaction.redirects += 1;
            self.attempt(now, tag);
        }
        Some(())
    }
}

/// Whether a MAD's sender is the SA. It compares by LID where there is one, since an SA that is
/// asked at its well-known GID may answer from another GID.
fn same_port(sa: &MadAddress, sender: &MadAddress) -> bool {
    match (sa.vector.lid, sa.vector.global) {
        (Lid(0), Some(route)) => sender.vector.global.is_some_and(|from| from.gid == route.gid),
        (lid, _) => sender.vector.lid == lid,
    }
}

/// The address to which a redirect points. It is `None` if the redirect names QP0, or if reaching
/// the address would take a path, which only the SA could give.
fn redirected(from: &MadAddress, to: &Redirection) -> Option<MadAddress> {
    let (has_lid, has_gid) = (to.lid != Lid(0), !to.gid.is_zero());
    if to.qpn == Qpn(0) || has_gid && !has_lid && from.vector.lid != Lid(0) {
        return None;
    }
    let route = GlobalRoute {
        gid: to.gid,
        traffic_class: to.traffic_class,
        flow_label: to.flow_label,
        ..from.vector.global.unwrap_or(GlobalRoute { hop_limit: u8::MAX, ..Default::default() })
    };
    let vector = AddressVector {
        lid: if has_lid { to.lid } else { from.vector.lid },
        service_level: to.service_level,
        global: if has_gid { Some(route) } else { from.vector.global },
        ..from.vector
    };
    Some(MadAddress { vector, qpn: to.qpn, ..*from })
}
