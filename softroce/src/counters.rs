//! Counts of what a soft device has sent, received and dropped. The transport and the send port
//! each keep a set, which `SoftDevice::counters` combines.

/// Totals since the device opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets that the kernel took from us, MADs included.
    pub packets_sent: u64,
    /// Packets read from the sockets, including those that were then dropped.
    pub packets_received: u64,
    /// Request packets that were sent again.
    pub resends: u64,
    /// Times that a requester's resend timer expired.
    pub timeouts: u64,
    /// NAKs sent, for a gap or an error.
    pub naks_sent: u64,
    /// NAKs received, for a gap or an error.
    pub naks_received: u64,
    /// RNR NAKs sent, because no receive was posted.
    pub rnr_naks_sent: u64,
    /// RNR NAKs received, because the peer had no receive posted.
    pub rnr_naks_received: u64,
    /// Duplicate packets received.
    pub duplicates: u64,
    /// Dropped: too short, too long, or of a transport that we lack.
    pub dropped_malformed: u64,
    /// Dropped: the ICRC was wrong.
    pub dropped_icrc: u64,
    /// Dropped: no such queue pair, or one that is not ready to receive.
    pub dropped_no_queue_pair: u64,
    /// Dropped: not from the queue pair's peer.
    pub dropped_wrong_source: u64,
    /// Dropped: the P_Key or Q_Key was wrong.
    pub dropped_wrong_key: u64,
    /// Dropped: a datagram found no receive posted.
    pub dropped_no_receive: u64,
    /// Dropped: a datagram was too long for the next receive.
    pub dropped_too_long: u64,
    /// Dropped: an earlier packet is missing.
    pub dropped_out_of_sequence: u64,
    /// Dropped: a response that matches no request, or a duplicate request that can no longer be
    /// served.
    pub dropped_unexpected: u64,
    /// Dropped: too many MADs were waiting to be taken.
    pub dropped_mad_overflow: u64,
    /// Not sent: the send buffer was full, the kernel refused, or a simulated port was down.
    pub dropped_send_failed: u64,
    /// Not sent: lost to a fault that a test injected, such as
    /// [`Config::loss`](crate::Config::loss).
    pub dropped_on_purpose: u64,
}
