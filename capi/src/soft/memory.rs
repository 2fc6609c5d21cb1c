//! The soft device's protection domains, memory regions and memory windows. These calls check the
//! program's arguments and keep the C structures. The device assigns the keys and checks each
//! access.

use std::ffi::c_int;
use std::sync::Arc;
use std::{io, ptr};

use ibcm::Access;
use ibcm_datapath::backend::{Backend, Handle, Object as Kind, Sharing};
use ibcm_datapath::verbs::abi::{self as verbs, Mr, Mw};
use ibcm_softroce::WindowType;
use ibcm_sys::Mutex;

use super::abi::{self, Pd};
use super::context::Context;
use super::object::{Object, new_object, supported};
use crate::abi::Opaque;
use crate::entry::{enter, given, given_mut};
use crate::error::{Error, Result, check, require};

pub type Domain = Object<Pd, Handle>;
pub type Region = Object<Mr, RegionState>;
pub type Window = Object<Mw, WindowState>;

pub struct RegionState {
    pub handle: Handle,
    params: Mutex<RegionParams>,
}

/// What a region was last registered with, beside its public fields.
struct RegionParams {
    domain: Arc<Domain>,
    access: u32,
    iova: u64,
}

pub struct WindowState {
    _domain: Arc<Domain>,
    pub handle: Handle,
    pub kind: WindowType,
}

/// The start of `ibv_mr_init_attr`, which is newer than the headers that `abi` is checked against.
#[repr(C)]
pub struct MrInitAttr {
    length: usize,
    access: u32,
    comp_mask: u64,
    iova: u64,
    addr: Opaque,
}

