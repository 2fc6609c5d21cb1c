//! The limits and intervals that are given to `SaClient::new`, and their defaults.

use std::time::Duration;

/// How hard a client may work the SA, and how much it remembers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Whether queries name the service, and each service has its own cache entries. It is for
    /// fabrics that set QoS by service. Off by default.
    pub key_by_service: bool,
    /// Whether to subscribe to traps 64 and 65, as by default. Turn it off where another process
    /// gets the port's Reports: the subscriptions are the port's, and ending ours would end its.
    pub subscribe: bool,
    /// The most queries that await the SA at once, the two subscriptions aside. 64 by default.
    pub max_outstanding: usize,
    /// The most callers that wait at once, in flight or in the queue. 65,536 by default.
    pub max_waiting: usize,
    /// The most answers in the cache. 65,536 by default.
    pub max_cached: usize,
    /// The longest that a path is cached, up to a day. Five minutes by default.
    pub cache_lifetime: Duration,
    /// About when a query is first sent again. Half a second by default.
    pub first_resend_interval: Duration,
    /// The longest pause between resends. Two seconds by default.
    pub max_resend_interval: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            key_by_service: false,
            subscribe: true,
            max_outstanding: 64,
            max_waiting: 65_536,
            max_cached: 65_536,
            cache_lifetime: Duration::from_secs(300),
            first_resend_interval: Duration::from_millis(500),
            max_resend_interval: Duration::from_secs(2),
        }
    }
}

impl Settings {
    /// The nearest settings that can neither stall, spin nor overflow the clock.
    pub(crate) fn clamped(self) -> Self {
        const DAY: Duration = Duration::from_secs(24 * 60 * 60);
        let pause = |pause: Duration| pause.clamp(Duration::from_millis(1), DAY);
        Self {
            max_outstanding: self.max_outstanding.clamp(1, 1 << 16),
            cache_lifetime: self.cache_lifetime.min(DAY),
            first_resend_interval: pause(self.first_resend_interval),
            max_resend_interval: pause(self.max_resend_interval),
            ..self
        }
    }
}
