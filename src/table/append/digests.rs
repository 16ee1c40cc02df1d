//! The [lookup file](crate::table::lookup_cache) of a data file without a key. It maps the digest of a row to the
//! positions of all rows that have this digest.

use std::sync::Arc;

use arrow::row::RowConverter;
use sha2::{Digest as _, Sha256};

use crate::table::Layout;
use crate::table::format::{DataFile, bloom};
use crate::table::lookup_cache::{CacheResult, CacheSlot, LookupFile, LookupFileWriter, Searcher};
use crate::table::read::{FileReader, Projection, Pruning};

/// Two rows count as equal if they have the same digest. With 160 bits of SHA-256, no two different rows are known to.
const DIGEST_BYTES: usize = 20;
/// The digests of this many rows are sorted in memory, and make one run of the lookup file.
const ROWS_PER_RUN: usize = 1 << 17;
const BLOOM_FALSE_POSITIVES: f64 = 0.02;
/// Each digest is searched in every run, so for more digests than this it is cheaper to read the data file.
pub const MAX_SEARCHED_DIGESTS: usize = ROWS_PER_RUN / 2;
/// The same limit if the runs have no bloom filters, so that each search of a run reads a block.
const MAX_SEARCHED_WITHOUT_FILTERS: usize = ROWS_PER_RUN / 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowDigest([u8; DIGEST_BYTES]);

impl RowDigest {
    /// `row` has all columns of the table, in Arrow's row format.
    pub fn of(row: &[u8]) -> Self {
        let hash = Sha256::digest(row);
        Self(std::array::from_fn(|nth| hash[nth]))
    }

    fn bloom_hash(&self) -> i64 {
        i64::from_be_bytes(std::array::from_fn(|nth| self.0[nth]))
    }
}

/// Writes the lookup file of `file`. It includes the masked rows.
pub async fn build(
    slot: &CacheSlot,
    layout: &Arc<Layout>,
    encoder: &RowConverter,
    file: &DataFile,
) -> CacheResult<LookupFile> {
    let (mut writer, mut run, mut done_rows) = (slot.start_file(false)?, Vec::new(), 0);
    let mut reader = FileReader::open(&Projection::all_columns(layout), file, Pruning::ByKey).await?;
    while let Some((batch, positions)) = reader.next_with_masked_rows().await? {
        for (row, position) in encoder.convert_columns(batch.columns())?.iter().zip(positions) {
            run.push((RowDigest::of(row.data()), position));
            if run.len() == ROWS_PER_RUN {
                write_run(&mut writer, &mut run)?;
                done_rows += ROWS_PER_RUN as u64;
                writer.check_room(done_rows, file.rows as u64)?;
            }
        }
    }
    write_run(&mut writer, &mut run)?;
    writer.finish()
}

/// Writes the rows as one run, and empties the list.
fn write_run(writer: &mut LookupFileWriter, rows: &mut Vec<(RowDigest, u32)>) -> CacheResult<()> {
    // The number is the start of the digest, so it gives the same order, and decides nearly all comparisons.
    rows.sort_unstable_by(|a, b| (a.0.bloom_hash() as u64).cmp(&(b.0.bloom_hash() as u64)).then_with(|| a.cmp(b)));
    let (mut hashes, mut positions) = (Vec::new(), Vec::new());
    for equal_rows in rows.chunk_by(|a, b| a.0 == b.0) {
        let digest = equal_rows[0].0;
        positions.clear();
        positions.extend(equal_rows.iter().flat_map(|(_, position)| position.to_le_bytes()));
        writer.push(&digest.0, &[&positions[..]])?;
        hashes.push(digest.bloom_hash());
    }
    rows.clear();
    writer.end_run(bloom::build_filter(&hashes, hashes.len(), BLOOM_FALSE_POSITIVES))
}

/// Finds the rows of one data file by their digests.
pub struct DigestSearch {
    file: Arc<LookupFile>,
    searcher: Searcher,
}

impl DigestSearch {
    /// Returns `None` if it is cheaper to read the data file than to search for this many digests.
    pub fn new(file: Arc<LookupFile>, digests: usize) -> Option<Self> {
        let has_filters = file.run_filters().all(|filter| !filter.is_empty());
        (has_filters || digests <= MAX_SEARCHED_WITHOUT_FILTERS)
            .then(|| Self { searcher: Searcher::new(file.clone()), file })
    }

    /// Calls `wants_more` with the position of each row that has this digest, in ascending order, until it returns false.
    pub fn visit(&mut self, digest: RowDigest, mut wants_more: impl FnMut(u32) -> bool) -> CacheResult<()> {
        for (run, filter) in self.file.run_filters().enumerate() {
            if bloom::may_contain(filter, digest.bloom_hash())
                && let Some(positions) = self.searcher.get(run, &digest.0)?
                && !positions.as_chunks().0.iter().all(|position| wants_more(u32::from_le_bytes(*position)))
            {
                break;
            }
        }
        Ok(())
    }
}
