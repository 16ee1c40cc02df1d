//! A password or token, and where it comes from. No error here repeats the secret, or the command that prints it.

use std::fmt::Display;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

use super::{Block, KeySet, Secret};
use crate::error::{Error, Result};

pub const PASSWORD_KEYS: KeySet = KeySet(include_str!("password_keys.txt"));
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub enum Password {
    #[default]
    None,
    Fixed(Secret),
    File(PathBuf),
    Command(String),
}

impl Password {
    /// Takes `key` and the [`PASSWORD_KEYS`] out of the block. If the block has none of them, the password comes from
    /// the environment variable that `keys` names as the default of `key`.
    pub fn parse(block: &mut Block, keys: KeySet, key: &str) -> Result<Self> {
        let from_variable = || {
            std::env::var(keys.default_of(key))
                .ok()
                .filter(|text| !text.is_empty())
                .map(|text| Self::Fixed(Secret(text)))
        };
        Ok(Self::parse_given(block, key)?.or_else(from_variable).unwrap_or_default())
    }

    /// Takes `key` and the [`PASSWORD_KEYS`] out of the block, and fails if it has more than one of them.
    pub fn parse_given(block: &mut Block, key: &str) -> Result<Option<Self>> {
        let given = [
            block.text(key).map(|text| Self::Fixed(Secret(text))),
            block.text("password-file").map(|path| Self::File(path.into())),
            block.text("password-command").map(Self::Command),
        ];
        let mut given = given.into_iter().flatten();
        match (given.next(), given.next()) {
            (first, None) => Ok(first),
            _ => Err(block.locate_error(
                Error::usage(format!("the {key} is given more than once"))
                    .help(format!("keep only one of the {key} itself, --password-file and --password-command")),
            )),
        }
    }

    /// Whether a later [`read`](Self::read) may give another password.
    pub fn is_renewable(&self) -> bool {
        matches!(self, Self::File(_) | Self::Command(_))
    }

    /// Returns the current password. A command gets `variables` in its environment. A running pipeline tries again
    /// after a failure, because a file can be missing for a moment and a token service can be down.
    pub async fn read(&self, variables: &[(&str, &str)]) -> Result<Option<Secret>> {
        let (bytes, origin, flag) = match self {
            Self::None => return Ok(None),
            Self::Fixed(secret) => return Ok(Some(secret.clone())),
            Self::File(path) => {
                let origin = format!("the password file {}", path.display());
                let unreadable = |error| {
                    Error::unreachable(format!("cannot read {origin}: {error}"))
                        .help("correct --password-file, or let this user read the file")
                };
                let bytes = tokio::fs::read(path).await.map_err(unreadable)?;
                (bytes, origin, "--password-file")
            }
            Self::Command(command) => {
                (run_command(command, variables).await?, "the password command's output".into(), "--password-command")
            }
        };
        match str::from_utf8(&bytes).map(|text| text.trim_end_matches(['\r', '\n'])) {
            Ok(text) if !text.is_empty() && !text.contains(['\n', '\0']) => Ok(Some(Secret(text.to_owned()))),
            _ => Err(Error::unreachable(format!("{origin} is not one line of text"))
                .help(format!("have {flag} give the password and nothing else"))),
        }
    }
}

/// The error for a password that the server has refused. While a secret is rotated, the server and the secret's file or
/// service disagree for a moment, so a running pipeline tries a renewable password again.
pub fn refused_password_error(message: impl Display, is_renewable: bool) -> Error {
    if is_renewable { Error::unreachable(message) } else { Error::setup(message) }
}

/// Returns what the command prints. Its error output is discarded, because that may show the secret too.
async fn run_command(command: &str, variables: &[(&str, &str)]) -> Result<Vec<u8>> {
    let failure = |cause: &dyn Display| {
        Error::unreachable(format!("the password command has failed: {cause}"))
            .help("run --password-command in a shell as this user, to see its messages")
    };
    let (shell, flag) = if cfg!(windows) { ("cmd", "/C") } else { ("/bin/sh", "-c") };
    let mut process = Command::new(shell);
    process.args([flag, command]).envs(variables.iter().copied()).kill_on_drop(true);
    let child = process.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let running = child.map_err(|error| failure(&error))?.wait_with_output();
    let output = tokio::time::timeout(COMMAND_TIMEOUT, running)
        .await
        .map_err(|_| failure(&format!("it has not ended in {}", humantime::format_duration(COMMAND_TIMEOUT))))?
        .map_err(|error| failure(&error))?;
    if output.status.success() { Ok(output.stdout) } else { Err(failure(&output.status)) }
}
