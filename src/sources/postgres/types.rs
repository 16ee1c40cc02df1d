//! Which lake type each Postgres type gets.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::connection::Connection;
use crate::changelog::{DataType, DeclaredSize};
use crate::error::Result;
use crate::sources::mapping::DeclaredType;

const TYPES_SQL: &str = "
    SELECT t.oid, t.typbasetype, t.typtypmod, t.typndims,
           CASE WHEN t.typoutput = 'array_out'::regproc AND t.typdelim = ',' THEN t.typelem ELSE 0::oid END,
           ARRAY(SELECT e.oid || ' ' || e.xmin || ' ' || e.enumlabel FROM pg_enum e WHERE e.enumtypid = t.oid ORDER BY e.oid),
           ARRAY(SELECT a.atttypid FROM pg_attribute a WHERE a.attrelid = t.typrelid AND a.attnum > 0 ORDER BY a.attnum)
           || ARRAY(SELECT r.rngsubtype FROM pg_range r WHERE t.oid IN (r.rngtypid, r.rngmultitypid)),
           t.typname = 'hstore' AND t.typtype = 'b'
    FROM pg_type t
    WHERE t.typtype IN ('d', 'e', 'r', 'm') OR t.typelem <> 0 OR t.typname = 'hstore'
       OR t.typrelid IN (SELECT oid FROM pg_class WHERE relkind = 'c')
       OR t.typtype = 'c' AND ARRAY[t.oid, t.typarray] && ARRAY(SELECT DISTINCT atttypid FROM pg_attribute)";

/// A column's decoded type, and the form in which the copy reads its values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnDecoding {
    /// The lake type that the column's values are decoded to.
    pub lake: DataType,
    /// Whether the copy asks for the text form, because inlet does not decode the type's binary form.
    pub copied_as_text: bool,
    /// The column's type in Postgres, such as `varchar(20)` or `money`, if the type mapping treats that type specially.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declared: Option<DeclaredType>,
}

struct DerivedType {
    base: u32,
    modifier: i32,
    dimensions: i32,
    element: u32,
    labels: Vec<String>,
    /// The oids of the types of a composite type's fields, or of a range's bounds.
    parts: Vec<u32>,
    is_hstore: bool,
}

/// The types that are built from other types or from enum labels, by oid.
pub struct TypeCatalog(HashMap<u32, DerivedType>);

impl TypeCatalog {
    pub async fn read(connection: &Connection) -> Result<Self> {
        let rows = connection.query_all(TYPES_SQL, &[]).await?;
        let derived = |row: &tokio_postgres::Row| DerivedType {
            base: row.get(1),
            modifier: row.get(2),
            dimensions: row.get(3),
            element: row.get(4),
            labels: row.get(5),
            parts: row.get(6),
            is_hstore: row.get(7),
        };
        Ok(Self(rows.iter().map(|row| (row.get(0), derived(row))).collect()))
    }

    pub fn map(&self, oid: u32, modifier: i32, dimensions: i32) -> ColumnDecoding {
        match self.0.get(&oid) {
            Some(domain) if domain.base != 0 => self.map(domain.base, domain.modifier, domain.dimensions),
            Some(array) if array.element != 0 && dimensions <= 1 => match self.map(array.element, modifier, 0) {
                ColumnDecoding { lake: DataType::Array(_), .. } => ColumnDecoding::text(),
                element => {
                    ColumnDecoding { lake: DataType::Array(Box::new(element.lake)), copied_as_text: true, ..element }
                }
            },
            Some(extension) if extension.is_hstore => {
                ColumnDecoding { declared: Some(DeclaredType::Hstore), ..ColumnDecoding::text() }
            }
            _ => {
                let lake = built_in_type(oid, modifier);
                let (copied_as_text, declared) = (lake.is_none(), declared_type(oid, modifier));
                ColumnDecoding { lake: lake.unwrap_or(DataType::String), copied_as_text, declared }
            }
        }
    }

    /// Returns strings that describe what the text of the type's values depends on: enum labels, and the parts of
    /// composite types and ranges. If one of these facts changes, stored values read differently although no row was
    /// written.
    pub fn type_facts(&self, oid: u32) -> Vec<String> {
        let Some(derived) = self.0.get(&oid) else { return Vec::new() };
        let mut facts = derived.labels.clone();
        facts.extend((!derived.parts.is_empty()).then(|| format!("{oid} of {:?}", derived.parts)));
        facts.extend(
            [derived.base, derived.element].iter().chain(&derived.parts).flat_map(|part| self.type_facts(*part)),
        );
        facts
    }
}

impl ColumnDecoding {
    pub fn text() -> Self {
        Self { lake: DataType::String, copied_as_text: true, declared: None }
    }
}

/// Whether a value has the same text in both types, and a column can change from one type to the other without a
/// rewrite.
pub fn have_same_text_form(a: u32, b: u32) -> bool {
    a == b || [a, b].iter().all(|oid| [Type::TEXT.oid(), Type::VARCHAR.oid()].contains(oid))
}

/// Returns the declared type, if the type mapping treats it specially. `modifier` is -1 if the type has none. For a
/// text type, it is the length plus four.
fn declared_type(oid: u32, modifier: i32) -> Option<DeclaredType> {
    let (length, digits) = (u32::try_from(modifier - 4).ok(), u8::try_from(modifier).unwrap_or(6));
    Some(match Type::from_oid(oid)? {
        Type::BPCHAR => DeclaredType::Text(DeclaredSize::Fixed(length?)),
        Type::VARCHAR => DeclaredType::Text(DeclaredSize::Varying(length?)),
        Type::TIMESTAMP | Type::TIMESTAMPTZ => DeclaredType::Timestamp(digits),
        Type::TIME => DeclaredType::Time(digits),
        Type::BIT | Type::VARBIT => DeclaredType::BitString(modifier.try_into().ok()?),
        Type::NUMERIC => DeclaredType::Numeric,
        Type::BYTEA => DeclaredType::Bytea,
        Type::OID => DeclaredType::Oid,
        Type::INTERVAL => DeclaredType::Interval,
        Type::MONEY => DeclaredType::Money,
        Type::POINT => DeclaredType::Point,
        _ => return None,
    })
}

fn built_in_type(oid: u32, modifier: i32) -> Option<DataType> {
    Some(match Type::from_oid(oid)? {
        Type::BOOL => DataType::Boolean,
        Type::INT2 => DataType::SmallInt,
        Type::INT4 => DataType::Int,
        Type::INT8 => DataType::BigInt,
        Type::FLOAT4 => DataType::Float,
        Type::FLOAT8 => DataType::Double,
        // The scale is a signed number of eleven bits.
        Type::NUMERIC if modifier >= 4 => DataType::decimal((modifier - 4) >> 16, (modifier - 4) << 21 >> 21)?,
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::JSON => DataType::String,
        Type::BYTEA => DataType::Bytes,
        Type::DATE => DataType::Date,
        Type::TIMESTAMP => DataType::Timestamp,
        Type::TIMESTAMPTZ => DataType::TimestampTz,
        _ => return None,
    })
}
