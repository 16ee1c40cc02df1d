//! The syntax tree of an expression. It keeps what the user wrote, apart from spacing and the case of keywords.

use std::fmt::{self, Display};

use super::functions::{Function, OnFailure};
use crate::changelog::{DataType, DeclaredSize};
use crate::error::Result;

/// An expression that is not yet bound to a table. Checkpoints store a digest of its `Display` text, so that text must
/// not change between releases.
#[derive(Clone, Debug)]
pub struct Syntax(pub(super) Node);

#[derive(Clone, Debug)]
pub(super) enum Node {
    Column(String),
    Null,
    Boolean(bool),
    Number(String),
    Text(String),
    Cast(Box<Node>, DataType, Option<DeclaredSize>, OnFailure),
    /// A call of a function or an operator. Operators are represented as functions.
    Call(&'static Function, Vec<Node>),
}

impl Syntax {
    pub fn column(name: &str) -> Self {
        Self(Node::Column(name.to_owned()))
    }

    pub fn null() -> Self {
        Self(Node::Null)
    }

    /// Wraps this expression in a call of the function with this name.
    pub fn wrap_in_call(self, function: &str) -> Result<Self> {
        Ok(Self(Node::Call(Function::find(function, 1)?, vec![self.0])))
    }

    /// Returns the column whose values are still recognizable in this expression's result. That is the case if the
    /// expression only casts the column, changes its case, trims it or replaces its NULLs.
    pub fn as_revealed_column(&self) -> Option<&str> {
        const REVEALING_FUNCTIONS: [&str; 5] = ["UPPER", "LOWER", "TRIM", "COALESCE", "IFNULL"];
        let mut node = &self.0;
        loop {
            node = match node {
                Node::Column(name) => return Some(name),
                Node::Cast(operand, ..) => operand,
                Node::Call(function, arguments) if REVEALING_FUNCTIONS.contains(&function.name) => arguments.first()?,
                _ => return None,
            };
        }
    }

    /// The column `c`, if this expression is `HASH(c)`.
    pub fn as_hashed_column(&self) -> Option<&str> {
        let Node::Call(function, arguments) = &self.0 else { return None };
        if let ("HASH", [Node::Column(name)]) = (function.name, &arguments[..]) { Some(name) } else { None }
    }

    pub fn replace_columns(&self, replacement: &impl Fn(&str) -> Result<Self>) -> Result<Self> {
        self.0.replace_columns(replacement).map(Self)
    }

    pub fn as_column(&self) -> Option<&str> {
        if let Node::Column(name) = &self.0 { Some(name) } else { None }
    }

    /// The names of the columns that this expression refers to, each once.
    pub fn columns(&self) -> Vec<String> {
        let mut names = Vec::new();
        self.0.visit(&mut |node| match node {
            Node::Column(name) if !names.contains(name) => names.push(name.clone()),
            _ => {}
        });
        names
    }
}

impl Node {
    fn replace_columns(&self, replacement: &impl Fn(&str) -> Result<Syntax>) -> Result<Self> {
        let replaced = |node: &Self| node.replace_columns(replacement);
        Ok(match self {
            Self::Column(name) => replacement(name)?.0,
            Self::Cast(operand, to, size, on_failure) => {
                Self::Cast(replaced(operand)?.into(), to.clone(), *size, *on_failure)
            }
            Self::Call(function, arguments) => {
                Self::Call(function, arguments.iter().map(replaced).collect::<Result<_>>()?)
            }
            constant => constant.clone(),
        })
    }

    pub fn visit(&self, visitor: &mut impl FnMut(&Node)) {
        visitor(self);
        match self {
            Self::Cast(operand, ..) => operand.visit(visitor),
            Self::Call(_, arguments) => arguments.iter().for_each(|argument| argument.visit(visitor)),
            _ => {}
        }
    }

    /// The text of this node, as an error message quotes it.
    pub fn quoted(&self) -> String {
        quoted(&self.to_string())
    }

