//! `libibverbs.so.1` for the soft device, with the symbols and versions of rdma-core's.
//!
//! The device belongs to our `librdmacm.so.1`, which must be loaded too. The verbs that need it
//! are `forwarded` there.
//!
//! The other modules need no device. `names` and `rates` convert numbers, `host` answers questions
//! about sysfs and `fork`, and `absent` has stubs for every remaining symbol.

/// Exports functions under a symbol version. They may unwind, which is how a thread is cancelled.
macro_rules! export {
    ($version:literal $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)+) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result $body

        #[cfg(versioned)]
        std::arch::global_asm!(concat!(".symver ", stringify!($name), ", ", stringify!($name), "@@IBVERBS_", $version));
    )+};
}

/// Exports a symbol of this module under a version that is not its default one.
macro_rules! also_export {
    ($symbol:ident as $name:ident, $version:literal) => {
        #[cfg(versioned)]
        std::arch::global_asm!(concat!(
            ".symver ",
            stringify!($symbol),
            ", ",
            stringify!($name),
            "@IBVERBS_",
            $version
        ));
    };
}

/// Exports functions of rdma-core's private interface, under the version of each of its releases
/// from 24 to 65. The default is that of releases 34 to 56.
macro_rules! export_private {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)+) => {$(
        export! { "PRIVATE_34" fn $name($($argument: $type),*) -> $result $body }
        also_export!($name as $name, "PRIVATE_22");
        also_export!($name as $name, "PRIVATE_25");
        also_export!($name as $name, "PRIVATE_33");
        also_export!($name as $name, "PRIVATE_57");
        also_export!($name as $name, "PRIVATE_59");
        also_export!($name as $name, "PRIVATE_64");
        also_export!($name as $name, "PRIVATE_65");
    )+};
}

mod absent;
mod forwarded;
mod host;
mod names;
mod rates;

/// Our librdmacm looks for this symbol, to tell our libibverbs from rdma-core's.
#[unsafe(no_mangle)]
pub static IBCM_SOFT_VERBS: u8 = 1;
