//! Spreads connections over all the addresses of a host.
//!
//! S3 answers a look-up with several front ends, and its guide to performance asks clients to use them all. Left alone,
//! every connection would go to the one that the system sorts first.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use crate::base::memory::lock;

/// Looks the name up for each new connection, and offers first the address that has been given the fewest.
#[derive(Clone, Default)]
pub(super) struct SpreadingResolver {
    connections: Arc<Mutex<HashMap<IpAddr, u64>>>,
}

impl SpreadingResolver {
    /// The other addresses stay behind the chosen one, to be tried if it refuses.
    fn order(&self, mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
        // The system has put first the family, IPv4 or IPv6, that it has a route for.
        let Some(prefers_v4) = addresses.first().map(SocketAddr::is_ipv4) else { return addresses };
        let mut connections = lock(&self.connections);
        addresses.sort_by_key(|address| (address.is_ipv4() != prefers_v4, connections.get(&address.ip()).copied()));
        *connections.entry(addresses[0].ip()).or_default() += 1;
        addresses
    }
}

impl Resolve for SpreadingResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let resolver = self.clone();
        let name = name.as_str().to_owned();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name, 0)).await?;
            Ok(Box::new(resolver.order(found.collect()).into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_take_turns_within_the_preferred_family_and_keep_their_fallbacks() {
        let resolver = SpreadingResolver::default();
        let [a, b, c, v6] =
            ["192.0.2.1:0", "192.0.2.2:0", "192.0.2.3:0", "[2001:db8::1]:0"].map(|a| a.parse().unwrap());
        let firsts =
            [[a, v6, b], [a, v6, b], [b, a, v6], [a, b, c], [a, b, c]].map(|found| resolver.order(found.into())[0]);
        assert_eq!(firsts, [a, b, b, c, a]);
        assert_eq!(resolver.order(vec![a, v6, b, c]), [c, a, b, v6]);
    }
}
