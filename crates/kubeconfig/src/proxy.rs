//! Chooses the proxy for an API server by the rules of client-go.

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

use crate::Error;

/// Go sends no request for these hosts to a proxy from the environment.
const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

/// Returns the proxy for `server`. `proxy_url` is the field of that name in the kubeconfig, which
/// wins over the variables, and to which `NO_PROXY` does not apply.
pub(crate) fn choose(
    server: &Uri,
    proxy_url: Option<String>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Uri>, Error> {
    if let Some(url) = proxy_url.filter(|url| !url.is_empty()) {
        return parse(&url, "proxy-url").map(Some);
    }
    let in_either_case = |name: &str| {
        let values = [variable(name), variable(&name.to_lowercase())];
        values.into_iter().flatten().find(|value| !value.is_empty())
    };
    let (name, default_port) = match server.scheme_str() {
        Some("http") => ("HTTP_PROXY", 80),
        _ => ("HTTPS_PROXY", 443),
    };
    let Some(url) = in_either_case(name) else {
        return Ok(None);
    };
    let proxy = parse(&url, name)?;
    let no_proxy = in_either_case("NO_PROXY").unwrap_or_default();
    let port = server.port_u16().unwrap_or(default_port);
    let hosts = no_proxy
        .split(',')
        .filter_map(|it| host_on_port(it.trim(), port));
    let exempt: Vec<_> = hosts.chain([LOOPBACK]).collect();
    let matcher = Matcher::builder()
        .all(proxy.to_string())
        .no(exempt.join(","));
    // `Matcher` does not apply `*` to an IP address.
    let is_exempt = exempt.contains(&"*") || matcher.build().intercept(server).is_none();
    Ok((!is_exempt).then_some(proxy))
}

/// Rewrites an entry of `NO_PROXY` for [`Matcher`], which knows no ports and no `*.`. Returns `None` if the
/// entry is empty, or is for another port.
fn host_on_port(entry: &str, port: u16) -> Option<&str> {
    let host = match entry.rsplit_once(':') {
        // An IPv6 address has a port only if it is in brackets.
        Some((host, only)) if !host.contains(':') || host.ends_with(']') => {
            (only.parse() == Ok(port)).then(|| host.trim_matches(['[', ']']))?
        }
        _ => entry,
    };
    Some(host.strip_prefix("*.").unwrap_or(host)).filter(|host| !host.is_empty())
}

fn parse(url: &str, source: &'static str) -> Result<Uri, Error> {
    let default_scheme = if url.contains("://") { "" } else { "http://" };
    let proxy = format!("{default_scheme}{url}").parse::<Uri>().ok();
    let is_supported = |proxy: &Uri| {
        matches!(
            proxy.scheme_str(),
            Some("http" | "https" | "socks5" | "socks5h")
        )
    };
    proxy.filter(is_supported).ok_or(Error::Proxy(source))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `variables` has the form `A=1 B=2`.
    fn proxy(server: &str, proxy_url: Option<&str>, variables: &str) -> Result<String, Error> {
        let variable = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|it| it.split_once('='));
            Some(pairs.find(|(key, _)| *key == name)?.1.to_owned())
        };
        let chosen = choose(
            &server.parse().unwrap(),
            proxy_url.map(Into::into),
            variable,
        )?;
        Ok(chosen.map_or("none".into(), |proxy| proxy.to_string()))
    }

    #[test]
    fn the_variables_apply_as_in_go() {
        for (server, variables, expected) in [
            ("https://a.test", "HTTPS_PROXY=p:1", "http://p:1/"),
            (
                "https://a.test",
                "HTTPS_PROXY= https_proxy=socks5://p:1",
                "socks5://p:1/",
            ),
            ("https://a.test", "HTTP_PROXY=p:1", "none"),
            ("http://a.test", "HTTP_PROXY=u:w@p:1", "http://u:w@p:1/"),
            ("http://a.test", "HTTPS_PROXY=p:1", "none"),
            (
                "https://a.b.test",
                "HTTPS_PROXY=p:1 NO_PROXY=*.b.test",
                "none",
            ),
            (
                "https://a.b.test:7",
                "HTTPS_PROXY=p:1 NO_PROXY=.b.test:7",
                "none",
            ),
            (
                "https://a.test",
                "HTTPS_PROXY=p:1 NO_PROXY=a.test:443",
                "none",
            ),
            (
                "https://a.test",
                "HTTPS_PROXY=p:1 NO_PROXY=a.test:7,",
                "http://p:1/",
            ),
            (
                "https://[fd00::1]:7",
                "HTTPS_PROXY=p:1 NO_PROXY=[fd00::1]:7",
                "none",
            ),
            (
                "https://[fd00::1]",
                "HTTPS_PROXY=p:1 NO_PROXY=fd00::/8",
                "none",
            ),
            ("https://localhost:6443", "HTTPS_PROXY=p:1", "none"),
            ("https://127.0.0.2", "HTTPS_PROXY=p:1", "none"),
            ("https://[::1]:6443", "HTTPS_PROXY=p:1", "none"),
            (
                "https://a.b.test",
                "HTTPS_PROXY=p:1 no_proxy=.b.test",
                "none",
            ),
            (
                "https://ab.test",
                "HTTPS_PROXY=p:1 NO_PROXY=b.test",
                "http://p:1/",
            ),
            (
                "https://10.1.2.3",
                "HTTPS_PROXY=p:1 NO_PROXY=x,10.0.0.0/8",
                "none",
            ),
            ("https://10.1.2.3", "HTTPS_PROXY=p:1 NO_PROXY=*", "none"),
            (
                "https://a.test:6443",
                "HTTPS_PROXY=p:1 NO_PROXY=a.test:6443",
                "none",
            ),
        ] {
            assert_eq!(
                proxy(server, None, variables).unwrap(),
                expected,
                "{server} {variables}"
            );
        }
    }

    #[test]
    fn the_kubeconfigs_proxy_has_no_exceptions() {
        let chosen = proxy(
            "https://localhost",
            Some("http://own:1"),
            "HTTPS_PROXY=p:1 NO_PROXY=*",
        );
        assert_eq!(chosen.unwrap(), "http://own:1/");
    }

    #[test]
    fn an_unusable_proxy_is_an_error_that_does_not_quote_it() {
        let error = proxy("https://a.test", None, "HTTPS_PROXY=ftp://u:secret@p").unwrap_err();
        assert_eq!(error.to_string(), "HTTPS_PROXY is not the URL of a proxy");
    }
}
