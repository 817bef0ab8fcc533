//! Stand-in vendors for `paceline demo`, `paceline sandbox` and the tests.
//!
//! A stand-in is an independent judge of the proxy. It follows what its vendor publishes, keeps
//! its own counts, and uses neither the proxy's meters nor a profile. All its time comes from
//! [`tokio::time`], so it runs as well under a paused clock.
//!
//! To add a vendor, write one file in `vendors/` with a [`StandIn`] and list it in [`STAND_INS`].
#![allow(clippy::result_large_err, reason = "an error here is a whole reply")]

mod call;
mod counter;
mod counters;
mod fault;
mod keys;
mod limit;
mod reply;
mod server;
mod settings;
mod state;
mod tally;
mod vendor;
mod vendors;
mod wire;

pub use call::Call;
pub use counter::Standing;
pub use counters::Counters;
pub use fault::{Fault, Injection};
pub use keys::{Claim, Keys, Lease};
pub use limit::{Figure, Limit, Shape};
pub use reply::Reply;
pub use settings::Settings;
pub use state::{Sandbox, UnknownLimit};
pub use tally::{Arrival, Tally};
pub use vendor::{Demo, DemoCall, StandIn, Vendor};
pub use vendors::STAND_INS;
pub use wire::tls_acceptor;
