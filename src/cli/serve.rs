//! `inlet serve`.

use tokio_util::sync::CancellationToken;

use super::lake::Lake;
use super::run::stop_on_signal;
use crate::environment::Environment;
use crate::error::{Kind, Result};
use crate::serve::Server;
use crate::settings::{Access, Address};
use crate::storage::Folder;

#[derive(clap::Args)]
pub struct Arguments {
    warehouse: String,
    /// A port on loopback, or HOST:PORT. An address that is not on loopback needs a token
    #[arg(long, value_name = "ADDR", default_value = "8181", value_parser = Address::parse)]
    listen: Address,
    /// The bearer token that clients must send [default: $INLET_TOKEN, which other users cannot see]
    #[arg(long)]
    token: Option<String>,
    /// Without a token, answer everyone who reaches the address
    #[arg(long)]
    allow_anonymous: bool,
}

pub async fn execute(arguments: Arguments, env: &Environment) -> Result<()> {
    let (warehouse, stopped) = (Folder::open(&arguments.warehouse)?, stop_on_signal(CancellationToken::new())?);
    // An empty warehouse only gets a warning: its path may be mistyped, but its pipeline may also be about to start.
    match Lake::open(&warehouse, env).await {
        Err(error) if error.kind() == Kind::Unreachable => return Err(error),
        Err(error) => tracing::warn!("{error}"),
        Ok(_) => {}
    }
    let access = Access { token: arguments.token, allows_anonymous: arguments.allow_anonymous };
    let server = Server::bind(&arguments.listen, &access, Some((&warehouse, env)), None).await?;
    tokio::select! {
        outcome = server.run() => outcome,
        () = stopped => Ok(()),
    }
}
