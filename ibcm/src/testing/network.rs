//! The nodes of a test, and the faults between them. Each node's soft device sends through a
//! `Cable`, and a `Network` injects a fault by setting those cables.

use std::time::Duration;
use std::{fmt, panic, thread};

use ibcm_softroce::Cable;
use ibcm_sys::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::Node;
use crate::{Builder, Connection, Options, Result};

/// Stacks that reach each other and nothing else, and the faults between them.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// use ibcm::testing::{CmMessage, Network};
///
/// let network = Network::new(1);
/// let (client, server) = (network.add_node()?, network.add_node()?);
/// let options = ibcm::Options::new().resend_interval(std::time::Duration::from_millis(500));
///
/// network.lose_next(&server, CmMessage::Rep);
/// network.connect(&client, &server, &options)?;
/// assert_eq!(network.lost_packets(), 1);
/// # Ok(())
/// # }
/// ```
pub struct Network(Mutex<Faults>);

/// A kind of CM message, by its name in the IBTA's specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CmMessage {
    /// The request for a connection.
    Req = 0x10,
    /// The acknowledgement that asks for more time to answer.
    Mra = 0x11,
    /// The refusal.
    Rej = 0x12,
    /// The acceptance.
    Rep = 0x13,
    /// The client's confirmation.
    Rtu = 0x14,
    /// The request to disconnect.
    Dreq = 0x15,
    /// The confirmation of a disconnect.
    Drep = 0x16,
    /// The lookup of a datagram service.
    SidrReq = 0x17,
    /// The answer to a lookup.
    SidrRep = 0x18,
    /// The proposal of an alternate path.
    Lap = 0x19,
    /// The answer to the proposal of an alternate path.
    Apr = 0x1a,
}

struct Faults {
    seeds: StdRng,
    loss: f64,
    delay: Duration,
    cables: Vec<Cable>,
}

impl Network {
    /// An empty network with no faults. The seed decides which of each node's packets
    /// [`set_loss`](Self::set_loss) strikes, by their place in the order of sending.
    pub fn new(seed: u64) -> Self {
        let seeds = StdRng::seed_from_u64(seed);
        Self(Mutex::new(Faults { seeds, loss: 0.0, delay: Duration::ZERO, cables: Vec::new() }))
    }

    /// Adds a host, with a stack that is running.
    ///
    /// It fails as [`Builder::open`] does.
    pub fn add_node(&self) -> Result<Node> {
        self.add_node_with(|builder| builder)
    }

    /// Adds a host with other settings, such as a [capture](Builder::capture) or a soft
    /// [device](Builder::devices) with a smaller MTU. `configure` runs at every start.
    ///
    /// It fails as [`Builder::open`] does, or with [`InvalidInput`](crate::ErrorKind::InvalidInput)
    /// if the device is not a soft one.
    pub fn add_node_with(
        &self,
        configure: impl Fn(Builder) -> Builder + Send + Sync + 'static,
    ) -> Result<Node> {
        let cable = Cable::new(self.0.lock().seeds.random());
        let node = Node::start(cable.clone(), Box::new(configure))?;
        let mut wiring = self.0.lock();
        cable.set_loss(wiring.loss);
        cable.set_delay(wiring.delay);
        wiring.cables.iter().for_each(|other| set_reachable(&cable, other, true));
        wiring.cables.push(cable);
        Ok(node)
    }

    /// Makes a connection with these options at both ends, and returns the client's end and the
    /// server's once the handshake is complete at both.
    ///
    /// It fails as [`Stack::connect`](crate::Stack::connect) and
    /// [`Listener::accept_timeout`](crate::Listener::accept_timeout) do.
    pub fn connect(
        &self,
        client: &Node,
        server: &Node,
        options: &Options,
    ) -> Result<(Connection, Connection)> {
        let listener = server.stack().listen_with((server.address(), 0), options)?;
        thread::scope(|scope| {
            let far = scope.spawn(|| listener.accept_timeout(options.timeout));
            let near = client.stack().connect_with(listener.addresses()[0], options);
            let far = far.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
            let (near, far) = (near?, far?);
            // A fault that the test injects next must not strike the handshake.
            far.wait_confirmed()?;
            Ok((near, far))
        })
    }

    /// From now on, loses each packet with `probability`, whether it carries data or a CM message.
    ///
    /// # Panics
    ///
    /// Unless `probability` is from 0 to 1.
    pub fn set_loss(&self, probability: f64) {
        assert!((0.0..=1.0).contains(&probability), "{probability} is no probability from 0 to 1");
        let mut wiring = self.0.lock();
        wiring.loss = probability;
        wiring.cables.iter().for_each(|cable| cable.set_loss(probability));
    }

    /// From now on, each packet takes `delay` to arrive, so a round trip takes twice that. Packets
    /// stay in order, and one that is on its way outlasts a later partition or
    /// [`kill`](Node::kill). It is lost if its sender restarts or is dropped, and waits while that
    /// is paused.
    pub fn set_delay(&self, delay: Duration) {
        let mut wiring = self.0.lock();
        wiring.delay = delay;
        wiring.cables.iter().for_each(|cable| cable.set_delay(delay));
    }

    /// Loses the next CM message of this kind that `from` sends. Each call loses one more.
    pub fn lose_next(&self, from: &Node, message: CmMessage) {
        from.cable.lose_next(message as u16);
    }

    /// How many packets [`set_loss`](Self::set_loss) and [`lose_next`](Self::lose_next) have cost
    /// so far.
    pub fn lost_packets(&self) -> u64 {
        self.0.lock().cables.iter().map(Cable::lost).sum()
    }

    /// Lets nothing pass between two nodes, in either direction, even if they restart.
    /// Each still reaches the others.
    pub fn partition(&self, one: &Node, other: &Node) {
        set_reachable(&one.cable, &other.cable, false);
    }

    /// Lets nothing pass from one node to another, while the way back stays as it is.
    pub fn partition_one_way(&self, from: &Node, to: &Node) {
        set_one_way(&from.cable, &to.cable, false);
    }

    /// Undoes a partition, in both directions.
    pub fn heal(&self, one: &Node, other: &Node) {
        set_reachable(&one.cable, &other.cable, true);
    }
}

fn set_reachable(one: &Cable, other: &Cable, is_reachable: bool) {
    set_one_way(one, other, is_reachable);
    set_one_way(other, one, is_reachable);
}

fn set_one_way(from: &Cable, to: &Cable, is_reachable: bool) {
    if let Some((sender, receiver)) = from.address().zip(to.address()) {
        from.set_reachable(receiver, is_reachable);
        to.set_heard(sender, is_reachable);
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.lock().cables.iter().filter_map(Cable::address)).finish()
    }
}
