//! A source table's transform and checks, bound to its current columns.

use std::sync::Arc;

use arrow::array::ArrayRef;

use super::Rules;
use super::masked_columns::{MaskedColumns, WildcardColumn};
use super::scope::Scope;
use super::transform::{Located, Transform};
use super::unfit::UnfitProjection;
use crate::changelog::{Column, DataType, TableId, TableSchema, escape_reserved_name, is_reserved_name};
use crate::connector::masks::TableMask;
use crate::error::{Error, Result, closest_match};
use crate::expression::{Expression, ProjectionItem, Syntax};

/// A column of the result.
pub enum Output {
    /// A column of the [`Scope`], by its index, passed on unchanged.
    Passthrough(usize),
    Computed(Expression),
}

impl Output {
    pub fn inputs(&self) -> &[usize] {
        match self {
            Self::Passthrough(input) => std::slice::from_ref(input),
            Self::Computed(expression) => expression.inputs(),
        }
    }

    pub fn expression(&self) -> Option<&Expression> {
        if let Self::Computed(expression) = self { Some(expression) } else { None }
    }

    /// Whether rows that differ in the column `input` always differ in this output too.
    pub fn is_one_to_one_with(&self, input: usize) -> bool {
        self.inputs() == [input] && self.expression().is_none_or(|expression| expression.one_to_one_input().is_some())
    }

    pub fn evaluate(&self, scope: &[ArrayRef], rows: usize, now_millis: i64) -> Result<ArrayRef> {
        match self {
            Self::Passthrough(input) => Ok(scope[*input].clone()),
            Self::Computed(expression) => expression.evaluate(scope, rows, now_millis),
        }
    }
}

/// The filter of a transform, or a check.
pub struct Condition {
    /// The condition, bound to a list of columns that has the program's outputs first, and then the columns of the
    /// scope.
    pub expression: Expression,
    /// The columns of the scope that the condition depends on, directly or through outputs.
    pub inputs: Vec<usize>,
    pub is_volatile: bool,
    /// The name of the check, or `None` for the filter.
    pub check_name: Option<String>,
    /// Whether a row that fails the condition ends the run.
    pub stops_pipeline: bool,
}

pub struct TransformProgram {
    pub id: TableId,
    pub source: Arc<TableSchema>,
    pub scope: Scope,
    pub outputs: Vec<Output>,
    /// The names and types of the outputs, and their key.
    pub schema: Arc<TableSchema>,
    /// For each column of the source's key, the value that a staged copy stores for it: the column itself, or its hash
    /// if it is hidden. A staged copy holds a table's copied rows until they are merged into their target. An entry is
    /// used only if no output already represents that column.
    pub staged_key: Vec<Output>,
    pub conditions: Vec<Condition>,
    /// `None` if the source has no column `_unfit`, or if all of its columns pass unchanged. `_unfit` holds the
    /// source's text of the values that did not fit their columns.
    pub unfit: Option<UnfitProjection>,
    pub soft_deletes: bool,
    pub source_has_catalog: bool,
}

impl TransformProgram {
    pub fn bind(rules: &Rules, id: &TableId, source: Arc<TableSchema>) -> Result<Self> {
        let first = Self::bind_in_scope(Scope::new(rules, id, &source), rules, id, &source);
        if first.is_ok() || rules.source_has_catalog {
            return first;
        }
        // The rules may refer to a column that no message has had yet. Such a column is NULL, and gets the first of
        // these types that the expressions accept.
        let mut attempts = [DataType::String, DataType::BigInt, DataType::Boolean].into_iter().map(|data_type| {
            let mut scope = Scope::new(rules, id, &source);
            for name in referred_columns(rules, id).into_iter().filter(|name| source.column(name).is_none()) {
                scope.add_unseen_column(Column::new(name, data_type.clone()));
            }
            Self::bind_in_scope(scope, rules, id, &source)
        });
        attempts.find(Result::is_ok).unwrap_or(first)
    }

