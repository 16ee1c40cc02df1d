//! A rule of the `route` list: which tables go where.

use fancy_regex::{Captures, Regex};

use crate::error::{Error, Result};
use crate::settings::{Block, Setting};

pub struct Route {
    pub tables: Setting,
    pattern: Regex,
    /// The parts of `sink-table`, split at its dots.
    target: Vec<String>,
    replace_symbol: Option<String>,
}

impl Route {
    pub fn parse(mut block: Block, needs_database: bool) -> Result<Self> {
        let pattern = block.clone().required("source-table", compile_table_pattern)?;
        let replace_symbol = block.text("replace-symbol");
        let target = block.required("sink-table", |text| {
            let parts = Vec::from_iter(text.trim().split('.').map(String::from));
            if parts.len() > 3 || parts.iter().any(String::is_empty) || (needs_database && parts.len() < 2) {
                return Err(format!("`{text}` is not like db.table"));
            }
            let groups = text.split('$').skip(1).filter_map(|rest| rest.chars().next()?.to_digit(10));
            match groups.max().filter(|group| replace_symbol.is_none() && *group as usize >= pattern.captures_len()) {
                Some(group) => Err(format!("`{text}` asks for the group ${group}, which `source-table` does not have")),
                None => Ok(parts),
            }
        })?;
        let tables = block
            .take_setting("source-table")
            .ok_or_else(|| block.locate_error(Error::usage("`source-table` is empty")))?;
        block.text("description");
        block.reject_unknown_keys()?;
        Ok(Self { tables, pattern, target, replace_symbol })
    }

    /// The parts of the target's name, if the route matches this source table. A dot in the table's own name does not
    /// start a new part.
    pub fn target(&self, name: &[&str]) -> Option<Vec<String>> {
        let dotted = name.join(".");
        let groups = self.pattern.captures(dotted.as_str()).ok()??;
        let table_name = name.last()?;
        let part = |part: &String| match &self.replace_symbol {
            Some(symbol) => part.replace(symbol, table_name),
            None => substitute_groups(part, &groups),
        };
        Some(self.target.iter().map(part).collect())
    }
}

/// Compiles a `source-table` pattern, in which a bare dot is a dot, `\.` is any character, and a comma separates
/// alternatives.
fn compile_table_pattern(list: &str) -> Result<Regex, String> {
    let (mut pattern, mut characters, mut depth) = (String::new(), list.chars(), 0);
    while let Some(character) = characters.next() {
        depth += i32::from("[{".contains(character)) - i32::from("]}".contains(character));
        match character {
            '\\' => match characters.next() {
                Some('.') => pattern.push('.'),
                escaped => pattern.extend(['\\'].into_iter().chain(escaped)),
            },
            '.' => pattern.push_str(r"\."),
            ',' if depth == 0 => pattern.push('\n'),
            other => pattern.push(other),
        }
    }
    let alternatives = Vec::from_iter(pattern.lines().map(str::trim).filter(|alternative| !alternative.is_empty()));
    Regex::new(&format!("^(?:{})$", alternatives.join("|")))
        .map_err(|_| format!("`{list}` is not a regular expression"))
}

/// Replaces group references such as `$1`. As in Java, a second digit belongs to the number only if there is such a
/// group.
fn substitute_groups(template: &str, groups: &Captures<str>) -> String {
    let mut pieces = template.split('$');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let number = |digits: usize| {
            let number = piece.get(..digits)?.parse::<usize>().ok()?;
            (number < groups.len()).then_some((number, digits))
        };
        match number(2).or(number(1)) {
            Some((group, digits)) => {
                text.extend([groups.get(group).map_or("", |found| found.as_str()), &piece[digits..]])
            }
            None => text.extend(["$", piece]),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routed(settings: &[&str], name: [&str; 2]) -> Option<String> {
        let mut block = Block::new("route");
        ["source-table", "sink-table", "replace-symbol"]
            .iter()
            .zip(settings)
            .for_each(|(key, value)| block.set(*key, *value));
        Some(Route::parse(block, true).unwrap().target(&name)?.join("/"))
    }

    #[test]
    fn a_name_is_built_from_groups_or_from_the_symbol() {
        assert_eq!(routed(&[r"a.x, db_(\d{1,2}).(\.*)", "all.$2_$10"], ["db_7", "t"]).unwrap(), "all/t_70");
        assert_eq!(routed(&[r"db.\.*", "ods.o_<>", "<>"], ["db", "$1.x"]).unwrap(), "ods/o_$1.x");
    }

    #[test]
    fn a_pattern_matches_the_whole_name_in_its_own_case() {
        for name in [["DB", "t"], ["db", "t2"], ["xdb", "t"]] {
            assert_eq!(routed(&["db.t", "a.b"], name), None);
        }
    }
}
