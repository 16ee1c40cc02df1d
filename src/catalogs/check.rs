//! Checks for `inlet check` that the named catalogs answer, and that the tables' names are free in them. It changes
//! nothing, so it cannot tell whether a catalog allows changes.

use futures::{StreamExt, stream};

use super::files::CatalogFolder;
use super::registrar::{Permission, Registrar};
use super::settings::CatalogSettings;
use crate::changelog::TableId;
use crate::connector::{Finding, Findings};
use crate::environment::Environment;
use crate::error::{Kind, Result};
use crate::storage::{Folder, MAX_CONCURRENT_CALLS};
use crate::table::TableFolder;

pub async fn check(
    settings: &CatalogSettings,
    warehouse: &Folder,
    tables: &[TableId],
    takes_over: bool,
    env: &Environment,
    findings: &mut Findings,
) {
    let permission = if takes_over { Permission::TakeOver } else { Permission::Create };
    // Without tables, any name shows whether the catalog answers.
    let tables = if tables.is_empty() { vec![TableId::new("default", "inlet_check")] } else { tables.to_vec() };
    for address in settings.named.iter().flatten() {
        let registrar = &Registrar::new(CatalogFolder::new(warehouse, address), &settings.access, permission);
        let checks = stream::iter(tables.clone()).map(|id| check_table(registrar, warehouse, id, env));
        let (mut checks, mut is_ready) = (checks.buffered(MAX_CONCURRENT_CALLS), true);
        while let Some((id, outcome)) = checks.next().await {
            let Err(error) = outcome else { continue };
            is_ready = false;
            if error.kind() == Kind::Unreachable {
                findings.problem(error.with_context(format!("cannot reach the catalog {address}")));
                break;
            }
            let finding = Finding::problem(error.with_context(format!("{id} cannot be registered in {address}")));
            findings.add(finding.about_table(id, format!("tables cannot be registered in {address}")));
        }
        if is_ready {
            findings.pass(format!(
                "the catalog {address} answers, and no other table there has the name of one of the lake's"
            ));
        }
    }
}

async fn check_table(
    registrar: &Registrar,
    warehouse: &Folder,
    id: TableId,
    env: &Environment,
) -> (TableId, Result<()>) {
    let outcome = match TableFolder::open(warehouse, &id, env).await {
        Ok(table) => registrar.check_name(&table).await,
        Err(error) => Err(error),
    };
    (id, outcome)
}
