//! Searches files for values that must not be in them, also where compression or an encoding hides them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use apache_avro::types::Value as Avro;
use arrow::array::ArrayData;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::Value as Json;

/// Searches `folder` recursively, and returns each match as "SECRET in PATH".
///
/// The search covers the names of files and folders, every byte of every file (and so Parquet's footers), the decoded
/// values of Parquet and Avro files, and the strings and byte arrays in JSON. Numbers and times are found by their text
/// only in Parquet values. Statistics keep 16 characters of a text, so a secret should be no longer.
pub fn find_secrets(folder: impl AsRef<Path>, secrets: &[&str]) -> Vec<String> {
    let mut found = Vec::new();
    for path in paths_below(folder.as_ref()) {
        let mut pieces = vec![path.file_name().unwrap().as_encoded_bytes().to_vec()];
        // A folder has no contents, and a running pipeline may have deleted a file.
        if let Ok(bytes) = fs::read(&path) {
            decode(bytes.into(), &mut pieces);
        }
        let is_there =
            |secret: &&&str| pieces.iter().any(|piece| memchr::memmem::find(piece, secret.as_bytes()).is_some());
        found.extend(secrets.iter().filter(is_there).map(|secret| format!("{secret} in {}", path.display())));
    }
    found
}

#[track_caller]
pub fn assert_no_secrets(folder: impl AsRef<Path>, secrets: &[&str]) {
    assert!(folder.as_ref().is_dir(), "there is no folder {}", folder.as_ref().display());
    let found = find_secrets(folder, secrets);
    assert!(found.is_empty(), "found:\n{}", found.join("\n"));
}

/// Returns a checksum of each file below `folder`, to detect files that were added, removed or changed.
pub fn file_checksums(folder: impl AsRef<Path>) -> BTreeMap<PathBuf, u32> {
    let files = paths_below(folder.as_ref()).into_iter().filter(|path| path.is_file());
    files.map(|path| (path.clone(), crc32fast::hash(&fs::read(path).unwrap()))).collect()
}

fn paths_below(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| paths_below(&path).into_iter().chain([path])).collect()
}

/// A file that a killed process has left unfinished is searched as far as it can be decoded.
fn decode(bytes: Bytes, pieces: &mut Vec<Vec<u8>>) {
    pieces.push(bytes.to_vec());
    if bytes.starts_with(b"PAR1") && bytes.ends_with(b"PAR1") && bytes.len() > 4 {
        decode_parquet(bytes, pieces);
    } else if bytes.starts_with(b"Obj\x01") {
        apache_avro::Reader::new(&bytes[..]).unwrap().for_each(|record| decode_avro(record.unwrap(), pieces));
    } else {
        let documents = serde_json::Deserializer::from_slice(&bytes).into_iter::<Json>();
        documents.map_while(Result::ok).for_each(|document| decode_json(document, pieces));
    }
}

fn decode_parquet(bytes: Bytes, pieces: &mut Vec<Vec<u8>>) {
    for batch in ParquetRecordBatchReaderBuilder::try_new(bytes).unwrap().build().unwrap() {
        for column in batch.unwrap().columns() {
            add_buffers(&column.to_data(), pieces);
            if let Ok(formatter) = ArrayFormatter::try_new(column, &FormatOptions::new()) {
                let texts = (0..column.len()).filter_map(|row| formatter.value(row).try_to_string().ok());
                pieces.push(Vec::from_iter(texts).join("\n").into());
            }
        }
    }
}

/// Adds the array's raw buffers, which hold the unencoded values of binary columns at any depth of nesting.
fn add_buffers(array: &ArrayData, pieces: &mut Vec<Vec<u8>>) {
    pieces.extend(array.buffers().iter().map(|buffer| buffer.to_vec()));
    array.child_data().iter().for_each(|child| add_buffers(child, pieces));
}

fn decode_avro(value: Avro, pieces: &mut Vec<Vec<u8>>) {
    match value {
        Avro::Bytes(bytes) | Avro::Fixed(_, bytes) => pieces.push(bytes),
        Avro::String(text) => pieces.push(text.into()),
        Avro::Union(_, inner) => decode_avro(*inner, pieces),
        Avro::Array(items) => items.into_iter().for_each(|item| decode_avro(item, pieces)),
        Avro::Record(fields) => fields.into_iter().for_each(|(_, field)| decode_avro(field, pieces)),
        Avro::Map(entries) => {
            for (key, value) in entries {
                pieces.push(key.into());
                decode_avro(value, pieces);
            }
        }
        _ => {}
    }
}

/// Checkpoint records encode bytes as arrays of numbers, or in Base64.
fn decode_json(value: Json, pieces: &mut Vec<Vec<u8>>) {
    match value {
        Json::String(text) => pieces.extend(BASE64_STANDARD.decode(&text).into_iter().chain([text.into()])),
        Json::Array(items) => {
            pieces.extend(items.iter().map(|item| u8::try_from(item.as_u64()?).ok()).collect::<Option<Vec<u8>>>());
            items.into_iter().for_each(|item| decode_json(item, pieces));
        }
        Json::Object(members) => members.into_iter().for_each(|(_, member)| decode_json(member, pieces)),
        _ => {}
    }
}
