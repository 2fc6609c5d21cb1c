//! Fields that several CM messages have: vendor options (ECE), private data and additional
//! information.

/// Enhanced connection establishment: a vendor's own options for a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ece {
    /// The vendor's OUI, or 0 for none.
    pub vendor: u32,
    /// Its options, which travel as the attribute modifier.
    pub options: u32,
}

/// Private data that does not fit its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{length} bytes of private data exceed the limit of {limit}; send the rest once connected")]
pub struct PrivateDataTooLong {
    /// What was given.
    pub length: usize,
    /// What fits.
    pub limit: usize,
}

/// Pads `bytes` with zeros to fill a private-data field.
pub fn private_data<const N: usize>(bytes: &[u8]) -> Result<[u8; N], PrivateDataTooLong> {
    let mut field = [0; N];
    let start =
        field.get_mut(..bytes.len()).ok_or(PrivateDataTooLong { length: bytes.len(), limit: N })?;
    start.copy_from_slice(bytes);
    Ok(field)
}

/// The 72 bytes in which REJ, APR and SIDR_REP can say more, such as where to go instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdditionalInfo {
    pub(super) length: u8,
    pub(super) buffer: [u8; 72],
}

impl AdditionalInfo {
    /// None at all.
    pub const EMPTY: Self = Self { length: 0, buffer: [0; 72] };

    /// Holds `bytes`, if there are at most 72.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        Some(Self { buffer: private_data(bytes).ok()?, length: bytes.len() as u8 })
    }

    /// The bytes that the sender says it filled.
    pub fn bytes(&self) -> &[u8] {
        self.buffer.get(..self.length.into()).unwrap_or(&self.buffer)
    }
}
