//! The login logic that SQL connections and replication connections share: the password, the application name, the
//! allowed authentication methods, and the classification of errors.

use super::client_files::password_from_file;
use super::connection::server_error;
use crate::error::{Error, Result};
use crate::settings::{Password, Secret, is_loopback, refused_password_error};
use crate::sources::database::ServerConfig;
use crate::sources::tls::TlsMode;

/// The protocol's codes for the authentication methods that the server can ask for.
pub const AUTHENTICATION_OK: u32 = 0;
pub const CLEARTEXT_PASSWORD: u32 = 3;
pub const MD5_PASSWORD: u32 = 5;
pub const SASL: u32 = 10;
/// The names of these methods in `require_auth`.
const METHODS: [(u32, &str); 4] =
    [(AUTHENTICATION_OK, "none"), (CLEARTEXT_PASSWORD, "password"), (MD5_PASSWORD, "md5"), (SASL, "scram-sha-256")];
const UNSUPPORTED_METHODS: [&str; 3] = ["gss", "sspi", "oauth"];

const CLEARTEXT_REFUSED: &str = "the server asks for the password in the clear, and offers no TLS";
const METHOD_REFUSED: &str = "the server's way to log in is not one that require_auth allows";
pub const BINDING_REFUSED: &str = "server did not use channel binding";
pub const METHOD_UNSUPPORTED: &str = "unsupported authentication method";

/// The SQL condition that the row `a` of `pg_stat_activity` is a session of inlet. See [`application_name`].
pub const IS_INLET_SESSION: &str = "(a.application_name = 'inlet' OR a.application_name LIKE '% (inlet)')";

/// Returns the `application_name` of inlet's sessions. A name that the user has set gets the suffix ` (inlet)`. Without
/// the suffix, inlet could not tell its own sessions from those of another program that uses the same URL.
pub fn application_name(server: &ServerConfig) -> String {
    // The server truncates the name to 63 bytes, and escapes each byte outside printable ASCII as four bytes. Either
    // could cut the suffix off.
    let printable = |character: char| if matches!(character, ' '..='~') { character } else { '?' };
    match server.parameter("application_name").filter(|name| *name != "inlet") {
        Some(name) => format!("{} (inlet)", String::from_iter(name.chars().map(printable).take(55))),
        None => "inlet".into(),
    }
}

/// The password for one connection.
pub struct Login {
    pub password: Option<Secret>,
    /// Whether the next connection may get another password.
    is_renewable: bool,
}

impl Login {
    pub async fn read(server: &ServerConfig) -> Result<Self> {
        if let Password::None = server.password {
            let password = password_from_file(server).await;
            return Ok(Self { is_renewable: password.is_some(), password });
        }
        Ok(Self { password: server.current_password().await?, is_renewable: server.password.is_renewable() })
    }

    /// Converts an error that the server sends in place of accepting the login.
    pub fn server_error(&self, code: &str, message: &str, user: &str) -> Error {
        let text = format!("Postgres says: {message}");
        // RDS checks IAM tokens through PAM, whose refusal has the general code 28000.
        let names_method = |method: &&str| message.contains(&format!("{method} authentication failed"));
        if code == "28P01" || ["password", "PAM", "LDAP"].iter().any(names_method) {
            refused_password_error(text, self.is_renewable).help(
                "correct the user or the password, which may also come from PGPASSWORD, ~/.pgpass, --password-file or \
                 --password-command",
            )
        } else if code == "XX000" {
            // Proxies such as Neon's have only this code for a server that is starting or cannot be reached.
            Error::unreachable(text).help("check that the server behind this address is running")
        } else {
            server_error(code, message, user)
        }
    }
}

/// Returns the codes of the authentication methods that the settings forbid, each with the reason.
pub fn forbidden_methods(server: &ServerConfig, is_encrypted: bool) -> Result<Vec<(u32, &'static str)>> {
    let listed = Vec::from_iter(server.parameter("require_auth").into_iter().flat_map(|list| list.split(',')));
    let is_negated = listed.first().is_none_or(|name| name.starts_with('!'));
    let names = Vec::from_iter(listed.iter().map(|name| name.trim_start_matches('!')));
    let is_known = |name: &&str| METHODS.iter().any(|(_, known)| known == name) || UNSUPPORTED_METHODS.contains(name);
    if !names.iter().all(is_known) || listed.iter().any(|name| name.starts_with('!') != is_negated) {
        return Err(Error::usage("require_auth is not valid")
            .help("list some of none, password, md5 and scram-sha-256, with a `!` before each or before none"));
    }
    let may_send_cleartext =
        is_encrypted || server.tls.mode == TlsMode::Disable || server.is_unix_socket() || is_loopback(&server.hostname);
    let reason = |(code, name): (u32, &str)| match code {
        _ if names.contains(&name) == is_negated => Some((code, METHOD_REFUSED)),
        _ if code != SASL && server.parameter("channel_binding") == Some("require") => Some((code, BINDING_REFUSED)),
        CLEARTEXT_PASSWORD if !may_send_cleartext => Some((code, CLEARTEXT_REFUSED)),
        _ => None,
    };
    Ok(METHODS.into_iter().filter_map(reason).collect())
}

/// Converts a login failure that was detected on the client's side. The driver's errors have no types, so a refused
/// authentication method is recognized by the error's text. Any other failure counts as a broken connection.
pub fn client_error(server: &ServerConfig, cause: &str) -> Error {
    let remedies = [
        (
            CLEARTEXT_REFUSED,
            "turn on TLS in the server, or use scram-sha-256 in pg_hba.conf; \
             to send the password unencrypted, set sslmode=disable (`ssl.mode` in a pipeline file)",
        ),
        (METHOD_REFUSED, "change the method in pg_hba.conf, or require_auth"),
        (BINDING_REFUSED, "use TLS and scram-sha-256 in pg_hba.conf, or set channel_binding=prefer"),
        (METHOD_UNSUPPORTED, "use scram-sha-256 in pg_hba.conf"),
        ("unsupported SASL mechanism", "use scram-sha-256 in pg_hba.conf"),
    ];
    match remedies.into_iter().find(|(refusal, _)| cause.contains(refusal)) {
        Some((refusal, remedy)) => {
            Error::setup(format!("cannot log in to {}:{}: {refusal}", server.hostname, server.port)).help(remedy)
        }
        None => server.unreachable_error(cause),
    }
}
