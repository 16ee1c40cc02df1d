//! Reads the weights of a collation's characters from the server. The lake compares strings by these weights to find
//! the rows that a foreign key acts on.

use std::sync::Arc;

use super::charset::BYTE_VALUES_CTE;
use super::connection::{Connection, quote_identifier};
use crate::changelog::Collation;
use crate::error::Result;
use crate::sources::mysql_dialect::Encoding;

/// The collations in which the weight of a text is just the weights of its characters, one by one. In other collations,
/// the rules of a language can join characters, or accents and case are compared in further passes.
const SIMPLE_COLLATIONS: &[&str] = &[
    "general_ci",
    "general_cs",
    "swedish_ci",
    "unicode_ci",
    "unicode_520_ci",
    "0900_ai_ci",
    "chinese_ci",
    "japanese_ci",
];
/// The number of Unicode planes whose weights are read. Later planes hold only ideographs and private-use characters.
const PLANES_WITH_WEIGHTS: u32 = 2;

/// Returns `None` if only the server can tell whether two texts are equal under the collation.
pub async fn read(
    connection: &mut Connection,
    Encoding { charset, collation }: &Encoding,
) -> Result<Option<Arc<Collation>>> {
    let collated = |text: &str| {
        format!("CONVERT({text} USING {}) COLLATE {}", quote_identifier(charset), quote_identifier(collation))
    };
    let ignores_trailing_spaces = connection.query_one(&format!("SELECT {} = 'a '", collated("'a'")), ()).await?;
    if collation.ends_with("_bin") {
        return Ok(Some(Arc::new(Collation { weights: Vec::new(), fallback_weight: None, ignores_trailing_spaces })));
    }
    if !collation.split_once('_').is_some_and(|(_, rules)| SIMPLE_COLLATIONS.contains(&rules)) {
        return Ok(None);
    }
    let weight = |code: &str| {
        format!("WEIGHT_STRING({})", collated(&format!("CONVERT(UNHEX(LPAD(HEX({code}), 8, '0')) USING utf32)")))
    };
    let sql = format!(
        "{BYTE_VALUES_CTE} SELECT code, {} FROM (SELECT a.n << 16 | b.n << 8 | c.n AS code FROM byte a, byte b, byte c WHERE a.n < {PLANES_WITH_WEIGHTS}) c",
        weight("code")
    );
    let mut weights = vec![Box::default(); (PLANES_WITH_WEIGHTS << 16) as usize];
    for (code, weight) in connection.query_all::<(usize, Option<Vec<u8>>)>(&sql, ()).await? {
        weights.get_mut(code).into_iter().for_each(|slot| *slot = weight.as_deref().unwrap_or_default().into());
    }
    // These are the first two characters after the planes that were read. If they have the same weight, the collation
    // is taken to give that weight to all later characters.
    let (one, other): (Vec<u8>, Vec<u8>) =
        connection.query_one(&format!("SELECT {}, {}", weight("131072"), weight("131073")), ()).await?;
    Ok(Some(Arc::new(Collation {
        weights,
        fallback_weight: (one == other).then(|| one.into()),
        ignores_trailing_spaces,
    })))
}