    fn as_operand(&self) -> String {
        match self {
            Self::Call(function, _) if function.is_operator() && function.name != "[]" => format!("({self})"),
            _ => self.to_string(),
        }
    }
}

/// Puts a text in backticks, and cuts it short if it is long.
pub(super) fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 160;
    format!("`{text:.MAX_CHARS$}{}`", if text.chars().nth(MAX_CHARS).is_some() { "…" } else { "" })
}

impl Display for Syntax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Column(name) if is_plain_identifier(name) => f.write_str(name),
            Self::Column(name) => write!(f, "`{}`", name.replace('`', "``")),
            Self::Null => f.write_str("NULL"),
            Self::Boolean(value) => f.write_str(if *value { "TRUE" } else { "FALSE" }),
            Self::Number(digits) => f.write_str(digits),
            Self::Text(text) => write!(f, "'{}'", text.replace('\'', "''")),
            Self::Cast(operand, to, size, on_failure) => {
                let name = if *on_failure == OnFailure::Null { "TRY_CAST" } else { "CAST" };
                match (size, on_failure) {
                    // A precision above 3 has always been written as 3. That must not change, because checkpoints store
                    // a digest of this text.
                    (Some(DeclaredSize::Digits(digits)), _) => {
                        write!(f, "{name}({operand} AS TIMESTAMP({}))", digits.min(&3))
                    }
                    // The length of a VARCHAR affects the resulting values only in TRY_CAST, so the text includes the
                    // length only there.
                    (Some(DeclaredSize::Varying(length)), OnFailure::Null) => {
                        write!(f, "{name}({operand} AS VARCHAR({length}))")
                    }
                    _ => write!(f, "{name}({operand} AS {to})"),
                }
            }
            Self::Call(function, arguments) if function.is_operator() => {
                write_operator(f, function.name, &Vec::from_iter(arguments.iter().map(Self::as_operand)))
            }
            Self::Call(function, arguments) if function.name == "OVERLAY" => {
                let mut parts = ["OVERLAY(", " PLACING ", " FROM ", " FOR "].iter().zip(arguments);
                parts.try_for_each(|(keyword, argument)| write!(f, "{keyword}{}", argument.as_operand()))?;
                f.write_str(")")
            }
            Self::Call(function, arguments) => {
                write!(f, "{}({})", function.name, Vec::from_iter(arguments.iter().map(Self::to_string)).join(", "))
            }
        }
    }
}

fn is_plain_identifier(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && !["NULL", "TRUE", "FALSE"].iter().any(|word| word.eq_ignore_ascii_case(name))
}

fn write_operator(f: &mut fmt::Formatter<'_>, name: &str, operands: &[String]) -> fmt::Result {
    let arms = |arms: &[String]| -> String {
        let arm = |arm: &[String]| match arm {
            [when, then] => format!(" WHEN {when} THEN {then}"),
            otherwise => format!(" ELSE {}", otherwise.concat()),
        };
        arms.chunks(2).map(arm).collect()
    };
    match (name, operands) {
        ("CASE WHEN", _) => write!(f, "CASE{} END", arms(operands)),
        ("CASE", [value, rest @ ..]) => write!(f, "CASE {value}{} END", arms(rest)),
        ("BETWEEN", [value, low, high]) => write!(f, "{value} BETWEEN {low} AND {high}"),
        ("IN", [value, list @ ..]) => write!(f, "{value} IN ({})", list.join(", ")),
        ("LIKE" | "SIMILAR TO", [text, pattern, escape]) => write!(f, "{text} {name} {pattern} ESCAPE {escape}"),
        ("+ INTERVAL" | "- INTERVAL", [time, text, units]) => {
            write!(f, "{time} {name} {text} {}", units.trim_matches('\''))
        }
        ("ARRAY", elements) => write!(f, "ARRAY[{}]", elements.join(", ")),
        ("[]", [value, index]) => write!(f, "{value}[{index}]"),
        ("NOT" | "-", [value]) => write!(f, "{name} {value}"),
        (_, [value]) => write!(f, "{value} {name}"),
        _ => f.write_str(&operands.join(&format!(" {name} "))),
    }
}