/// Faults the pages in, as an adapter's driver does, so that a bad range fails here and does not
/// crash the device later.
fn require_mapped(start: Opaque, length: usize, is_written: bool) -> Result<()> {
    let first = start.map_addr(|address| address & !(rustix::param::page_size() - 1));
    let end = start.addr().checked_add(length).filter(|_| isize::try_from(length).is_ok());
    let span =
        end.ok_or_else(|| Error::invalid("the range passes the end of memory"))? - first.addr();
    let advice = if is_written { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: none of these changes a byte.
    let has_failed = length > 0
        && unsafe {
            // Linux before 5.14 lacks this advice. There, `msync` at least finds unmapped pages.
            match libc::madvise(first, 0, advice) {
                0 => libc::madvise(first, span, advice) != 0,
                _ => libc::msync(first, span, libc::MS_ASYNC) != 0,
            }
        };
    let fault = |cause: io::Error| {
        Error::new(libc::EFAULT, format!("the range is not mapped with those rights: {cause}"))
    };
    if has_failed { Err(fault(io::Error::last_os_error())) } else { Ok(()) }
}

/// Checks a region, and returns it as the device takes it: its memory, its IOVA and its rights.
fn checked(
    start: Opaque,
    length: usize,
    iova: u64,
    access: u32,
) -> Result<(*mut [u8], u64, Access)> {
    let hints = abi::IBV_ACCESS_OPTIONAL_RANGE | abi::IBV_ACCESS_HUGETLB;
    let flags = access & !(hints | abi::IBV_ACCESS_ZERO_BASED);
    supported(Access::from_bits(flags).is_some(), "paging on demand, and no RDMA FLUSH")?;
    let rights = Access::from_bits_truncate(flags);
    require_mapped(start, length, rights.contains(Access::LOCAL_WRITE))?;
    let iova = if access & abi::IBV_ACCESS_ZERO_BASED != 0 { 0 } else { iova };
    Ok((ptr::slice_from_raw_parts_mut(start.cast(), length), iova, rights))
}

/// Registers a region. The program must keep the memory mapped until it deregisters it. The
/// program's pointers must be valid.
unsafe fn register(
    pd: Opaque,
    addr: Opaque,
    length: usize,
    iova: u64,
    access: u32,
) -> Result<Opaque> {
    // SAFETY: the caller's promise.
    let (domain, (memory, first, rights)) =
        (unsafe { Domain::share(pd) }?, checked(addr, length, iova, access)?);
    let context = &domain.context.clone();
    // SAFETY: the caller's promise.
    let made =
        unsafe { context.device.register_at(**domain, memory, first, rights, Sharing::Exclusive) }?;
    context.add(Kind::Region, made.handle);
    let (lkey, rkey) = (made.local_key, made.remote_key);
    let public = Mr { context: context.public(), pd, addr, length, handle: lkey, lkey, rkey };
    Ok(Region::create(
        context,
        public,
        RegionState { handle: made.handle, params: RegionParams { domain, access, iova }.into() },
    ))
}

/// Changes a region. If this fails, the region stays as it was. The program's pointers must be
/// valid.
unsafe fn reregister(
    region: Opaque,
    flags: c_int,
    domain: Opaque,
    range: (Opaque, usize),
    access: u32,
) -> Result<()> {
    use abi::{
        IBV_REREG_MR_CHANGE_ACCESS as ACCESS, IBV_REREG_MR_CHANGE_PD as DOMAIN,
        IBV_REREG_MR_CHANGE_TRANSLATION as RANGE,
    };
    let changes = |flag| flags & flag != 0;
    require(flags != 0 && flags & !(ACCESS | DOMAIN | RANGE) == 0, "the flags name no change")?;
    require(access == 0 || changes(ACCESS), "there are rights, but no flag for them")?;
    require(!changes(RANGE) || !range.0.is_null() && range.1 > 0, "the new range is empty")?;
    // SAFETY: the caller's promise.
    unsafe {
        let region = Region::at(region)?;
        let (context, public, mut old) = (&region.context, region.public(), region.params.lock());
        let domain =
            if changes(DOMAIN) { Domain::share_in(context, domain)? } else { old.domain.clone() };
        let ((addr, length), iova) = match changes(RANGE) {
            true => (range, range.0.addr() as u64),
            false => (((*public).addr, (*public).length), old.iova),
        };
        let access = if changes(ACCESS) { access } else { old.access };
        let (memory, first, rights) = checked(addr, length, iova, access)?;
        context.device.reregister(region.handle, **domain, memory, first, rights)?;
        ((*public).pd, (*public).addr, (*public).length) = (domain.public().cast(), addr, length);
        *old = RegionParams { domain, access, iova };
    }
    Ok(())
}

pub unsafe extern "C" fn alloc_mw(pd: Opaque, type_: u32) -> *mut Mw {
    new_object("ibv_alloc_mw", || {
        require(
            [abi::IBV_MW_TYPE_1, verbs::IBV_MW_TYPE_2].contains(&type_),
            "there is no such type",
        )?;
        let kind = if type_ == abi::IBV_MW_TYPE_1 { WindowType::One } else { WindowType::Two };
        // SAFETY: the program's promise.
        let domain = unsafe { Domain::share(pd) }?;
        let context = &domain.context.clone();
        let (handle, rkey) = context.device.create_window_of(**domain, kind)?;
        context.add(Kind::Window, handle);
        let public = Mw { context: context.public(), pd, rkey, handle: rkey, type_ };
        Ok(Window::create(context, public, WindowState { _domain: domain, handle, kind }).cast())
    })
}

pub unsafe extern "C" fn dealloc_mw(window: *mut Mw) -> c_int {
    // SAFETY: the program's promise.
    unsafe {
        Window::destroy("ibv_dealloc_mw", window.cast(), |it| {
            it.context.destroy(Kind::Window, it.handle)
        })
    }
}

verbs! {
    fn ibv_alloc_pd(public: *mut verbs::Context) -> Opaque {
        new_object("ibv_alloc_pd", || {
            // SAFETY: the program's promise.
            let context = unsafe { Context::share(public) }?;
            let handle = context.device.create_domain()?;
            Ok(Domain::create(&context, Pd { context: public, handle: handle.0 as u32 }, handle))
        })
    }

    fn ibv_dealloc_pd(domain: Opaque) -> c_int {
        // SAFETY: the program's promise.
        unsafe { Domain::destroy("ibv_dealloc_pd", domain, |_| Ok(())) }
    }

    fn ibv_reg_mr_iova2(domain: Opaque, start: Opaque, length: usize, iova: u64, access: u32) -> Opaque {
        // SAFETY: the program's promise.
        new_object("ibv_reg_mr", || unsafe { register(domain, start, length, iova, access) })
    }

    fn ibv_reg_mr_iova(domain: Opaque, start: Opaque, length: usize, iova: u64, access: u32) -> Opaque {
        // SAFETY: the program's promise.
        unsafe { ibv_reg_mr_iova2(domain, start, length, iova, access) }
    }

    fn ibv_reg_mr(domain: Opaque, start: Opaque, length: usize, access: u32) -> Opaque {
        // SAFETY: the program's promise.
        unsafe { ibv_reg_mr_iova2(domain, start, length, start.addr() as u64, access) }
    }

    fn ibv_reg_mr_ex(domain: Opaque, wanted: *const MrInitAttr) -> Opaque {
        const HAS_IOVA: u64 = 1;
        const HAS_ADDRESS: u64 = 2;
        const HAS_BUFFER: u64 = 32;
        let wanted = enter("ibv_reg_mr_ex", || {
            // SAFETY: the program's promise.
            let wanted = unsafe { given("the attributes", wanted) }?;
            supported(wanted.comp_mask & !(HAS_IOVA | HAS_BUFFER) == HAS_ADDRESS, "regions but those of ordinary memory").map(|()| wanted)
        });
        let Some(&MrInitAttr { length, access, comp_mask, iova, addr }) = wanted else { return ptr::null_mut() };
        let iova = if comp_mask & HAS_IOVA != 0 { iova } else { addr.addr() as u64 };
        // SAFETY: the program's promise.
        unsafe { ibv_reg_mr_iova2(domain, addr, length, iova, access) }
    }

    fn ibv_alloc_buf(_domain: Opaque, size: usize, buffer: *mut Opaque) -> Opaque {
        // SAFETY: the program's promise. An `ibv_buf` is opaque, so the memory stands for its own.
        new_object("ibv_alloc_buf", || unsafe {
            let buffer = given_mut("the place for the buffer", buffer)?;
            check("posix_memalign", libc::posix_memalign(buffer, rustix::param::page_size(), size)).map(|()| *buffer)
        })
    }

    fn ibv_free_buf(buffer: Opaque) {
        // SAFETY: it is from `ibv_alloc_buf`.
        unsafe { libc::free(buffer) };
    }

    fn ibv_reg_buf_mr(domain: Opaque, _buffer: Opaque, start: Opaque, length: usize, access: u32) -> Opaque {
        // SAFETY: the program's promise.
        unsafe { ibv_reg_mr(domain, start, length, access) }
    }

    fn ibv_rereg_mr(region: Opaque, flags: c_int, domain: Opaque, start: Opaque, length: usize, access: u32) -> c_int {
        // SAFETY: the program's promise.
        let changed = enter("ibv_rereg_mr", || unsafe { reregister(region, flags, domain, (start, length), access) });
        changed.map_or(abi::IBV_REREG_MR_ERR_INPUT, |()| 0)
    }

    fn ibv_dereg_mr(region: Opaque) -> c_int {
        // SAFETY: the program's promise.
        unsafe { Region::destroy("ibv_dereg_mr", region, |it| it.context.destroy(Kind::Region, it.handle)) }
    }
}
