//! Settings: what they are, and where they come from.

mod settings;

pub use settings::*;
