//! What a soft device has sent, received and dropped.

/// Totals since the device opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets that the kernel took from us, MADs included.
    pub packets_sent: u64,
    /// Datagrams that we read, whatever became of them.
    pub packets_received: u64,
    /// Request packets that were sent again.
    pub resends: u64,
    /// Times that an answer did not come in time.
    pub timeouts: u64,
    /// NAKs sent, for a gap or an error.
    pub naks_sent: u64,
    /// NAKs received, for a gap or an error.
    pub naks_received: u64,
    /// Times that we had no receive posted, and said so.
    pub rnr_naks_sent: u64,
    /// Times that a peer had no receive posted.
    pub rnr_naks_received: u64,
    /// Packets that had come before.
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
    /// Dropped: it answers nothing that we asked, or repeats what can no longer be served.
    pub dropped_unexpected: u64,
    /// Dropped: too many MADs were waiting to be taken.
    pub dropped_mad_overflow: u64,
    /// Not sent: the send buffer was full, the kernel refused, or a simulated port was down.
    pub dropped_send_failed: u64,
    /// Not sent: [`Config::loss`](crate::Config::loss) chose it.
    pub dropped_on_purpose: u64,
}
