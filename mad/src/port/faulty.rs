//! A wrapper that loses, duplicates and reorders a port's MADs, for tests. The same seed gives the
//! same faults.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ibcm_sys::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{Envelope, MadPort};

/// How often each fault happens, from 0 (never) to 1 (always).
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Faults {
    /// Decides which MADs are affected.
    pub seed: u64,
    /// A MAD that we send is lost.
    pub send_loss: f64,
    /// A MAD that we receive is lost.
    pub receive_loss: f64,
    /// A MAD that we send goes out twice.
    pub duplication: f64,
    /// A MAD that we send waits, and goes out after the next one.
    pub reordering: f64,
}

/// Wraps any port in [`Faults`].
pub struct FaultyPort {
    inner: Arc<dyn MadPort>,
    faults: Faults,
    sending: Mutex<(StdRng, Option<Envelope>)>,
    // Receiving has its own generator, so that the timing between the directions changes nothing.
    receiving: Mutex<StdRng>,
}

impl FaultyPort {
    /// Wraps `inner`.
    pub fn new(inner: Arc<dyn MadPort>, faults: Faults) -> Self {
        Self {
            inner,
            faults,
            sending: Mutex::new((StdRng::seed_from_u64(faults.seed), None)),
            receiving: Mutex::new(StdRng::seed_from_u64(!faults.seed)),
        }
    }
}

fn happens(random: &mut StdRng, probability: f64) -> bool {
    random.random::<f64>() < probability
}

impl MadPort for FaultyPort {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        let (random, held) = &mut *self.sending.lock();
        if happens(random, self.faults.send_loss) {
            return Ok(());
        }
        if held.is_none() && happens(random, self.faults.reordering) {
            *held = Some(mad.clone());
            return Ok(());
        }
        self.inner.send(mad)?;
        if happens(random, self.faults.duplication) {
            self.inner.send(mad)?;
        }
        held.take().map_or(Ok(()), |late| self.inner.send(&late))
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        while let Some(mad) = self.inner.receive()? {
            if !happens(&mut self.receiving.lock(), self.faults.receive_loss) {
                return Ok(Some(mad));
            }
        }
        Ok(None)
    }
}

impl AsFd for FaultyPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::port::MadAddress;
    use crate::{AddressVector, Qpn};

    struct Echo(Mutex<VecDeque<Envelope>>, io::Stderr);

    impl MadPort for Echo {
        fn send(&self, mad: &Envelope) -> io::Result<()> {
            self.0.lock().push_back(mad.clone());
            Ok(())
        }

        fn receive(&self) -> io::Result<Option<Envelope>> {
            Ok(self.0.lock().pop_front())
        }
    }

    impl AsFd for Echo {
        fn as_fd(&self) -> BorrowedFd<'_> {
            self.1.as_fd()
        }
    }

    fn arrivals(count: u8, faults: Faults) -> Vec<u8> {
        let port = FaultyPort::new(Arc::new(Echo(Mutex::default(), io::stderr())), faults);
        let peer = MadAddress { vector: AddressVector::default(), qpn: Qpn(1), pkey_index: 0 };
        for number in 0..count {
            port.send(&Envelope { peer, bytes: vec![number] }).unwrap();
        }
        std::iter::from_fn(|| port.receive().unwrap()).map(|mad| mad.bytes[0]).collect()
    }

    #[test]
    fn each_fault_does_what_it_says() {
        let none = Faults::default();
        assert_eq!(arrivals(4, none), [0, 1, 2, 3]);
        assert_eq!(arrivals(4, Faults { send_loss: 1.0, ..none }), []);
        assert_eq!(arrivals(4, Faults { receive_loss: 1.0, ..none }), []);
        assert_eq!(arrivals(2, Faults { duplication: 1.0, ..none }), [0, 0, 1, 1]);
        assert_eq!(arrivals(4, Faults { reordering: 1.0, ..none }), [1, 0, 3, 2]);
    }

    #[test]
    fn the_seed_decides_what_is_lost() {
        let lossy = |seed| arrivals(200, Faults { seed, send_loss: 0.3, ..Faults::default() });
        assert_eq!(lossy(1), lossy(1));
        assert_ne!(lossy(1), lossy(2));
        assert!((110..170).contains(&lossy(1).len()));
    }

    #[test]
    fn the_seed_decides_every_other_fault_too() {
        let none = Faults::default();
        for faults in [
            Faults { receive_loss: 0.3, ..none },
            Faults { duplication: 0.3, ..none },
            Faults { reordering: 0.3, ..none },
        ] {
            let run = |seed| arrivals(200, Faults { seed, ..faults });
            assert_eq!(run(1), run(1));
            assert_ne!(run(1), run(2));
        }
    }
}
