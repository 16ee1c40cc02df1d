//! Which hosts may be sent a secret without TLS.

use std::net::IpAddr;

/// Whether traffic to this host is certain to stay on this machine. Any name other than `localhost` may resolve to a
/// remote address.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.to_canonical().is_loopback())
}
