//! `doctor` names each fault that a guest is given, and its command mends it.
