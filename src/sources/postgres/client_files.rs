//! The files in which users of `psql` keep their services and passwords. No error here repeats a line of them.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::settings::Secret;
use crate::sources::database::ServerConfig;

/// An environment variable's value, unless it is empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The path of a file below the home folder, if that file exists.
pub fn home_file(name: &str) -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(name)).filter(|path| path.is_file())
}

/// Returns a service's parameters, from the user's service file or else from the system's.
pub fn service_parameters(service: &str) -> Result<Vec<(String, String)>> {
    let own = variable("PGSERVICEFILE").map(PathBuf::from).or_else(|| home_file(".pg_service.conf"));
    let system = variable("PGSYSCONFDIR").map(|folder| Path::new(&folder).join("pg_service.conf"));
    let heading = format!("[{service}]");
    for text in own.into_iter().chain(system).filter_map(|path| std::fs::read_to_string(path).ok()) {
        let mut lines = text.lines().map(str::trim).filter(|line| !line.starts_with('#'));
        if lines.any(|line| line == heading) {
            let pairs = lines.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
            return Ok(pairs.map(|(name, value)| (name.trim().to_owned(), value.to_owned())).collect());
        }
    }
    Err(Error::usage(format!("no service file defines the service `{service}`"))
        .help("add it to ~/.pg_service.conf, or set PGSERVICEFILE"))
}

/// Looks the login up in the password file. As for `psql`, a file that cannot be read has no passwords.
pub async fn password_from_file(server: &ServerConfig) -> Option<Secret> {
    let named = server.parameter("passfile").map(String::from).or_else(|| variable("PGPASSFILE"));
    let text = tokio::fs::read_to_string(named.map(PathBuf::from).or_else(|| home_file(".pgpass"))?).await.ok()?;
    let (port, database) = (server.port.to_string(), server.database.as_deref().unwrap_or_default());
    let find = |host: &str| find_password(&text, [host, &port, database, &server.username]);
    find(&server.hostname).or_else(|| find("localhost").filter(|_| server.is_unix_socket())).map(Secret)
}

/// Returns the password of the first line `host:port:database:user:password` that matches. `*` matches anything.
fn find_password(text: &str, login: [&str; 4]) -> Option<String> {
    text.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let mut fields = split_fields(line).into_iter();
        let matches = login.iter().all(|part| fields.next().is_some_and(|field| field == "*" || field == *part));
        fields.next().filter(|_| matches)
    })
}

/// Splits a line at its colons. A backslash escapes the next character.
fn split_fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            other => field.push(other),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_gives_the_password() {
        let text = "#*:*:*:*:comment\nshort:5432\n\\:\\:1:5432:*:me:a\\:b\\\\c\ndb:*:shop:me:first\n*:*:*:me:any\n";
        let find = |host, user| find_password(text, [host, "5432", "shop", user]);
        assert_eq!(find("::1", "me").as_deref(), Some("a:b\\c"));
        assert_eq!(find("db", "me").as_deref(), Some("first"));
        assert_eq!(find("short", "me").as_deref(), Some("any"));
        assert_eq!(find("db", "you"), None);
    }
}
