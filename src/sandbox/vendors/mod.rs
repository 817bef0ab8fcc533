//! One file for each vendor.

mod anthropic;
mod github;
mod handelsregister;
mod kr;
mod openai;
mod shared;
mod stripe;

use super::StandIn;

/// Every stand-in. `paceline demo` shows the first by default.
pub static STAND_INS: &[&StandIn] = &[
    &handelsregister::STAND_IN,
    &kr::DATA,
    &kr::PRO,
    &github::STAND_IN,
    &stripe::STAND_IN,
    &openai::STAND_IN,
    &anthropic::STAND_IN,
];
