//! Works out one table's mask from the rules, its own past, and the tables that it may descend from.

use std::collections::BTreeMap;

use super::fields::paths_after_renames;
use super::lineage::{Evidence, hidden_origin};
use super::rules::{MaskRules, Projection};
use super::table_mask::{Hidden, Identity, RuleMatch, TableMask, Treatment};
use super::{Sighting, State};
use crate::changelog::{TableId, TableSchema, is_unfit};
use crate::error::{Error, Result};

pub struct Decision<'a> {
    pub rules: &'a MaskRules,
    pub state: &'a State,
    pub id: &'a TableId,
    pub schema: &'a TableSchema,
    pub identity: Option<&'a Identity>,
    pub sighting: Sighting<'a>,
}

/// Hidden columns by their present names.
type Inheritance = BTreeMap<String, Hidden>;

impl<'a> Decision<'a> {
    /// The mask, after the user has been told of what no rule says.
    pub fn checked_mask(&self) -> Result<TableMask> {
        self.refuse_shadowed_rules()?;
        let (id, mut mask) = (self.id, self.mask());
        let key = self.schema.key_names();
        let was_withheld = self.own().is_some_and(|own| own.is_withheld);
        // Only a new copy can bring the rows that were passed over.
        let mut is_withheld = was_withheld && matches!(self.sighting, Sighting::Altered(_));
        for (name, hidden) in mask.enforced().filter(|(name, _)| self.schema.column(name).is_some()) {
            let Hidden { treatment, rule: RuleMatch { table, column, .. }, .. } = hidden;
            let reveal = format!("`--reveal-columns '{id}.{name}' --on-edit recopy` stores it as it is");
            let is_news = self.is_resumed() || self.own().is_none_or(|own| !own.columns.contains(name));
            if *treatment == Treatment::Exclude && key.contains(name) {
                let cause = format!("{id}.{name} is in the key, so it cannot be left out");
                let help = format!("name it in `--hash-columns` instead, or exclude the table; {reveal}");
                if !self.rules.can_copy_again || !(was_withheld || self.is_late()) {
                    return Err(Error::usage(cause).help(help));
                } else if is_news {
                    tracing::warn!("{id} is not mirrored: {cause} as {table}.{column} is; {help}");
                }
                is_withheld = true;
            } else if *treatment == Treatment::Hash && self.rules.hash_key.is_none() {
                return Err(Error::usage(format!("{id}.{name} is hashed, and this run has no key for that"))
                    .help("set INLET_HASH_KEY, or run the pipeline from the file that has its `hash-key`"));
            } else if is_news && self.rules.columns.treatment(id, name).is_none() {
                match self.rules.states(&hidden.rule) {
                    true => tracing::warn!("{id}.{name} is {treatment} because {table}.{column} is; {reveal}"),
                    false => tracing::warn!(
                        "{id}.{name} stays {treatment}, although this run has no rule for {table}.{column}; \
                         `--on-edit recopy` lifts such a mask"
                    ),
                }
            }
        }
        let was = self.own().and_then(|own| own.transform_of.as_ref());
        if let Some(table) = mask.transform_of.as_ref().filter(|table| *table != id && was != Some(table)) {
            tracing::warn!("{id} gets the transform of {table}, which it seems to come from, until it has its own");
        }
        mask.is_withheld = is_withheld;
        Ok(mask)
    }

    /// A rule that would hide a column must not lose to an earlier one that lets it through unnamed.
    fn refuse_shadowed_rules(&self) -> Result<()> {
        let (id, mut matching) = (self.id, self.rules.transforms_for(self.id));
        let Some(first) = matching.next() else { return Ok(()) };
        let is_unnamed = |name: &str| {
            !self.rules.hide(id, name)
                && !self.rules.columns.reveals(id, name)
                && first.projection.as_ref().is_none_or(|projection| !projection.passed.contains(name))
        };
        for later in matching {
            let is_meant_hidden = |name: &str| later.projection.as_ref().is_some_and(|it| it.treatment(name).is_some());
            if let Some(name) = self.names().find(|name| is_meant_hidden(name) && is_unnamed(name)) {
                let earlier = &first.setting.value;
                let error = Error::usage(format!(
                    "this rule would hide {id}.{name}, but only the earlier rule for `{earlier}` applies to that table"
                ));
                let help = format!("put this rule first, or say in the earlier one's projection what `{name}` becomes");
                return Err(later.setting.locate(error.help(help)));
            }
        }
        Ok(())
    }

