//! An ID's alternate path, for automatic path migration: proposing one by LAP, and moving to it.
//! `runtime::alternate` handles the peer's answer and the peer's own proposals.

use ibcm_mad::{Migration, Path, QpAttributes};

use super::id::{EventKind, Id};
use crate::{Paths, Result};

impl Id {
    /// The path to fail over to, if there is one.
    pub fn alternate_path(&self) -> Option<Path> {
        Some(self.runtime().lock().ids.alternate(self.key())?.path)
    }

    /// Proposes an alternate path for an open connection. `AlternateLoaded` or `AlternateError`
    /// follows; Linux never answers, so against it the error comes once the retries are used up.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the path is malformed, does not join our
    /// device and the peer, or cannot carry the connection's MTU.
    #[doc(alias = "LAP")]
    pub fn load_alternate(&self, paths: impl Into<Paths>) -> Result<()> {
        let call = self.begin_call()?;
        call.skip_unread()?;
        let link = self.runtime().link(&paths.into())?;
        self.runtime().follow_migration(self.key());
        self.runtime().step(|core, now| core.ids.load_alternate(now, self.key(), link))?;
        call.complete(|event| {
            matches!(event, EventKind::AlternateLoaded | EventKind::AlternateError(_))
        })
    }

    /// The attributes that give the alternate path to a queue pair of your own that is in RTS. It
    /// fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no alternate path.
    pub fn alternate_attributes(&self) -> Result<QpAttributes> {
        Ok(self.runtime().lock().ids.alternate_attributes(self.key())?)
    }

    /// Makes the alternate path the primary, for the attached queue pair and for the CM's messages.
    /// Call it too when a queue pair of your own has migrated.
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no alternate
    /// path.
    pub fn migrate_path(&self) -> Result<()> {
        self.alternate_attributes()?;
        let mut attributes = QpAttributes::default();
        attributes.migration = Some(Migration::Migrated);
        self.runtime().modify(self.key(), &attributes)?;
        Ok(self.runtime().step(|core, _| core.ids.migrated(self.key()))?)
    }
}
