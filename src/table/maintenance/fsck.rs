//! Checks that a snapshot's files match their descriptions in its manifests, because readers trust the manifests.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;

use crate::changelog::{DataType, Datum, RowKind};
use crate::error::Result;
use crate::table::compact::RewriteResources;
use crate::table::format::{DataFile, Level, Stats, binary_row, fixed_bucket};
use crate::table::read::{FileReader, Merge, Projection, Pruning, row_kinds, sections, stored_checksum};
use crate::table::{BucketMode, Layout, Version};
use crate::units::MIB;

const CHECKSUM_CHUNK_BYTES: usize = 8 * MIB;

/// Reads all files of `version`, and returns one line for each fault.
pub async fn fsck(layout: &Arc<Layout>, version: &Version, resources: &RewriteResources) -> Result<Vec<String>> {
    let (folder, mut faults) = (&layout.folder, Vec::new());
    let sizes: HashMap<String, u64> =
        folder.root.list_recursively().await?.into_iter().map(|file| (file.name, file.size)).collect();
    let size_fault = |name: &str, expected_size: u64| match sizes.get(name) {
        None => Some(format!("{name}: the file is missing")),
        Some(size) => (*size != expected_size)
            .then(|| format!("{name}: its size is {size}, and its manifest says {expected_size}")),
    };
    faults.extend(version.manifests.iter().filter_map(|manifest| size_fault(&manifest.name, manifest.size as u64)));
    faults.extend(version.tree.index_files().iter().filter_map(|index| size_fault(&index.name, index.size)));
    if let Some(snapshot) = &version.snapshot {
        faults.extend(
            folder
                .manifests
                .changelog_files(snapshot)
                .await?
                .1
                .iter()
                .filter_map(|file| size_fault(&file.name, file.size)),
        );
    }
    let mut layouts = HashMap::from([(layout.schema.id, layout.clone())]);
    for (bucket, files) in version.tree.buckets() {
        let index = version.tree.hash_indexes().find(|index| index.bucket == *bucket);
        let hashes = match index {
            Some(index) => folder.indexes.read_hashes(index).await.unwrap_or_default(),
            None => Vec::new(),
        };
        let (hashes, earlier_faults) = (Arc::new(HashSet::from_iter(hashes)), faults.len());
        for file in files {
            faults.extend(
                file.extra_files
                    .iter()
                    .filter(|name| !sizes.contains_key(*name))
                    .filter_map(|name| size_fault(name, 0)),
            );
            if let Some(fault) = size_fault(&file.name, file.size) {
                faults.push(fault);
                continue;
            }
            // A file's statistics use the column types of the schema that it was written with, so the check needs that
            // schema's layout.
            let file_layout = match layouts.get(&file.schema_id) {
                Some(file_layout) => file_layout.clone(),
                None => Layout::load(folder, file.schema_id).await?,
            };
            layouts.insert(file.schema_id, file_layout.clone());
            match resources.run(check_file(file_layout, file.clone(), hashes.clone())).await {
                Ok(found) => faults.extend(found.into_iter().map(|fault| format!("{}: {fault}", file.name))),
                Err(error) => faults.push(error.to_string()),
            }
        }
        if layout.has_key() && faults.len() == earlier_faults {
            faults.extend(
                check_levels(layout, files)
                    .await?
                    .into_iter()
                    .map(|fault| format!("the bucket of {}: {fault}", files[0].name)),
            );
        }
    }
    Ok(faults)
}