    pub fn mask(&self) -> TableMask {
        let inherited = self.inheritance();
        let transform_of = self.transform_of(&inherited);
        let mut mask = TableMask {
            columns: self.schema.columns.iter().map(|column| column.name.clone()).collect(),
            identity: self.identity.cloned(),
            transform_of,
            ancestors: self.own().filter(|_| self.is_resumed()).map(|own| own.ancestors.clone()).unwrap_or_default(),
            found_nested: self.own().map(|own| own.found_nested.clone()).unwrap_or_default(),
            ..TableMask::default()
        };
        let mut names = BTreeMap::from_iter(inherited.iter().map(|(name, hidden)| (name.as_str(), hidden.is_pattern)));
        // Without a catalog, a rule for a field must be remembered before the field is seen.
        let globs = self.rules.columns.hiding().filter(|(it, _)| !self.rules.has_catalog && it.matches_table(self.id));
        names.extend(
            globs.map(|(glob, _)| glob.column_text()).map(|text| (text, text.contains(['*', '?', '[', '{', '\\']))),
        );
        let paths = self.rules.columns.hiding().filter(|_| !self.rules.has_catalog);
        names.extend(paths.flat_map(|(glob, _)| glob.paths_in(self.id)).map(|path| (path, true)));
        names.extend(self.names().map(|name| (name, false)));
        for (name, is_pattern) in names {
            let hidden = self.column(name, &inherited, mask.transform_of.as_ref());
            mask.hidden.extend(hidden.map(|hidden| (name.to_owned(), Hidden { is_pattern, ..hidden })));
        }
        mask
    }

    /// A glob comes first, then what the column has inherited, and then the transform.
    fn column(&self, name: &str, inherited: &Inheritance, transform_of: Option<&TableId>) -> Option<Hidden> {
        let matched = |treatment, table: &TableId, is_transform: bool| Hidden {
            treatment,
            rule: RuleMatch { table: table.clone(), column: name.to_owned(), is_transform },
            known_as: is_transform.then(|| name.to_owned()),
            is_namesake: false,
            is_pattern: false,
        };
        if let Some(treatment) = self.rules.columns.treatment(self.id, name) {
            return Some(matched(treatment, self.id, false));
        }
        let whole = Projection::default();
        let projection = transform_of.and_then(|table| self.rules.projection(table)).unwrap_or(&whole);
        let by_transform = projection.treatment(name).zip(transform_of);
        let by_transform = by_transform.map(|(treatment, table)| matched(treatment, table, true));
        let is_revealed = |hidden: &Hidden| {
            self.rules.columns.reveals(self.id, name) || (hidden.is_namesake && projection.passed.contains(name))
        };
        let Some(hidden) = inherited.get(name).filter(|hidden| !is_revealed(hidden)) else { return by_transform };
        let old_name = &hidden.rule.column;
        // A transform that refers to both names means another column by the new one.
        let is_mistaken = old_name != name && projection.read.contains(name) && projection.read.contains(old_name);
        Some(match (self.alias(name, inherited, projection), by_transform) {
            (Some(alias), _) => Hidden { known_as: Some(alias.to_owned()), ..hidden.clone() },
            (None, Some(own)) if (hidden.rule.is_transform || hidden.is_namesake) && !is_mistaken => {
                Hidden { is_namesake: hidden.is_namesake, ..own }
            }
            _ => Hidden { known_as: None, ..hidden.clone() },
        })
    }

