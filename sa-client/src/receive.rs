//! What the SA's responses lead to.

use std::time::{Duration, Instant};

use ibcm_mad::port::{Envelope, MadAddress};
use ibcm_mad::sa::{ClassPortInfo, Method, PathRecord, Records, Redirection, SaMad, Status};
use ibcm_mad::{AddressVector, GlobalRoute, Lid, Qpn};
use rand::Rng;

use crate::cache::{Entry, Outcome};
use crate::queries::{QueryId, Tag};
use crate::question::{PathKey, Question, port_lookup};
use crate::{Answer, SaClient, SaError};

/// Long enough to shield the SA from a caller that retries in a loop.
const FAILURE_LIFETIME: Duration = Duration::from_millis(500);

/// Further redirects of one request wait for its timer, since they may go round in a circle.
const PROMPT_REDIRECTS: u32 = 3;

impl<W> SaClient<W> {
    /// Takes a MAD of the SA class, whatever its bytes and sender.
    pub fn receive(&mut self, now: Instant, envelope: &Envelope) {
        self.counters.received += 1;
        let taken = SaMad::parse(&envelope.bytes).ok().and_then(|mad| match mad.method {
            Method::Report => self.take_report(&envelope.peer, &mad),
            _ => self.take_response(now, &envelope.peer, mad),
        });
        self.counters.dropped += u64::from(taken.is_none());
        self.launch_queued(now);
    }

    pub(crate) fn is_sa(&self, sender: &MadAddress) -> bool {
        [self.sa, self.redirect].iter().flatten().any(|sa| same_port(sa, sender))
    }

    /// `None` if it answers nothing.
    fn take_response(&mut self, now: Instant, sender: &MadAddress, mad: SaMad) -> Option<()> {
        let (tag, is_sa) = (Tag::of(mad.transaction_id), self.is_sa(sender));
        let flight = self.flights.get_mut(&tag)?;
        let fits = match mad.status.is_redirect() {
            true => mad.method.is_response(),
            false => {
                mad.method == flight.request.method.response()
                    && mad.records.attribute() == flight.request.records.attribute()
            }
        };
        if !fits || !(is_sa || same_port(&flight.sent_to, sender)) {
            return None;
        }
        flight.silences = 0;
        flight.found_busy = mad.status.is_busy() || mad.status == Status::NoResources;
        let id = flight.query;
        if flight.found_busy {
            self.counters.busy += 1;
            self.last_busy = Some(now);
            self.back_off(now, tag);
            return Some(());
        }
        match (self.queries[&id].question, mad.records) {
            (_, Records::ClassPortInfo(info)) if mad.status.is_redirect() => {
                self.follow(now, tag, &info.first()?.redirect)?;
            }
            (question, Records::ClassPortInfo(info)) => {
                let has_qos = |info: &ClassPortInfo| info.capabilities_2 & ClassPortInfo::QOS != 0;
                self.has_qos = Some(info.iter().any(has_qos));
                self.launch(now, id, question.first_request(self.has_qos));
            }
            (Question::Paths(key), Records::Paths(paths)) => {
                self.take_paths(now, id, key, mad.status, paths);
            }
            (Question::Paths(key), _port_lookup) => {
                let error = match mad.status {
                    Status::NoRecords => SaError::UnknownGid(key.destination),
                    _ => key.no_path(),
                };
                self.settle(now, id, key, Err(error));
            }
            (Question::Member(_), Records::Members(members)) => {
                let member = members.first().copied().ok_or(SaError::Refused(mad.status));
                self.finish(id, &member.map(Answer::Member));
            }
            // A subscription. If it was refused, expiry alone keeps the cache fresh.
            _ => drop(self.remove(id)),
        }
        Some(())
    }

    fn take_paths(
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
                Some(guid) => return self.launch(now, id, port_lookup(guid)),
                None => Err(key.no_path()),
            },
            Status::InvalidGid => Err(SaError::UnknownGid(key.destination)),
            other => Err(SaError::Refused(other)),
        };
        self.settle(now, id, key, outcome);
    }

    fn settle(&mut self, now: Instant, id: QueryId, key: PathKey, outcome: Outcome) {
        if !self.queries[&id].overtaken {
            // What a job fetched at its start must not expire all at once.
            let lifetime = self.settings.cache_lifetime.mul_f64(self.random.random_range(0.75..1.));
            let lifetime = if outcome.is_ok() { lifetime } else { lifetime.min(FAILURE_LIFETIME) };
            let entry = Entry { outcome: outcome.clone(), fetched: now, expires: now + lifetime };
            self.cache.insert(key, entry, self.settings.most_cached);
        }
        self.finish(id, &outcome.map(Answer::Paths));
    }

    fn follow(&mut self, now: Instant, tag: Tag, to: &Redirection) -> Option<()> {
        self.counters.redirects += 1;
        let flight = self.flights.get_mut(&tag)?;
        let Some(target) = redirected(&flight.sent_to, to) else {
            let id = flight.query;
            self.finish(id, &Err(SaError::Refused(Status::Redirect)));
            return Some(());
        };
        self.redirect = Some(target);
        if target != flight.sent_to && flight.redirects < PROMPT_REDIRECTS {
            flight.redirects += 1;
            self.attempt(now, tag);
        }
        Some(())
    }
}

/// By LID where there is one: an SA that is asked at its well-known GID may answer from its own.
fn same_port(sa: &MadAddress, sender: &MadAddress) -> bool {
    match (sa.vector.lid, sa.vector.global) {
        (Lid(0), Some(route)) => sender.vector.global.is_some_and(|from| from.gid == route.gid),
        (lid, _) => sender.vector.lid == lid,
    }
}

/// `None` if reaching it would take a path, which only the SA could give.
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
