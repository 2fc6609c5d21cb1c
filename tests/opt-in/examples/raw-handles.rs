//! Passes raw handles in and out: a queue pair made with rdma-sys is adopted, first as a client and
//! then as a server, and sends a message to an ordinary connection.
//!
//! `IBCM_DEVICE=rxe0 raw-handles LOCAL_IP`

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{io, mem, slice, thread};

use ibcm::datapath::{CompletionQueue, Device, QpControl, QueuePair};
use ibcm::mad::QpState;
use ibcm::{Connection, Domain, Options, QueueSizes, Stack};
use rdma_sys::*;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TIMEOUT: Duration = Duration::from_secs(20);

fn main() -> Result<()> {
    let ip = std::env::args().nth(1).ok_or("usage: raw-handles LOCAL_IP")?.parse()?;
    let stack = Stack::open()?;
    let stack_domain = stack.domain(ip)?;
    let context = open(stack_domain.device().name())?;
    // SAFETY: it is closed last of all.
    let device = unsafe { Device::from_raw(context.cast()) }?;
    assert_eq!(device.as_raw(), Some(context.cast()));
    assert_eq!(device.name(), stack_domain.device().name());
    let domain = device.create_domain()?;
    check_handles_out(&domain)?;
    check_handles_out(&stack_domain)?;

    let listener = stack.listen((ip, 0))?;
    let address = listener.local_address();
    exercise(&domain, b"from a raw client", |control| {
        thread::scope(|scope| {
            let server = scope.spawn(|| listener.accept_timeout(TIMEOUT));
            let client = stack.route(address, &Options::default())?.adopt(control)?.connect()?;
            Ok((client, server.join().unwrap()?))
        })
    })?;
    exercise(&stack_domain, b"from a raw server", |control| {
        thread::scope(|scope| {
            let client = scope.spawn(|| stack.connect(address));
            let server = listener.next_request_timeout(TIMEOUT)?.adopt(control)?.accept()?;
            Ok((server, client.join().unwrap()?))
        })
    })?;

    drop((domain, device));
    // SAFETY: the context is still ours, and nothing else is left on it.
    unsafe {
        let pd = made(ibv_alloc_pd(context.as_ptr()))?;
        assert_eq!(ibv_dealloc_pd(pd.as_ptr()), 0);
        assert_eq!(ibv_close_device(context.as_ptr()), 0);
    }
    println!("verified a message from a raw client and from a raw server");
    Ok(())
}

fn made<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

fn raw<T>(handle: Option<NonNull<c_void>>) -> Result<*mut T> {
    Ok(handle.ok_or("a soft device has no raw handles")?.cast().as_ptr())
}

fn open(name: &str) -> Result<NonNull<ibv_context>> {
    let mut count = 0;
    // SAFETY: the list has `count` devices, and is freed after its last use.
    unsafe {
        let list = made(ibv_get_device_list(&mut count))?.as_ptr();
        let context = slice::from_raw_parts(list, count as usize)
            .iter()
            .find(|&&it| CStr::from_ptr(ibv_get_device_name(it)).to_bytes() == name.as_bytes())
            .map(|&device| made(ibv_open_device(device)));
        ibv_free_device_list(list);
        Ok(context.ok_or_else(|| format!("libibverbs has no device {name}"))??)
    }
}

/// The handles of a queue pair of ours, its domain and its device lead to one another.
fn check_handles_out(domain: &Domain) -> Result<()> {
    let sizes = QueueSizes::default();
    let mut completions = CompletionQueue::<()>::new(domain.device(), sizes.completions())?;
    let queue_pair = QueuePair::new(domain, &mut completions, &sizes)?;
    let control = queue_pair.control();
    let (qp, pd) = (raw::<ibv_qp>(control.as_raw())?, raw::<ibv_pd>(domain.as_raw())?);
    // SAFETY: `control` keeps both alive, and these fields never change.
    unsafe {
        assert_eq!(((*qp).qp_num, (*qp).pd), (control.number().0, pd));
        assert_eq!((*pd).context, raw(domain.device().as_raw())?);
    }
    Ok(())
}

/// Owns a raw queue pair and its completion queue.
struct Owner {
    qp: *mut ibv_qp,
    cq: *mut ibv_cq,
    drops: Arc<AtomicUsize>,
    _domain: Domain,
}

