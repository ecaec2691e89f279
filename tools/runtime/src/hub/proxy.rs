//! Which proxy a request goes through. The variables mean what they do to curl and to Hugging Face's clients, where
//! ureq by itself would take the first that is set, whatever the address.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

/// A variable, in either case, unless it is absent or empty.
fn variable(name: &str) -> Option<String> {
    let spellings = [name.to_lowercase(), name.to_uppercase()];
    spellings.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

/// Whether one entry of `NO_PROXY` covers a host: `*`, a range of addresses, or a domain with all that is under it.
fn covers(entry: &str, host: &str) -> bool {
    let host = host.trim_matches(['[', ']']).to_lowercase();
    if let Ok(range) = entry.parse::<IpNet>() {
        return host.parse::<IpAddr>().is_ok_and(|address| range.contains(&address));
    }
    let domain = entry.trim_start_matches("*.").trim_start_matches('.').to_lowercase();
    entry == "*" || host == domain || host.ends_with(&format!(".{domain}"))
}

/// The proxy for an address, or why the one that is set cannot be used.
pub(super) fn for_address(address: &Uri) -> Result<Option<Proxy>, String> {
    let exempt = variable("no_proxy").unwrap_or_default();
    if exempt.split(',').any(|entry| covers(entry.trim(), address.host().unwrap_or_default())) {
        return Ok(None);
    }
    let own = if address.scheme_str() == Some("http") { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    for name in [own, "ALL_PROXY"] {
        let Some(value) = variable(name) else { continue };
        // The value is not shown, since it may hold a password.
        let proxy = Proxy::new(&value).map_err(|_| format!("{name} is not the address of a proxy"))?;
        if !matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) {
            return Err(format!("{name} names a SOCKS proxy, and hipc needs an HTTP one in {own}"));
        }
        return Ok(Some(proxy));
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::covers;

    #[test]
    fn an_exemption_covers_its_domain_or_its_range() {
        for (entry, host) in [
            ("*", "a.b"),
            ("B.c", "a.b.c"),
            (".b.c", "b.c"),
            ("*.c", "b.c"),
            ("10.0.0.0/8", "10.1.2.3"),
            ("::1", "[::1]"),
        ] {
            assert!(covers(entry, host), "{entry} {host}");
        }
        for (entry, host) in [("", "a.b"), ("b.c", "ab.c"), ("10.0.0.0/8", "11.1.2.3"), ("10.0.0.0/8", "a.b")] {
            assert!(!covers(entry, host), "{entry} {host}");
        }
    }
}
