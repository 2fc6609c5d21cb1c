//! The client of the subnet administrator.
