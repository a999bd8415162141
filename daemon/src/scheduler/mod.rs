//! Who runs when, and in which container.
//!
//! `admission` shares out the cores, and `quota` limits the live sandboxes. `pools` has a `pool` of
//! containers for each profile, which the `factory` makes.

mod admission;
mod factory;
mod lease;
mod networks;
pub mod pool;
mod pools;
mod quota;
mod taken_over;

pub use self::admission::{Admission, Admitted, Lane};
pub use self::lease::{Lease, ProfilePool};
pub use self::pool::ContainerId;
pub use self::pools::{Pools, RuntimeStatus, stopping};
pub use self::quota::{Quota, QuotaPermit};