async fn check_levels(layout: &Arc<Layout>, files: &[Arc<DataFile>]) -> Result<BTreeSet<String>> {
    let (mut faults, above_level_zero) = (BTreeSet::new(), || files.iter().filter(|file| file.level > Level::ZERO));
    for level in BTreeSet::from_iter(above_level_zero().map(|file| file.level)) {
        if sections(layout, above_level_zero().filter(|file| file.level == level))?
            .iter()
            .any(|section| section.runs.len() > 1)
        {
            faults.insert(format!("the files of level {level} overlap"));
        }
    }
    let keys = Arc::new(Projection::new(layout, Vec::new(), Default::default()));
    for section in sections(layout, above_level_zero().filter(|_| layout.options.deletion_vectors))? {
        let mut merge = Merge::for_section(&keys, section);
        while let Some(step) = merge.next_step().await? {
            faults.extend(
                step.versions_by_key()
                    .any(|versions| versions.len() > 1)
                    .then(|| "a key has two rows, and no deletion vector masks either".into()),
            );
        }
    }
    Ok(faults)
}

async fn check_file(layout: Arc<Layout>, file: Arc<DataFile>, hashes: Arc<HashSet<i32>>) -> Result<BTreeSet<String>> {
    if let Some((length, expected_checksum)) = stored_checksum(&layout, &file).await? {
        let mut checksum = crc32fast::Hasher::new();
        for start in (0..length).step_by(CHECKSUM_CHUNK_BYTES) {
            let range = start..length.min(start + CHECKSUM_CHUNK_BYTES as u64);
            layout
                .folder_of(&file)?
                .read_ranges(&file.name, &[range])
                .await?
                .iter()
                .for_each(|bytes| checksum.update(bytes));
        }
        if checksum.finalize() != expected_checksum {
            return Ok(["it fails its checksum".into()].into());
        }
    }
    let mut reader = FileReader::open(&Projection::all_columns(&layout), &file, Pruning::ByKey).await?;
    let mut check = FileCheck {
        layout: &layout,
        file: &file,
        faults: BTreeSet::new(),
        rows: 0,
        deletes: 0,
        nulls: vec![0; layout.schema.fields.len()],
        last_key: None,
    };
    while let Some((batch, _)) = reader.next_with_masked_rows().await? {
        check.check_values(&batch);
        check.check_placement(&batch, &hashes)?;
        if layout.has_key() {
            check.check_keys(&batch)?;
        }
        check.rows += batch.num_rows() as i64;
    }
    let expected_count = file.deletion_vector.as_ref().and_then(|vector| vector.masked_rows);
    let masks_past_the_end = reader.mask.max().is_some_and(|row| i64::from(row) >= file.rows);
    check.expect(
        !masks_past_the_end && expected_count.is_none_or(|count| count as u64 == reader.mask.len()),
        "its deletion vector is not the one that the index manifest describes",
    );
    check.check_totals()?;
    Ok(check.faults)
}

struct FileCheck<'a> {
    layout: &'a Layout,
    file: &'a DataFile,
    faults: BTreeSet<String>,
    rows: i64,
    deletes: i64,
    nulls: Vec<i64>,
    last_key: Option<Vec<Datum<'static>>>,
}

