//! The nodes of a test, and the faults between them.

use std::{fmt, panic, thread};

use ibcm_softroce::Cable;
use ibcm_sys::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::Node;
use crate::{Builder, Connection, Options, Result};

/// Stacks that reach each other and nothing else, and the faults between them.
pub struct Network(Mutex<Faults>);

struct Faults {
    seeds: StdRng,
    loss: f64,
    cables: Vec<Cable>,
}

impl Network {
    /// An empty network with no faults. The seed decides which of each node's packets
    /// [`set_loss`](Self::set_loss) strikes, by their place in the order of sending.
    pub fn new(seed: u64) -> Self {
        let seeds = StdRng::seed_from_u64(seed);
        Self(Mutex::new(Faults { seeds, loss: 0.0, cables: Vec::new() }))
    }

    /// Adds a host, with a stack that is running.
    pub fn add_node(&self) -> Result<Node> {
        self.add_node_with(|builder| builder)
    }

    /// Adds a host with other settings, such as a [capture](Builder::capture) or a soft
    /// [device](Builder::devices) with a smaller MTU. `configure` runs at every start.
    pub fn add_node_with(
        &self,
        configure: impl Fn(Builder) -> Builder + Send + Sync + 'static,
    ) -> Result<Node> {
        let cable = Cable::new(self.0.lock().seeds.random());
        let node = Node::start(cable.clone(), Box::new(configure))?;
        let mut wiring = self.0.lock();
        cable.set_loss(wiring.loss);
        wiring.cables.iter().for_each(|other| set_reachable(&cable, other, true));
        wiring.cables.push(cable);
        Ok(node)
    }

    /// Makes a connection with these options at both ends, and returns the client's end and the
    /// server's once the handshake is complete at both.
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
            // Or the next fault could still strike the handshake.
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

    /// How many packets [`set_loss`](Self::set_loss) has cost so far.
    pub fn lost_packets(&self) -> u64 {
        self.0.lock().cables.iter().map(Cable::lost).sum()
    }

    /// Lets nothing pass between two nodes, in either direction, even if they restart.
    /// Each still reaches the others.
    pub fn partition(&self, one: &Node, other: &Node) {
        set_reachable(&one.cable, &other.cable, false);
    }

    /// Undoes a [`partition`](Self::partition).
    pub fn heal(&self, one: &Node, other: &Node) {
        set_reachable(&one.cable, &other.cable, true);
    }
}

fn set_reachable(one: &Cable, other: &Cable, is_reachable: bool) {
    for (from, to) in [(one, other), (other, one)] {
        if let Some(address) = to.address() {
            from.set_reachable(address, is_reachable);
        }
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.lock().cables.iter().filter_map(Cable::address)).finish()
    }
}
