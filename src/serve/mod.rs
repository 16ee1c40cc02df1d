//! The HTTP server of `inlet serve` and `--listen`.

mod access;
mod catalog;
mod metrics;
mod monitor;

use axum::Router;
use axum::middleware::from_fn_with_state;
pub use monitor::Monitor;
use tokio::net::{TcpListener, lookup_host};

use self::access::Guard;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::events::InternalEvent;
use crate::settings::{Access, Address};
use crate::storage::Folder;

pub struct Server {
    listener: TcpListener,
    routes: Router,
}

impl Server {
    pub async fn bind(
        address: &Address,
        access: &Access,
        lake: Option<(&Folder, &Environment)>,
        monitor: Option<Monitor>,
    ) -> Result<Self> {
        let unusable = |error: std::io::Error| {
            Error::setup(format!("cannot listen on {address}: {error}")).help("choose another address with --listen")
        };
        let resolved = Vec::from_iter(lookup_host((address.host.as_str(), address.port)).await.map_err(unusable)?);
        let guard = Guard::new(access, address, &resolved)?;
        let listener = TcpListener::bind(&resolved[..]).await.map_err(unusable)?;
        let url = format!("http://{}", listener.local_addr().map_err(unusable)?);
        let mut routes = Router::new();
        if let Some((warehouse, env)) = lake {
            InternalEvent::CatalogListening { warehouse: warehouse.to_string(), url: url.clone() }.emit();
            routes = catalog::routes(warehouse, env);
        }
        let (guarded, open) = monitor.map(Monitor::routes).unzip();
        if let Some(guarded) = guarded {
            InternalEvent::StatusPageListening { url }.emit();
            routes = routes.merge(guarded);
        }
        let routes = routes.layer(from_fn_with_state(guard, Guard::check_request));
        Ok(Self { listener, routes: routes.merge(open.unwrap_or_default()) })
    }

    /// Answers requests until the future is dropped.
    pub async fn run(self) -> Result<()> {
        axum::serve(self.listener, self.routes).await.map_err(Error::internal)
    }
}