    /// The earlier name of a renamed column, if the projection hides it by that name and no other column has a claim.
    fn alias<'b>(&self, name: &str, inherited: &'b Inheritance, projection: &Projection) -> Option<&'b str> {
        let RuleMatch { column: old_name, is_transform, .. } = &inherited.get(name)?.rule;
        let rule_name = |name: &str| inherited.get(name).map(|hidden| &hidden.rule.column);
        let has_claim = |other: &&str| rule_name(other).map_or(*other == old_name.as_str(), |known| known == old_name);
        let is_sole = self.names().filter(has_claim).eq([name]);
        let is_hidden_by_it = projection.read.contains(old_name) && projection.treatment(old_name).is_some();
        (*is_transform && old_name != name && is_sole && is_hidden_by_it).then_some(old_name)
    }

    /// The columns that are hidden because of an earlier table, which may be this one.
    fn inheritance(&self) -> Inheritance {
        let mut inherited = Inheritance::new();
        let was_visible = |name: &str| {
            self.state.schemas.get(self.id).is_some_and(|schema| schema.column(name).is_some())
                && self.own().is_none_or(|own| !own.hidden.contains_key(name))
        };
        let predecessors = self.predecessors();
        for (index, name) in self.schema.columns.iter().map(|column| &column.name).enumerate() {
            let origin =
                |(earlier, evidence): &(&'a TableMask, Evidence)| hidden_origin(earlier, self.schema, index, *evidence);
            let is_new = !self.is_resumed() && !was_visible(name) && self.may_be_another_table();
            let namesake = || self.namesakes().find_map(|mask| self.lend(mask.hidden_as(name)?));
            // The shadow table of an unrelated table must not bring its mask along when it is swapped in.
            let traced = predecessors.iter().filter_map(origin).filter(|it| !(it.is_namesake && was_visible(name)));
            let hidden =
                traced.rev().max_by_key(|hidden| hidden.treatment).or(self.own().and_then(|it| it.hidden_as(name)));
            let hidden = hidden.cloned().or_else(|| is_new.then(namesake).flatten());
            inherited.extend(hidden.filter(|_| self.names().any(|it| it == name)).map(|it| (name.clone(), it)));
        }
        // The names that are hidden, and that no column has now.
        let mut absent = Vec::from_iter(self.own().iter().flat_map(|own| own.hidden.clone()));
        if let (Some(own), Sighting::Altered(origins)) = (self.own(), self.sighting) {
            absent.extend(paths_after_renames(own, self.schema, origins));
        }
        if !self.rules.has_catalog {
            absent.extend(predecessors.iter().flat_map(|(earlier, _)| earlier.hidden.clone()));
            let others = self.namesakes().filter(|_| self.is_late()).flat_map(|mask| &mask.hidden);
            absent.extend(others.filter_map(|(name, hidden)| Some((name.clone(), self.lend(hidden)?))));
        }
        for (name, hidden) in absent.into_iter().filter(|(name, _)| self.schema.column(name).is_none()) {
            inherited.entry(name).or_insert(hidden);
        }
        inherited
    }

    /// The masked tables that this one is, or descends from.
    fn predecessors(&self) -> Vec<(&'a TableMask, Evidence<'a>)> {
        let numbers = |earlier: &TableMask| {
            let is_same_table = |now: &&Identity| earlier.identity.as_ref().is_some_and(|it| it.table == now.table);
            self.identity.filter(is_same_table).map(Evidence::Numbers)
        };
        let own = self.own().map(|own| match self.sighting {
            Sighting::Altered(origins) if self.rules.has_catalog => (own, Evidence::Origins(origins)),
            Sighting::Altered(origins) => (own, Evidence::SomeOrigins(origins)),
            Sighting::Resumed | Sighting::Found => (own, numbers(own).unwrap_or(Evidence::Names)),
        });
        if self.is_resumed() {
            return Vec::from_iter(own);
        }
        let mut found = Vec::new();
        if matches!(self.sighting, Sighting::Found) {
            let others = self.state.masks.iter().filter(|(other, _)| *other != self.id);
            found.extend(others.filter_map(|(other, mask)| {
                let is_shadow = self.state.has_first_tables && is_shadow_of(self.id, other);
                Some((&**mask, numbers(mask).or(is_shadow.then_some(Evidence::Names))?))
            }));
        }
        found.extend(self.own().iter().flat_map(|own| &own.ancestors).map(|ancestor| (ancestor, Evidence::Names)));
        own.into_iter().chain(found).collect()
    }

    /// The table whose transform applies to this one.
    fn transform_of(&self, inherited: &Inheritance) -> Option<TableId> {
        if let Some(rule) = self.rules.transforms_for(self.id).next() {
            return rule.projection.as_ref().map(|_| self.id.clone());
        }
        let has_all_columns = |mask: &&TableMask| {
            let is_masked = mask.columns.iter().any(|name| mask.hidden.contains_key(name));
            is_masked && mask.columns.iter().all(|name| self.schema.column(name).is_some())
        };
        let mut models = Vec::from_iter(self.own());
        if self.is_late() {
            models.extend(self.predecessors().into_iter().map(|(earlier, _)| earlier));
            models.extend(self.namesakes().filter(has_all_columns));
        }
        let fits = |projection: &Projection| {
            let has = |read: &String| {
                self.names().any(|name| name == read || self.alias(name, inherited, projection) == Some(read))
            };
            !self.rules.has_catalog || projection.read.iter().all(has)
        };
        let mut tables = models.into_iter().filter_map(|model| model.transform_of.as_ref());
        tables.find(|table| self.rules.projection(table).is_some_and(fits)).cloned()
    }

    /// The masks of the other tables, whose hidden names a later table inherits.
    fn namesakes(&self) -> impl Iterator<Item = &'a TableMask> {
        self.state.masks.iter().filter(|(other, _)| *other != self.id).map(|(_, mask)| &**mask)
    }

    /// Messages cannot be read again, so an unrelated table does not lose a column just because a projection omits it.
    fn lend(&self, hidden: &Hidden) -> Option<Hidden> {
        let is_omitted = hidden.rule.is_transform && hidden.treatment == Treatment::Exclude;
        (self.rules.can_copy_again || !is_omitted).then(|| Hidden { is_namesake: true, ..hidden.clone() })
    }

    /// Whether the table has appeared after those that the rules were written for.
    fn is_late(&self) -> bool {
        self.state.has_first_tables && !self.is_resumed() && !self.state.schemas.contains_key(self.id)
    }

    /// A database's table that is found anew may have been swapped for another.
    fn may_be_another_table(&self) -> bool {
        let is_found_anew = self.rules.has_catalog && matches!(self.sighting, Sighting::Found);
        self.is_late() || (self.state.has_first_tables && is_found_anew)
    }

    fn is_resumed(&self) -> bool {
        matches!(self.sighting, Sighting::Resumed)
    }

    fn own(&self) -> Option<&'a TableMask> {
        self.state.masks.get(self.id).map(|mask| &**mask)
    }

    /// The source's own columns. `_unfit` is screened member by member.
    fn names(&self) -> impl Iterator<Item = &'a str> {
        let has_unfit = self.rules.has_catalog && self.schema.columns.last().is_some_and(is_unfit);
        self.schema.columns[..self.schema.columns.len() - usize::from(has_unfit)].iter().map(|it| it.name.as_str())
    }
}

/// pt-online-schema-change and gh-ost alter a table under such a name, where a column may get a new name at once.
fn is_shadow_of(shadow: &TableId, table: &TableId) -> bool {
    let stem = ["_new", "_gho"].iter().find_map(|suffix| shadow.table.strip_prefix('_')?.strip_suffix(suffix));
    shadow.database == table.database
        && stem.is_some_and(|stem| stem.trim_start_matches('_') == table.table.trim_start_matches('_'))
}