// SAFETY: libibverbs' objects may be destroyed on any thread.
unsafe impl Send for Owner {}

impl Owner {
    fn new(domain: &Domain) -> Result<Self> {
        let (context, pd) = (raw(domain.device().as_raw())?, raw(domain.as_raw())?);
        // SAFETY: `domain` keeps both alive, and zeros are valid attributes.
        unsafe {
            let cq = made(ibv_create_cq(context, 1, ptr::null_mut(), ptr::null_mut(), 0))?.as_ptr();
            let mut attributes = ibv_qp_init_attr {
                send_cq: cq,
                recv_cq: cq,
                cap: ibv_qp_cap { max_send_wr: 1, max_send_sge: 1, ..mem::zeroed() },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 1,
                ..mem::zeroed()
            };
            let qp = made(ibv_create_qp(pd, &mut attributes))?.as_ptr();
            Ok(Self { qp, cq, drops: Arc::default(), _domain: domain.clone() })
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: both are ours alone.
        unsafe { assert_eq!((ibv_destroy_qp(self.qp), ibv_destroy_cq(self.cq)), (0, 0)) };
        self.drops.fetch_add(1, SeqCst);
    }
}

/// Takes a raw queue pair through its life. `connect` gives its connection, and then the peer's.
fn exercise(
    domain: &Domain,
    message: &[u8],
    connect: impl FnOnce(QpControl) -> Result<(Connection<()>, Connection)>,
) -> Result<()> {
    let owner = Owner::new(domain)?;
    let (qp, drops) = (owner.qp, owner.drops.clone());
    // SAFETY: `owner` keeps the queue pair, its domain and its context alive.
    let control = unsafe { QpControl::from_raw(made(qp)?.cast(), owner) }?;
    assert_eq!(raw(control.as_raw())?, qp);
    assert_eq!(control.domain().as_raw(), domain.as_raw());
    assert_eq!(control.query()?.state, Some(QpState::Reset));

    let (adopted, ordinary) = connect(control)?;
    assert_eq!(drops.load(SeqCst), 0, "the connection keeps the owner");
    assert_eq!(adopted.qp_attributes()?.state, Some(QpState::ReadyToSend));
    // SAFETY: `adopted` keeps the owner, and nothing else posts or polls.
    unsafe { send(qp, message) }?;
    assert_eq!(ordinary.recv_timeout(TIMEOUT)?.as_deref(), Some(message));

    ordinary.close()?;
    assert!(adopted.wait_closed(TIMEOUT));
    assert_eq!(adopted.qp_attributes()?.state, Some(QpState::Error));
    assert_eq!(drops.load(SeqCst), 0, "a closed connection still keeps the owner");
    drop(adopted);
    // A worker of the stack may hold the queue pair a moment longer.
    wait_until("the owner is dropped", || Arc::strong_count(&drops) == 1);
    assert_eq!(drops.load(SeqCst), 1);
    Ok(())
}

/// # Safety
///
/// `qp` is alive, and nothing else polls its completion queue.
unsafe fn send(qp: *mut ibv_qp, message: &[u8]) -> Result<()> {
    let address = message.as_ptr().cast_mut();
    // SAFETY: the device only reads the message, and has finished before this returns.
    unsafe {
        let region = made(ibv_reg_mr((*qp).pd, address.cast(), message.len(), 0))?.as_ptr();
        let mut segment =
            ibv_sge { addr: address as u64, length: message.len() as u32, lkey: (*region).lkey };
        let mut request = ibv_send_wr {
            sg_list: &mut segment,
            num_sge: 1,
            opcode: ibv_wr_opcode::IBV_WR_SEND,
            ..mem::zeroed()
        };
        assert_eq!(ibv_post_send(qp, &mut request, &mut ptr::null_mut()), 0);
        let mut completion: ibv_wc = mem::zeroed();
        wait_until("the send completes", || ibv_poll_cq((*qp).send_cq, 1, &mut completion) == 1);
        assert_eq!(completion.status, ibv_wc_status::IBV_WC_SUCCESS);
        assert_eq!(ibv_dereg_mr(region), 0);
    }
    Ok(())
}

fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < TIMEOUT, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}
