//! Decides whether a pipeline may write a table that its last checkpoint does not list.
//!
//! It may if it has created the table, if the folder is free, or if someone has made the table ahead and loses nothing
//! of it. Anything else takes `--take-over`. A table of another pipeline in the warehouse is refused even then.

use std::collections::BTreeSet;

use super::Lake;
use super::lake_table::LakeTable;
use super::options::OWNER;
use crate::changelog::{DEAD_LETTERS, TableId, TableSchema};
use crate::connector::STAGING;
use crate::error::{Error, Result};
use crate::table::{Keep, Layout, Options, TableFolder, Version, views};

/// What a pipeline finds under the name of one of its tables.
pub(super) enum Occupant {
    /// Nothing, or a table of its own.
    None,
    /// A table that someone else has made, and that has never had a row.
    EmptyTable,
    /// A table that someone else has made and filled.
    Table,
    /// No Paimon table, but this file, and maybe others.
    Files(String),
}

impl Lake {
    /// Fails for a table that the pipeline cannot write, whatever the user allows.
    pub(super) async fn check_writable(&self, layout: &Layout) -> Result<()> {
        if let Some(owner) = layout.schema.options.get(OWNER).filter(|owner| **owner != self.pipeline)
            && !super::state_folder(&self.warehouse, owner).file_names().await?.is_empty()
        {
            return Err(Error::setup(format!("the table {} belongs to the pipeline `{owner}`", layout.folder.id))
                .help(format!("carry that pipeline on with --name '{owner}', or use another warehouse")));
        }
        layout.check_writable()
    }

    pub(super) fn may_take_over(&self) -> bool {
        self.config.as_ref().is_some_and(|config| config.take_over)
    }

    /// Fails unless the pipeline may have the table, and its views their places. It writes nothing.
    pub(super) async fn admit(
        &self,
        folder: &TableFolder,
        layout: Option<&Layout>,
        version: &Version,
    ) -> Result<Occupant> {
        let id = &folder.id;
        if id.database == STAGING {
            return Ok(Occupant::None);
        }
        let asked = Options::stored(&self.options_of(id)).map(|options| options.views);
        views::check_places(folder, &asked.unwrap_or_default()).await?;
        let occupant = self.occupant(folder, layout, version).await?;
        let cause = match &occupant {
            Occupant::Table => format!("the table {id} exists, and the pipeline `{}` did not create it", self.pipeline),
            Occupant::Files(file) => format!("the folder of the table {id} holds someone else's files, such as {file}"),
            Occupant::None | Occupant::EmptyTable => return Ok(occupant),
        };
        if self.may_take_over() { Ok(occupant) } else { Err(refusal(id, cause)) }
    }

    async fn occupant(&self, folder: &TableFolder, layout: Option<&Layout>, version: &Version) -> Result<Occupant> {
        let Some(layout) = layout else {
            return Ok(folder.foreign_file().await?.map_or(Occupant::None, Occupant::Files));
        };
        Ok(match self.has_created(layout, version).await? {
            true => Occupant::None,
            false if version.snapshot.is_none() => Occupant::EmptyTable,
            false => Occupant::Table,
        })
    }

    /// Its name alone does not prove that, since the table may come from another warehouse or a deleted pipeline.
    pub(super) async fn has_created(&self, layout: &Layout, version: &Version) -> Result<bool> {
        Ok(layout.schema.options.get(OWNER) == Some(&self.pipeline)
            && (version.snapshot.is_none() || version.has_checkpoint_of(&layout.folder, &self.commit_user).await?))
    }
}

impl LakeTable {
    /// Makes a table that was just opened the pipeline's, if it may have it.
    pub async fn claim(&mut self) -> Result<()> {
        let id = &self.folder.id;
        match self.lake.admit(&self.folder, self.committed.as_deref(), &self.version).await? {
            Occupant::None => {}
            Occupant::EmptyTable => self.keeps_given_columns = !self.lake.may_take_over(),
            Occupant::Table => {
                tracing::info!("taking over the table {id}, which another writer has made");
                if self.lake.source_can_copy_again {
                    // Its rows may be ones that no source has any more.
                    self.keep = Keep::Forever;
                }
                self.folder.forget_pipelines().await?;
            }
            Occupant::Files(_) => tracing::warn!(
                "taking over the folder {}; the files in it stay, and whoever maintains them may delete those of {id}",
                self.folder
            ),
        }
        Ok(())
    }
}

/// Fails if an empty table that someone has made ahead would lose a column or its key.
pub(super) fn check_nothing_is_lost(id: &TableId, given: &TableSchema, wanted: &TableSchema) -> Result<()> {
    let [given_key, wanted_key] = [given, wanted].map(|schema| BTreeSet::from_iter(schema.key_names()));
    let lost = match given.columns.iter().find(|column| wanted.column(&column.name).is_none()) {
        Some(column) => format!("its column `{}`", column.name),
        None if given_key.is_empty() || given_key == wanted_key => return Ok(()),
        None => format!("its key ({})", given.key_names().join(", ")),
    };
    Err(refusal(id, format!("the table {id}, which this pipeline did not create, would lose {lost}")))
}

fn refusal(id: &TableId, cause: String) -> Error {
    let way_around = match id.database == DEAD_LETTERS {
        true => "give the pipeline another name with --name",
        false => "leave the table out with --exclude",
    };
    Error::setup(cause).help(format!("use another warehouse, {way_around}, or let inlet have it with --take-over"))
}
