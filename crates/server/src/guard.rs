//! Who may call the server: the `Host` and `Origin` headers, and the API key.
//!
//! Any web page can make a browser send requests to loopback, under the page's own `Origin`, or under a `Host` name
//! that the page's owner has pointed there. Refusing both keeps such pages out.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::app::App;
use crate::failure::{Failure, Family};
use crate::page;
use crate::settings::{Error, Settings};

pub fn check_settings(settings: &Settings) -> Result<(), Error> {
    match &settings.api_key {
        Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => Err(Error::UnusableKey),
        None if !is_loopback(settings.address.ip()) && !settings.allow_unauthenticated => {
            Err(Error::Exposed(settings.address))
        }
        _ => Ok(()),
    }
}

/// Refuses what must be refused, answers preflights, and counts every response.
pub async fn admit(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let family = Family::of(&request);
    let response = match check_sender(&app.settings, request.headers()) {
        Err(failure) => failure.response(family),
        Ok(origin) => {
            let mut response = if request.method() == Method::OPTIONS {
                preflight(request.headers())
            } else if let Err(failure) = check_key(&app.settings, &request) {
                failure.response(family)
            } else {
                next.run(request).await
            };
            let headers = response.headers_mut();
            headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
            headers.insert(header::VARY, HeaderValue::from_static("origin"));
            headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
            response
        }
    };
    app.metrics.count_response(response.status());
    response
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

fn names_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
}

/// Gives the origin to allow, if the request has one.
fn check_sender(settings: &Settings, headers: &HeaderMap) -> Result<Option<HeaderValue>, Failure> {
    let forbid = |message: String| Err(Failure::new(StatusCode::FORBIDDEN, message));
    let host = headers.get(header::HOST);
    let authority = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let known = |name: &str| names_loopback(name) || settings.hosts.iter().any(|host| host.eq_ignore_ascii_case(name));
    if let Some(host) = host.filter(|_| is_loopback(settings.address.ip()) || !settings.hosts.is_empty())
        && !authority.as_ref().is_some_and(|authority| known(authority.host()))
    {
        return forbid(format!("the Host {host:?} is not this server's; to accept it, serve with --allow-host"));
    }
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(None) };
    let listed = |entry: &String| entry.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes());
    let own = Uri::try_from(origin.as_bytes()).is_ok_and(|uri| {
        uri.scheme().is_some() && (uri.host().is_some_and(names_loopback) || uri.authority() == authority.as_ref())
    });
    if own || settings.origins.iter().any(listed) {
        return Ok(Some(origin.clone()));
    }
    forbid(format!("pages from {origin:?} may not call this server; to let them, serve with --allow-origin"))
}

/// The page's files hold nothing private, and it has to load before it can ask for the key.
fn check_key(settings: &Settings, request: &Request) -> Result<(), Failure> {
    let path = request.uri().path();
    let is_public = matches!(path, "/health" | "/v1/health") || page::has(path);
    let Some(key) = settings.api_key.as_ref().filter(|_| !is_public) else { return Ok(()) };
    let text = |name| request.headers().get(name)?.to_str().ok();
    let bearer = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    if bearer.into_iter().chain(text("x-api-key")).any(|given| given.as_bytes().ct_eq(key.as_bytes()).into()) {
        return Ok(());
    }
    Err(Failure::new(
        StatusCode::UNAUTHORIZED,
        "the API key is missing or wrong; send it as a bearer token or in x-api-key",
    ))
}

fn preflight(headers: &HeaderMap) -> Response {
    let allowed = [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"), (header::ACCESS_CONTROL_MAX_AGE, "600")];
    let wanted = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    let wanted = wanted.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    (StatusCode::NO_CONTENT, allowed, wanted, ()).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_may_go_without_a_key() {
        let at = |address: &str| Settings { address: address.parse().unwrap(), ..Settings::default() };
        for address in ["127.0.0.1:1", "127.8.8.8:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
            assert!(check_settings(&at(address)).is_ok(), "{address}");
        }
        for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
            assert!(matches!(check_settings(&at(address)), Err(Error::Exposed(_))), "{address}");
            assert!(check_settings(&Settings { allow_unauthenticated: true, ..at(address) }).is_ok());
            assert!(check_settings(&Settings { api_key: Some("k".into()), ..at(address) }).is_ok());
            let empty = check_settings(&Settings { api_key: Some(String::new()), ..at(address) });
            assert!(matches!(empty, Err(Error::UnusableKey)));
        }
    }
}