impl FileCheck<'_> {
    fn expect(&mut self, holds: bool, fault: &str) {
        if !holds {
            self.faults.insert(fault.into());
        }
    }

    fn check_values(&mut self, batch: &RecordBatch) {
        let (schema, file) = (&self.layout.schema, self.file);
        for (column, (field, values)) in
            schema.fields.iter().zip(&batch.columns()[self.layout.first_value_index()..]).enumerate()
        {
            self.nulls[column] += values.null_count() as i64;
            let part =
                self.layout.trimmed_key.iter().position(|other| *other == column).map(|part| (&file.key_stats, part));
            for (stats, index) in
                file.stats_index(schema, field).map(|index| (&file.value_stats, index)).into_iter().chain(part)
            {
                let [min, max] = bounds(stats, index, &field.data_type);
                let outside = |value: Datum| {
                    !value.is_null()
                        && !matches!(value, Datum::Float(number) if number.0.is_nan() || number.0 == 0.0)
                        && (value < min || (!max.is_null() && value > max))
                };
                self.expect(
                    !(0..values.len()).map(|row| Datum::at(values, row)).any(outside),
                    &format!("{} has values outside of its statistics", field.name),
                );
            }
        }
    }

    fn check_placement(&mut self, batch: &RecordBatch, hashes: &HashSet<i32>) -> Result<()> {
        let (layout, bucket, mut scratch) = (self.layout, &self.file.bucket, Vec::new());
        let (value, partition) = (
            |column: usize, row| Datum::at(batch.column(layout.first_value_index() + column), row),
            layout.partition_values(bucket)?,
        );
        for row in 0..batch.num_rows() {
            self.expect(
                layout
                    .partitioning
                    .columns
                    .iter()
                    .zip(&partition)
                    .all(|(column, expected)| value(*column, row) == *expected),
                "a row is in the wrong partition",
            );
            let mut hash = || layout.bucket_hash(&mut scratch, |part| value(layout.bucket_key[part], row));
            match layout.bucket_mode {
                BucketMode::Fixed(_) => self.expect(
                    fixed_bucket(hash(), self.file.total_buckets.max(1)) == bucket.number,
                    "a row is in the wrong bucket",
                ),
                BucketMode::Dynamic => {
                    self.expect(hashes.contains(&hash()), "a key is missing from its bucket's hash index")
                }
                BucketMode::CrossPartition | BucketMode::Unbucketed => {}
            }
        }
        Ok(())
    }

    fn check_keys(&mut self, batch: &RecordBatch) -> Result<()> {
        let (layout, file, rows) = (self.layout, self.file, batch.num_rows());
        let key = |row| {
            Vec::from_iter(
                batch.columns()[..layout.trimmed_key.len()].iter().map(|values| Datum::at(values, row).into_owned()),
            )
        };
        let keys = layout.sortable_keys(batch.columns())?;
        self.expect(
            keys.iter().is_sorted_by(|a, b| a < b) && self.last_key < Some(key(0)),
            "its keys are out of order, or repeat",
        );
        self.expect(
            self.rows > 0 || layout.key_range(file)?.0 == key(0),
            "its first key is not the one in its manifest",
        );
        let numbers = Datum::Integer(file.min_sequence.0)..=Datum::Integer(file.max_sequence.0);
        self.expect(
            (0..rows).all(|row| numbers.contains(&Datum::at(batch.column(layout.trimmed_key.len()), row))),
            "a sequence number is outside of its manifest's range",
        );
        self.deletes += row_kinds(layout, batch).iter().filter(|kind| RowKind::is_retraction(**kind)).count() as i64;
        self.last_key = Some(key(rows - 1));
        Ok(())
    }

    fn check_totals(&mut self) -> Result<()> {
        let (layout, file) = (self.layout, self.file);
        self.expect(self.rows == file.rows, &format!("it has {} rows, and its manifest says {}", self.rows, file.rows));
        self.expect(
            file.delete_rows.is_none_or(|count| count == self.deletes),
            "its manifest counts its deletes wrongly",
        );
        self.expect(
            !layout.has_key() || self.last_key == Some(layout.key_range(file)?.1),
            "its last key is not the one in its manifest",
        );
        for (field, nulls) in
            layout.schema.fields.iter().zip(self.nulls.clone()).filter(|(field, _)| !field.data_type.is_nested())
        {
            let expected_nulls =
                file.stats_index(&layout.schema, field).and_then(|index| *file.value_stats.null_counts.get(index)?);
            self.expect(
                expected_nulls.is_none_or(|expected_nulls| expected_nulls == nulls),
                &format!("its statistics count the NULLs of {} wrongly", field.name),
            );
        }
        Ok(())
    }
}

fn bounds<'a>(stats: &'a Stats, index: usize, data_type: &DataType) -> [Datum<'a>; 2] {
    [&stats.min, &stats.max].map(|row| binary_row::field(row, index, data_type).unwrap_or(Datum::Null))
}
