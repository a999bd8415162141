//! Containers, from an engine or from namespaces.

pub mod apparmor;
pub mod image;
