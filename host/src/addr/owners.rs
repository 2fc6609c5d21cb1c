//! Finds the process that owns a queue pair, from the kernel's resource tracking and `/proc`.
//!
//! The broker uses it to stop a client from naming another user's queue pair in a REQ or REP.
//! Beside ib_cm, it also tells our queue pairs from the kernel's.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::task::Poll;

use foldhash::HashMap;
use ibcm_mad::Qpn;
use ibcm_mad::port::HardwarePort;
use ibcm_mad::tracer::KernelPort;
use ibcm_sys::Mutex;
use rustix::fs::{Mode, OFlags, fstat, open};
use rustix::io::Errno;

use crate::addr::nldev::{Attribute, Attributes, Command, Nldev, number};

/// Who made a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A part of the kernel.
    Kernel,
    /// A process.
    User {
        /// Its effective user ID.
        uid: u32,
        /// One of its threads.
        thread: u32,
    },
}

impl Owner {
    /// Whether it is a process of this user.
    pub fn is_user(self, user: u32) -> bool {
        matches!(self, Self::User { uid, .. } if uid == user)
    }

    /// Whether it is this process.
    pub fn is_process(self, pid: u32) -> bool {
        let Self::User { thread, .. } = self else { return false };
        Path::new(&format!("/proc/{pid}/task/{thread}")).exists()
    }
}

/// How the kernel's tracepoints name a port.
pub fn kernel_port(port: &HardwarePort) -> io::Result<KernelPort> {
    let device =
        Nldev::open()?.map(|mut nldev| find_device(&mut nldev, port.device())).transpose()?;
    let absent = || io::Error::other(format!("RDMA netlink does not list {}", port.device()));
    Ok(KernelPort(device.flatten().ok_or_else(absent)?.index, port.number()))
}

/// Finds the owners of queue pairs, in the network namespace where it was opened.
pub struct QueuePairOwners(Option<Mutex<Lookup>>);

struct Lookup {
    nldev: Nldev,
    devices: HashMap<String, Device>,
    threads: Threads,
    /// By device and context: the domain that last had a living thread.
    named_domains: HashMap<(u32, u32), u32>,
}

const MAX_NAMED_DOMAINS: usize = 1024;

/// The open /proc folders of the threads that were asked about last, newest first.
///
/// An open folder stays tied to its thread, so a reused thread ID or a change of user is noticed.
#[derive(Default)]
struct Threads(Vec<(u32, OwnedFd)>);

impl Threads {
    const MAX_OPEN: usize = 32;

