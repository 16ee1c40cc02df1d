//! One block of settings, such as `source` or `sink`. The code that parses a block takes (removes) each key that it
//! knows. Any key that is left at the end is an error.

use super::keys::{KeyCatalog, KeyStatus};
use super::notice_ignored;
use crate::error::{Error, Result, closest_match};

#[derive(Clone)]
pub struct Setting {
    pub key: String,
    pub value: String,
    /// Where the setting is written, such as `pipeline.yaml, line 4`. It is `None` for a setting from the command line.
    pub location: Option<String>,
}

impl Setting {
    pub fn locate_error(&self, error: Error) -> Error {
        locate_error(self.location.as_deref(), error)
    }
}

fn locate_error(location: Option<&str>, error: Error) -> Error {
    match location {
        Some(location) => error.with_context(location),
        None => error,
    }
}

#[derive(Clone)]
pub struct Block {
    pub name: String,
    pub location: Option<String>,
    pub settings: Vec<Setting>,
    /// The keys that the parsing code has asked for. The error for an unknown key suggests one of them.
    known_keys: Vec<String>,
}

impl Block {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), location: None, settings: Vec::new(), known_keys: Vec::new() }
    }

    /// A later value of a key replaces an earlier one.
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<String>) {
        let key = key.into();
        self.settings.retain(|setting| setting.key != key);
        self.settings.push(Setting { key, value: value.into(), location: None });
    }

    /// Returns a key's value, and leaves the key in the block.
    pub fn peek(&self, key: &str) -> Option<&str> {
        self.settings.iter().find(|setting| setting.key == key).map(|setting| setting.value.as_str())
    }

    pub fn locate_error(&self, error: Error) -> Error {
        locate_error(self.location.as_deref(), error)
    }

    /// Fails on a key that the catalog lacks or marks as refused. Removes the keys that the catalog marks as ignored.
    pub fn validate_keys(&mut self, catalog: &KeyCatalog) -> Result<()> {
        let kind = match catalog.types_of(&self.name) {
            types if types.is_empty() => "",
            types => self.clone().required("type", one_of(&types))?,
        };
        let usable = catalog.keys_of(&self.name, kind).filter(|key| key.status != KeyStatus::Refused);
        let usable = Vec::from_iter(usable.map(|key| key.name));
        for setting in self.settings.clone().iter().filter(|setting| kind.is_empty() || setting.key != "type") {
            let Some(key) = catalog.find(&self.name, kind, &setting.key) else {
                return Err(self.unknown_key_error_among(setting, &usable));
            };
            match key.status {
                KeyStatus::Refused => return Err(unsupported_key_error(setting, key.description, &usable)),
                KeyStatus::Ignored => {
                    notice_ignored(&setting.key, key.description);
                    self.settings.retain(|other| other.key != setting.key);
                }
                KeyStatus::Required | KeyStatus::Optional => {}
            }
        }
        Ok(())
    }

    /// Takes a key together with its location, so that an error can name the line when the value is parsed later.
    pub fn take_setting(&mut self, key: &str) -> Option<Setting> {
        self.take(key).filter(|setting| !setting.value.trim().is_empty())
    }

    fn take(&mut self, key: &str) -> Option<Setting> {
        self.known_keys.push(key.to_owned());
        self.settings.iter().position(|setting| setting.key == key).map(|index| self.settings.remove(index))
    }

    pub fn optional<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
        let Some(setting) = self.take(key) else { return Ok(None) };
        let invalid = |cause| setting.locate_error(Error::usage(format!("`{key}`: {cause}")).help("correct the value"));
        parse(&setting.value).map(Some).map_err(invalid)
    }

    pub fn required<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T> {
        self.optional(key, parse)?.ok_or_else(|| {
            // Keys with a long prefix in common are close to each other without being misspelt.
            let misspelt = closest_match(key, self.settings.iter().map(|setting| setting.key.as_str()))
                .filter(|other| strsim::damerau_levenshtein(key, other) <= 3);
            match self.settings.iter().find(|setting| Some(setting.key.as_str()) == misspelt) {
                Some(setting) => self.unknown_key_error(setting),
                None => self.locate_error(
                    Error::usage(format!("the {} block has no `{key}`", self.name)).help(format!("add `{key}: …`")),
                ),
            }
        })
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.take(key).map(|setting| setting.value).filter(|value| !value.is_empty())
    }

    pub fn required_text(&mut self, key: &str) -> Result<String> {
        self.required(key, |text| if text.is_empty() { Err("the value is empty".into()) } else { Ok(text.to_owned()) })
    }

    /// Takes all settings whose key starts with `prefix`, and strips the prefix from their keys.
    pub fn take_prefixed(&mut self, prefix: &str) -> Vec<Setting> {
        self.known_keys.push(format!("{prefix}*"));
        let taken = self.settings.extract_if(.., |setting| setting.key.starts_with(prefix));
        taken.map(|setting| Setting { key: setting.key[prefix.len()..].to_owned(), ..setting }).collect()
    }

    /// Fails with this reason if the block has the key.
    pub fn reject_key(&mut self, key: &str, reason: &str) -> Result<()> {
        match self.settings.iter().find(|setting| setting.key == key) {
            Some(setting) => Err(setting.locate_error(Error::usage(format!("`{key}`: {reason}")).help("remove it"))),
            None => Ok(()),
        }
    }

    /// Fails if the block still has a key that has not been taken.
    pub fn reject_unknown_keys(self) -> Result<()> {
        self.settings.first().map_or(Ok(()), |setting| Err(self.unknown_key_error(setting)))
    }

    fn unknown_key_error(&self, setting: &Setting) -> Error {
        self.unknown_key_error_among(setting, &Vec::from_iter(self.known_keys.iter().map(String::as_str)))
    }

    fn unknown_key_error_among(&self, setting: &Setting, known: &[&str]) -> Error {
        const MAX_LISTED_KEYS: usize = 12;
        let help = match closest_match(&setting.key, known.iter().copied()) {
            Some(key) => format!("did you mean `{key}`?"),
            None if known.len() <= MAX_LISTED_KEYS => format!("this block takes {}", known.join(", ")),
            None => "`inlet schema --markdown` lists the keys".into(),
        };
        let message = format!("the {} key `{}` is unknown or not implemented", self.name, setting.key);
        setting.locate_error(Error::usage(message).help(help))
    }
}

/// The error for a refused key. A misspelt key may match a refused prefix by accident, so the help suggests a similar
/// usable key if there is one.
fn unsupported_key_error(setting: &Setting, reason: &str, usable: &[&str]) -> Error {
    let similar = usable.iter().find(|name| strsim::damerau_levenshtein(name, &setting.key) <= 2);
    let help = similar.map_or("remove it".into(), |key| format!("did you mean `{key}`?"));
    setting.locate_error(Error::usage(format!("`{}` is not supported. {reason}", setting.key)).help(help))
}

/// A parser that accepts the given words, in any case.
pub fn one_of(words: &[&'static str]) -> impl Fn(&str) -> Result<&'static str, String> {
    move |text| choice(&Vec::from_iter(words.iter().map(|word| (*word, *word))))(text)
}

/// A parser that accepts the given words, in any case, and gives the value of each.
pub fn choice<T: Copy>(words: &[(&str, T)]) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, value)| *value);
        let all = || Vec::from_iter(words.iter().map(|(word, _)| *word)).join(" or ");
        found.ok_or_else(|| format!("`{text}` is not supported; use {}", all()))
    }
}

pub fn comma_separated(list: &str) -> Vec<String> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
}
