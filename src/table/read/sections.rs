//! Splits a bucket's files into key ranges that can be read one after another, so that few files are open at once.

use std::cmp::Ordering;
use std::sync::Arc;

use crate::error::Result;
use crate::table::Layout;
use crate::table::format::DataFile;
use crate::table::layout::Key;

/// A group of files whose key ranges overlap, directly or transitively. The files are arranged into as few sorted runs
/// as possible.
#[derive(Clone, Debug, Default)]
pub struct Section {
    pub runs: Vec<Vec<Arc<DataFile>>>,
}

impl Section {
    pub fn from_file(file: &Arc<DataFile>) -> Self {
        Self { runs: vec![vec![file.clone()]] }
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        self.runs.iter().flatten()
    }
}

/// The sections of one bucket, in key order. In a table without a key, each file is its own section, and the oldest
/// comes first.
pub fn sections<'a>(layout: &Layout, files: impl IntoIterator<Item = &'a Arc<DataFile>>) -> Result<Vec<Section>> {
    if !layout.has_key() {
        let mut files = Vec::from_iter(files);
        files.sort_by_key(|file| file.min_sequence);
        return Ok(files.into_iter().map(Section::from_file).collect());
    }
    let ranged = files.into_iter().map(|file| Ok((layout.key_range(file)?, file)));
    let mut ranged = ranged.collect::<Result<Vec<_>>>()?;
    ranged.sort_by(|(a, _), (b, _)| a.partial_cmp(b).unwrap_or(Ordering::Equal));

    let mut sections = Vec::new();
    let mut section = Section::default();
    let mut run_ends: Vec<Key> = Vec::new();
    for ((first, last), file) in ranged {
        if !run_ends.is_empty() && run_ends.iter().all(|end| *end < first) {
            sections.push(std::mem::take(&mut section));
            run_ends.clear();
        }
        if let Some(run) = run_ends.iter().position(|end| *end < first) {
            section.runs[run].push(file.clone());
            run_ends[run] = last;
        } else {
            section.runs.push(vec![file.clone()]);
            run_ends.push(last);
        }
    }
    sections.extend((!run_ends.is_empty()).then_some(section));
    Ok(sections)
}

/// Arranges the files of one bucket into as few sorted runs as possible.
pub fn sorted_runs(layout: &Layout, files: &[Arc<DataFile>]) -> Result<Vec<Vec<Arc<DataFile>>>> {
    let mut runs: Vec<Vec<_>> = Vec::new();
    for section in sections(layout, files)? {
        runs.resize(runs.len().max(section.runs.len()), Vec::new());
        runs.iter_mut().zip(section.runs).for_each(|(run, more)| run.extend(more));
    }
    Ok(runs)
}
