//! Where the kernel keeps the members of its RDMA structures, from its BTF.
//!
//! The format is in the kernel's `Documentation/bpf/btf.rst`. Only names and offsets are needed, so
//! one pass over the 150,000 types finds them, and nothing else is kept.

use std::collections::HashMap;
use std::{fs, io};

use super::error::TraceError;

const KERNEL: &str = "/sys/kernel/btf/vmlinux";
/// The BTF of ib_core. The file is absent if ib_core is built in.
const MODULE: &str = "/sys/kernel/btf/ib_core";
const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;

/// The offsets in bytes, by `structure.member`, of the structures whose names start with `ib_`.
pub(super) struct Offsets(HashMap<String, u32>);

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(4 * index..)?.first_chunk()?))
}

/// A file's types and its strings.
fn sections(file: &[u8]) -> Option<[&[u8]; 2]> {
    let body = file.get(word(file, 1)? as usize..).filter(|_| file[..2] == MAGIC.to_ne_bytes())?;
    let section = |at| body.get(word(file, at)? as usize..)?.get(..word(file, at + 1)? as usize);
    Some([section(2)?, section(4)?])
}

/// How many words follow the first three of a type.
fn trailing_words(kind: u32, count: usize) -> Option<usize> {
    Some(match kind {
        2 | 7..=12 | 16 | 18 => 0,
        1 | 14 | 17 => 1,
        3 => 3,
        6 | 13 => 2 * count,
        4 | 5 | 15 | 19 => 3 * count,
        _ => return None,
    })
}

impl Offsets {
    pub fn of_running_kernel() -> Result<Self, TraceError> {
        let read = |path| match fs::read(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        };
        let kernel = read(KERNEL)?.ok_or(TraceError::NoBtf)?;
        Self::parse(&kernel, read(MODULE)?.as_deref()).ok_or(TraceError::NoBtf)
    }

    /// Reads the kernel's BTF and then the module's. A module's own definition replaces the
    /// kernel's: it may have been built from other headers.
    fn parse(kernel: &[u8], module: Option<&[u8]>) -> Option<Self> {
        let [kernel_types, kernel_names] = sections(kernel)?;
        let [module_types, module_names] = module.map_or(Some([&[][..]; 2]), sections)?;
        let from = |at: u32| match (at as usize).checked_sub(kernel_names.len()) {
            Some(at) => module_names.get(at..),
            None => kernel_names.get(at as usize..),
        };
        let name = |at| std::ffi::CStr::from_bytes_until_nul(from(at)?).ok()?.to_str().ok();
        let mut offsets = HashMap::new();
        for mut types in [kernel_types, module_types] {
            while let Some((own_name, info)) = word(types, 0).zip(word(types, 1)) {
                let (kind, count) = (info >> 24 & 0x1f, (info & 0xffff) as usize);
                if kind == STRUCT && from(own_name)?.starts_with(b"ib_") {
                    for at in (1..=count).map(|member| 3 * member) {
                        let key = format!("{}.{}", name(own_name)?, name(word(types, at)?)?);
                        // The top byte may hold the width of a bit field.
                        offsets.insert(key, (word(types, at + 2)? & 0xff_ffff) / 8);
                    }
                }
                types = types.get(4 * (3 + trailing_words(kind, count)?)..)?;
            }
        }
        Some(Self(offsets))
    }

    /// The offset of a nested member: the sum of these members' offsets, with no pointer between
    /// them.
    pub fn of(&self, members: &[&'static str]) -> Result<i32, TraceError> {
        let offset =
            |&name| self.0.get(name).map(|&it| it as i32).ok_or(TraceError::NoMember(name));
        members.iter().map(offset).sum()
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    fn file(types: &[u32], names: &str) -> Vec<u8> {
        let (length, magic) = (4 * types.len() as u32, [MAGIC, 1]);
        let header = [24, 0, length, length, names.len() as u32];
        [magic.as_bytes(), header.as_bytes(), types.as_bytes(), names.as_bytes()].concat()
    }

    #[test]
    fn a_module_adds_to_the_kernel_and_overrides_it_and_no_cut_file_panics() {
        let (integer, structure) = ([0, 1 << 24, 4, 32], [1, 4 << 24 | 1, 8, 6, 1, 32]);
        let kernel = file(&[&integer[..], &structure].concat(), "\0ib_a\0x\0");
        let own = [8, 1 << 31 | 4 << 24 | 2, 16, 6, 1, 0, 13, 1, 3 << 24 | 64];
        let module = file(&[&own[..], &[1, 4 << 24 | 1, 16, 6, 1, 96]].concat(), "ib_b\0y\0");

        assert_eq!(Offsets::parse(&kernel, None).unwrap().of(&["ib_a.x"]).unwrap(), 4);
        let both = Offsets::parse(&kernel, Some(&module)).unwrap();
        assert_eq!(both.of(&["ib_b.y", "ib_a.x"]).unwrap(), 8 + 12);
        assert!(both.of(&["ib_b.z"]).unwrap_err().to_string().contains("ib_b.z"));
        for length in 0..module.len() {
            assert!(Offsets::parse(&kernel, Some(&module[..length])).is_none());
        }
    }
}