    fn bind_in_scope(scope: Scope, rules: &Rules, id: &TableId, source: &Arc<TableSchema>) -> Result<Self> {
        let transform = rules.transform(id);
        let projection = transform.and_then(|transform| transform.projection.as_ref());
        let unmasked = TableMask::default();
        let masked = MaskedColumns {
            id,
            source,
            mask: rules.mask(id).unwrap_or(&unmasked),
            can_copy_again: rules.can_copy_again,
        };
        let mut outputs = match projection {
            Some(items) => {
                bind_projection(&items.value, &scope, &masked, rules).map_err(|error| items.locate_error(id, error))?
            }
            None => bind_projection(&[ProjectionItem::Wildcard], &scope, &masked, rules)
                .map_err(|error| error.with_context(id))?,
        };
        let may_hide = projection.is_some() || !masked.mask.hidden.is_empty();
        let unfit =
            (may_hide && rules.source_has_catalog).then(|| UnfitProjection::project(source, &mut outputs)).flatten();
        let (columns, outputs): (Vec<_>, Vec<_>) = outputs.into_iter().unzip();
        let key = output_key(transform, id, source, &columns, &outputs)?;
        let bind_condition = |written: &Located<Syntax>, check: Option<&String>, stops_pipeline: bool| {
            let visible = [&columns[..], &scope.columns].concat();
            let syntax = masked.rewrite(&written.value, |name| columns.iter().any(|column| column.name == name));
            let condition = syntax.and_then(|syntax| syntax.bind(&visible, &rules.expression_context));
            let mut condition = condition.map_err(|error| written.locate_error(id, error))?.into_condition();
            if condition
                .inputs()
                .iter()
                .filter_map(|input| input.checked_sub(outputs.len()))
                .any(|column| masked.is_hidden(column))
            {
                condition = condition.with_redacted_errors(Vec::new());
            }
            if *condition.data_type() != DataType::Boolean {
                let error =
                    Error::usage(format!("`{}` gives {}, not true or false", written.value, condition.data_type()));
                return Err(written.locate_error(id, error.help("compare it with something")));
            }
            let scope_inputs = |&input: &usize| {
                outputs.get(input).map_or_else(|| vec![input - outputs.len()], |output| output.inputs().to_vec())
            };
            let inputs = condition.inputs().iter().flat_map(scope_inputs).collect();
            let computed = condition.inputs().iter().filter_map(|input| outputs.get(*input)?.expression());
            let is_volatile = computed.chain([&condition]).any(Expression::is_volatile);
            Ok(Condition { expression: condition, inputs, is_volatile, check_name: check.cloned(), stops_pipeline })
        };
        let filter =
            transform.and_then(|transform| transform.filter.as_ref()).map(|filter| bind_condition(filter, None, false));
        // The checks that stop the run come last, so that they do not see a row that has gone to the dead letters.
        let (diverting, stopping): (Vec<_>, Vec<_>) = rules.checks(id).partition(|check| check.sends_to_dead_letters);
        let checks = diverting
            .iter()
            .chain(&stopping)
            .map(|check| bind_condition(&check.condition, Some(&check.name), !check.sends_to_dead_letters));
        let conditions = filter.into_iter().chain(checks).collect::<Result<_>>()?;
        let staged = |&input: &usize| {
            let column = &source.columns[input];
            if !masked.mask.is_secret_key_column(column)
                || outputs.iter().any(|output| output.is_one_to_one_with(input))
            {
                return Ok(Output::Passthrough(input));
            }
            let digest = if rules.expression_context.hash_key.is_some() { "HASH" } else { "SHA256" };
            Syntax::column(&column.name)
                .wrap_in_call(digest)?
                .bind(&scope.columns, &rules.expression_context)
                .map(Output::Computed)
        };
        let staged_key = source.key.iter().map(staged).collect::<Result<_>>()?;
        let mut schema = TableSchema { columns, key };
        // Documents get escaped names when they are decoded. A table without a reserved name keeps all of its names.
        let has_reserved_name = schema.columns.iter().any(|column| is_reserved_name(&column.name));
        if has_reserved_name && rules.is_for_lake && rules.source_has_catalog {
            schema.columns.iter_mut().for_each(|column| column.name = escape_reserved_name(&column.name).into_owned());
        }
        Ok(Self {
            id: id.clone(),
            schema: if schema == **source { source.clone() } else { Arc::new(schema) },
            source: source.clone(),
            scope,
            outputs,
            staged_key,
            conditions,
            unfit,
            soft_deletes: transform.is_some_and(|transform| transform.soft_deletes),
            source_has_catalog: rules.source_has_catalog,
        })
    }

    /// Whether the outputs are the source's columns, in their order.
    pub fn passes_all_columns(&self) -> bool {
        let is_passed =
            |(index, output): (usize, &Output)| matches!(output, Output::Passthrough(input) if *input == index);
        self.outputs.len() == self.scope.source_column_count && self.outputs.iter().enumerate().all(is_passed)
    }

    /// The conditions that remove rows: the filter, and the checks that send rows to the dead letters.
    pub fn filters(&self) -> impl Iterator<Item = &Condition> {
        self.conditions.iter().filter(|condition| !condition.stops_pipeline)
    }

