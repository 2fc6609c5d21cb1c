//! Registers for a port's CM MADs, in the class versions that are free.
//!
//! A port has one receiver for each version of the CM class. If the standard version is free, the
//! host takes it, and ibcm's own version too. If ib_cm has it, the host takes only ibcm's version,
//! and reads the answers to its standard requests at a tracepoint (see `traced_port`).

use std::sync::{Arc, OnceLock};

use ibcm_mad::port::{HardwarePort, MadPort, UmadError, UmadPort};
use ibcm_mad::tracer::{Scope, TraceError, Tracer};
use ibcm_sys::Poller;

use crate::Reach;
use crate::addr::kernel_port;
use crate::source::Source;
use crate::traced_port::TracedPort;

/// What a host does about the standard version of the CM class.
#[derive(Clone, Copy, Debug, Default)]
pub enum ClassChoice {
    /// Take it, unless ib_cm has it.
    #[default]
    IfFree,
    /// Take it, unless ib_cm has it or the function says that ib_cm is going to be loaded.
    UnlessWanted(fn() -> bool),
    /// Take it, or fail to claim the port.
    Own,
    /// Never use it, not even to send requests.
    BesideKernel,
}

impl ClassChoice {
    /// Whether only our own class version is used.
    pub fn is_beside_kernel(self) -> bool {
        matches!(self, Self::BesideKernel)
    }
}

/// The result of registering for a port's CM MADs.
pub(crate) struct TakenClass {
    pub mads: Arc<dyn MadPort>,
    pub reach: Reach,
    /// The same port, if it reads answers at the tracepoint.
    pub traced: Option<Arc<TracedPort>>,
}

/// The class choice and the tracer, which all ports of a host share.
pub(crate) struct ClassPolicy {
    pub choice: ClassChoice,
    /// The tracer is attached when the first port needs it, unless the settings supplied one.
    pub tracer: OnceLock<Result<Arc<Tracer>, TraceError>>,
    poller: Arc<Poller>,
}

impl ClassPolicy {
    pub fn new(
        choice: ClassChoice,
        tracer: Option<Result<Tracer, TraceError>>,
        poller: Arc<Poller>,
    ) -> Self {
        let policy = Self { choice, tracer: OnceLock::new(), poller };
        if let Some(tracer) = tracer {
            let _ = policy.tracer.set(policy.watched(tracer));
        }
        policy
    }

    fn watched(&self, tracer: Result<Tracer, TraceError>) -> Result<Arc<Tracer>, TraceError> {
        let tracer = tracer?;
        Source::Tracer.watch(&self.poller, &tracer).map_err(TraceError::Io)?;
        Ok(Arc::new(tracer))
    }

    /// Takes the class of a device in software, where no kernel competes for it.
    pub fn take_in_software(&self, mads: Arc<dyn MadPort>) -> TakenClass {
        let reach =
            if self.choice.is_beside_kernel() { Reach::by_choice() } else { Reach::OwnsClass };
        TakenClass { mads, reach, traced: None }
    }

    pub fn take(&self, port: &HardwarePort) -> Result<TakenClass, UmadError> {
        let plain = |umad, reach| TakenClass { mads: Arc::new(umad), reach, traced: None };
        let class = match self.choice {
            ClassChoice::BesideKernel => {
                return Ok(plain(UmadPort::claim_cm_beside_kernel(port)?, Reach::by_choice()));
            }
            ClassChoice::UnlessWanted(is_wanted) if port.has_kernel_cm() || is_wanted() => {
                Err(UmadError::KernelCm)
            }
            _ => UmadPort::claim_cm(port),
        };
        match class {
            Ok(umad) if umad.claim_beside_kernel_too() => return Ok(plain(umad, Reach::OwnsClass)),
            Ok(umad) => return Ok(plain(umad, Reach::StandardVersionOnly)),
            Err(UmadError::KernelCm) if !matches!(self.choice, ClassChoice::Own) => {}
            Err(other) => return Err(other),
        }
        let umad = UmadPort::claim_cm_beside_kernel(port)?;
        match self.tracer.get_or_init(|| self.watched(Tracer::attach(Scope::Answers))) {
            Ok(tracer) => {
                let traced = Arc::new(TracedPort::new(umad, tracer.clone(), kernel_port(port)?)?);
                Ok(TakenClass {
                    mads: traced.clone(),
                    reach: Reach::BesideKernel,
                    traced: Some(traced),
                })
            }
            Err(cause) => Ok(plain(umad, without_tracer(cause))),
        }
    }
}

/// The reach of a port beside ib_cm whose answers cannot be traced.
pub fn without_tracer(cause: &TraceError) -> Reach {
    let remedy = if matches!(cause, TraceError::NoPrivilege) {
        "; ibcmd has them, for its clients"
    } else {
        ""
    };
    Reach::OwnVersionOnly(format!(
        "ib_cm gets the answers, and they cannot be traced: {cause}{remedy}"
    ))
}