    fn user(&mut self, thread: u32) -> Option<Owner> {
        let user = |folder: &OwnedFd| fstat(folder).ok().map(|status| status.st_uid);
        let known = self.0.iter().find(|(number, _)| *number == thread);
        // The folder of a thread that has ended is root's, which a user namespace shows as 65534.
        let uid = known.and_then(|(_, folder)| user(folder));
        if let Some(uid) = uid.filter(|uid| ![0, 65534].contains(uid)) {
            return Some(Owner::User { uid, thread });
        }
        self.0.retain(|(number, _)| *number != thread);
        self.0.truncate(Self::MAX_OPEN - 1);
        let folder = open(format!("/proc/{thread}"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        self.0.insert(0, (thread, folder.ok()?));
        user(&self.0[0].1).map(|uid| Owner::User { uid, thread })
    }
}

#[derive(Clone, Copy)]
struct Device {
    index: u32,
    ports: u32,
}

/// What the kernel says of a resource's origin.
#[derive(Clone, Copy)]
struct Creator {
    is_kernel: bool,
    /// The creating thread. It is absent once it has ended, or if it is outside our PID namespace.
    thread: Option<u32>,
    domain: Option<u32>,
    /// The device context. Only a protection domain has it.
    context: Option<u32>,
}

impl Creator {
    fn of(resource: Attributes<'_>) -> Self {
        use Attribute::{Context, Domain, KernelName, Thread};
        let [kernel_name, numbers @ ..] = resource.several([KernelName, Thread, Domain, Context]);
        let [thread, domain, context] = numbers.map(number);
        Self { is_kernel: kernel_name.is_some(), thread, domain, context }
    }
}

/// All queue pairs of some devices at one time, by the device's name and their number.
#[derive(Default)]
pub struct Listing(HashMap<String, io::Result<HashMap<u32, Creator>>>);

/// Makes listings, in the network namespace where it was opened.
pub struct Lister(Option<Nldev>);

impl Lister {
    /// Opens an RDMA netlink socket.
    pub fn open() -> io::Result<Self> {
        Nldev::open().map(Self)
    }

    /// Lists all queue pairs of these devices. This is slow: the kernel queries each queue pair, on
    /// mlx5 by a firmware command.
    pub fn list(&mut self, devices: impl IntoIterator<Item = String>) -> Listing {
        let mut list = |name: &str| {
            let mut all = HashMap::default();
            let Some(nldev) = &mut self.0 else { return Ok(all) };
            let Some(device) = find_device(nldev, name)? else { return Ok(all) };
            nldev.find(
                Command::QueuePair,
                &[(Attribute::DeviceIndex, device.index)],
                |answer| {
                    let entries = answer.entries(Attribute::QueuePairs);
                    all.extend(
                        entries
                            .filter_map(|it| Some((it.number(Attribute::Qpn)?, Creator::of(it)))),
                    );
                    None::<()>
                },
            )?;
            Ok(all)
        };
        Listing(devices.into_iter().map(|name| (name.clone(), list(&name))).collect())
    }
}

impl QueuePairOwners {
    /// Opens an RDMA netlink socket, which needs no privilege. On a kernel without RDMA it
    /// succeeds, and finds no device.
    pub fn open() -> io::Result<Self> {
        let lookup = |nldev| {
            let (devices, threads, named_domains) = Default::default();
            Mutex::new(Lookup { nldev, devices, threads, named_domains })
        };
        Ok(Self(Nldev::open()?.map(lookup)))
    }

    /// The owner of a queue pair on a device such as `mlx5_0`, or `None` if either does not exist.
    /// The usual case costs a send, a receive and an `fstat`: the queue pair is on the first port
    /// and past RESET, and its thread is known. A queue pair that has never left RESET shows only
    /// in a listing, so the answer is pending unless `listing` has its device.
    ///
    /// # Errors
    ///
    /// [`NotFound`](io::ErrorKind::NotFound) means that a process has it, but not one that we can
    /// name: the threads that made it and each domain of its context have ended, or are hidden.
    pub fn owner(
        &self,
        device: &str,
        qpn: Qpn,
        listing: &Listing,
    ) -> Poll<io::Result<Option<Owner>>> {
        match self.0.as_ref().map_or(Ok(None), |lookup| lookup.lock().owner(device, qpn, listing)) {
            Err(error)
                if error.kind() == io::ErrorKind::WouldBlock && !listing.0.contains_key(device) =>
            {
                Poll::Pending
            }
            outcome => Poll::Ready(outcome),
        }
    }
}

impl Lookup {
    fn owner(&mut self, name: &str, qpn: Qpn, listing: &Listing) -> io::Result<Option<Owner>> {
        // A miss may only mean that the name has passed to another device.
        if let Some(&device) = self.devices.get(name)
            && let Some(owner) = self.owner_on(name, device, qpn, listing)?
        {
            return Ok(Some(owner));
        }
        self.devices.remove(name);
        let Some(device) = find_device(&mut self.nldev, name)? else { return Ok(None) };
        self.devices.insert(name.to_owned(), device);
        // QP0 and QP1 exist on every port, so the kernel cannot look them up by number.
        if qpn.0 <= Qpn::GENERAL_SERVICES.0 {
            return Ok(Some(Owner::Kernel));
        }
        self.owner_on(name, device, qpn, listing)
    }

    fn owner_on(
        &mut self,
        name: &str,
        device: Device,
        qpn: Qpn,
        listing: &Listing,
    ) -> io::Result<Option<Owner>> {
        let creator = match self.creator(name, device, qpn, listing) {
            Ok(Some(creator)) if creator.is_kernel => return Ok(Some(Owner::Kernel)),
            Ok(Some(creator)) => creator,
            // `ENOENT` means that there is no such queue pair, and `EINVAL` no such device.
            Err(error) if is_errno(&error, Errno::NOENT) || is_errno(&error, Errno::INVAL) => {
                return Ok(None);
            }
            other => return other.map(|_| None),
        };
        if let Some(owner) = creator.thread.and_then(|thread| self.threads.user(thread)) {
            return Ok(Some(owner));
        }
        let user = creator.domain.and_then(|domain| self.user_of_context(device, domain));
        let unnamed = || {
            let text = format!("queue pair {qpn} was made by a thread that has ended or is hidden");
            io::Error::new(io::ErrorKind::NotFound, text)
        };
        user.ok_or_else(unnamed).map(Some)
    }

    /// Finds the owner of a queue pair that has outlived the thread that made it. Any living thread
    /// that made a protection domain in the same context will do, because it can use all of the
    /// context's resources.
    fn user_of_context(&mut self, device: Device, domain: u32) -> Option<Owner> {
        let Self { nldev, threads, named_domains, .. } = self;
        let index = (Attribute::DeviceIndex, device.index);
        let mut read = |number| {
            nldev.get(Command::Domain, &[index, (Attribute::Domain, number)], Creator::of).ok()
        };
        let own = read(domain)?;
        let mut user =
            |it: &Creator| threads.user(it.thread.filter(|_| it.context == own.context)?);
        if let Some(owner) = user(&own) {
            return Some(owner);
        }
        let context = (device.index, own.context?);
        if let Some(owner) = named_domains.get(&context).and_then(|&known| user(&read(known)?)) {
            return Some(owner);
        }
        let found = nldev.find(Command::Domain, &[index], |answer| {
            let mut all = answer.entries(Attribute::Domains).map(Creator::of);
            all.find_map(|other| other.domain.zip(user(&other)))
        });
        let (named, owner) = found.ok()??;
        if named_domains.len() == MAX_NAMED_DOMAINS {
            named_domains.clear();
        }
        named_domains.insert(context, named);
        Some(owner)
    }

    fn creator(
        &mut self,
        name: &str,
        device: Device,
        qpn: Qpn,
        listing: &Listing,
    ) -> io::Result<Option<Creator>> {
        let index = (Attribute::DeviceIndex, device.index);
        let read = |answer: Attributes<'_>| is_named(answer, name).then(|| Creator::of(answer));
        for port in 1..=device.ports {
            let keys = [index, (Attribute::Port, port), (Attribute::Qpn, qpn.0)];
            match self.nldev.get(Command::QueuePair, &keys, read) {
                // It exists, but not on this port.
                Err(error) if is_errno(&error, Errno::AGAIN) => {}
                outcome => return outcome,
            }
        }
        // Until it first leaves RESET it is on no port, and only the full list shows it.
        match listing.0.get(name) {
            Some(Ok(all)) => Ok(all.get(&qpn.0).copied()),
            Some(Err(cause)) => Err(io::Error::other(cause.to_string())),
            None => Err(io::ErrorKind::WouldBlock.into()),
        }
    }
}

fn find_device(nldev: &mut Nldev, name: &str) -> io::Result<Option<Device>> {
    nldev.find(Command::Device, &[], |device| {
        let index = device.number(Attribute::DeviceIndex).filter(|_| is_named(device, name))?;
        Some(Device { index, ports: device.number(Attribute::Port)? })
    })
}

fn is_named(answer: Attributes<'_>, name: &str) -> bool {
    answer.text(Attribute::DeviceName) == Some(name.as_bytes())
}

fn is_errno(error: &io::Error, errno: Errno) -> bool {
    Errno::from_io_error(error) == Some(errno)
}