    /// Whether an output is the same whenever it is computed from the same row.
    pub fn is_repeatable(&self, output: &Output) -> bool {
        !output.expression().is_some_and(Expression::is_volatile)
            && !output.inputs().iter().any(|input| self.scope.is_change_metadata(*input))
    }

    /// The table's own columns among `inputs` that are not in its key.
    pub fn non_key_inputs<'a>(&'a self, inputs: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
        inputs
            .iter()
            .copied()
            .filter(|input| *input < self.scope.source_column_count && !self.source.key.contains(input))
    }
}

fn referred_columns(rules: &Rules, id: &TableId) -> Vec<String> {
    let transform = rules.transform(id);
    let items = transform.iter().flat_map(|transform| &transform.projection).flat_map(|items| &items.value);
    let projected =
        items.filter_map(|item| if let ProjectionItem::Named(_, syntax) = item { Some(syntax) } else { None });
    let conditions =
        transform.iter().flat_map(|transform| &transform.filter).chain(rules.checks(id).map(|check| &check.condition));
    projected.chain(conditions.map(|condition| &condition.value)).flat_map(Syntax::columns).collect()
}

/// Binds a projection. A later item replaces an earlier one of the same name, but a `*` never replaces a named item.
fn bind_projection(
    items: &[ProjectionItem],
    scope: &Scope,
    masked: &MaskedColumns,
    rules: &Rules,
) -> Result<Vec<(Column, Output)>> {
    let bind = |name: &str, syntax: &Syntax| -> Result<(Column, Output)> {
        let mut expression = syntax.bind(&scope.columns, &rules.expression_context)?;
        if expression.inputs().iter().any(|input| masked.is_hidden(*input)) {
            if expression.passthrough_input().is_some() {
                return Err(Error::internal(format!("`{name}` would show a hidden column")));
            }
            let key = masked.source.key.iter().filter(|index| !masked.is_hidden(**index));
            expression =
                expression.with_redacted_errors(key.map(|index| (*index, scope.columns[*index].clone())).collect());
        }
        Ok((
            expression.column(name),
            expression.passthrough_input().map_or(Output::Computed(expression), Output::Passthrough),
        ))
    };
    let mut outputs = indexmap::IndexMap::new();
    for item in items {
        if let ProjectionItem::Named(name, syntax) = item {
            outputs.insert(name.clone(), bind(name, &masked.rewrite(syntax, |_| false)?)?);
            continue;
        }
        for (index, column) in scope.columns[..scope.source_column_count].iter().enumerate() {
            let output = match masked.expand_wildcard(&column.name)? {
                WildcardColumn::Unchanged => (column.clone(), Output::Passthrough(index)),
                WildcardColumn::Replaced(name, syntax) => bind(&name, &syntax)?,
                WildcardColumn::Omitted => continue,
            };
            outputs.entry(output.0.name.clone()).or_insert(output);
        }
    }
    Ok(outputs.into_values().collect())
}

fn output_key(
    transform: Option<&Transform>,
    id: &TableId,
    source: &TableSchema,
    columns: &[Column],
    outputs: &[Output],
) -> Result<Vec<usize>> {
    let positions = |names: &Located<Vec<String>>| {
        let found =
            names.value.iter().map(|name| column_index(columns, name)).collect::<Result<indexmap::IndexSet<_>>>();
        found.map(Vec::from_iter).map_err(|error| names.locate_error(id, error))
    };
    transform.and_then(|transform| transform.partition.as_ref()).map(positions).transpose()?;
    if let Some(names) = transform.and_then(|transform| transform.key.as_ref()) {
        return positions(names);
    }
    let kept = |&input: &usize| {
        let name = &source.columns[input].name;
        let named = columns.iter().position(|column| column.name == *name);
        named.or(outputs.iter().position(|output| output.is_one_to_one_with(input))).ok_or_else(|| {
            let error = Error::usage(format!("it leaves out `{name}`, which is in the key"))
                .help("add the column, or name another key with `primary-keys`");
            match transform.and_then(|transform| transform.projection.as_ref()) {
                Some(projection) => projection.locate_error(id, error),
                None => error.with_context(id),
            }
        })
    };
    source.key.iter().map(kept).collect()
}

pub fn column_index(columns: &[Column], name: &str) -> Result<usize> {
    columns.iter().position(|column| column.name == name).ok_or_else(|| {
        let names = || columns.iter().map(|column| column.name.as_str());
        let suggestion = closest_match(name, names()).or(names().find(|known| known.eq_ignore_ascii_case(name)));
        let all = || format!("its columns are {}", Vec::from_iter(names()).join(", "));
        Error::usage(format!("the table has no column `{name}`"))
            .help(suggestion.map_or_else(all, |suggestion| format!("did you mean `{suggestion}`?")))
    })
}
