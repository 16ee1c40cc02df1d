import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import java.util.UUID;
import org.apache.paimon.crosspartition.GlobalIndexAssigner;
import org.apache.paimon.crosspartition.IndexBootstrap;
import org.apache.paimon.data.GenericArray;
import org.apache.paimon.data.GenericMap;
import org.apache.paimon.data.GenericRow;
import org.apache.paimon.data.InternalRow;
import org.apache.paimon.disk.IOManager;
import org.apache.paimon.fs.Path;
import org.apache.paimon.fs.local.LocalFileIO;
import org.apache.paimon.index.HashBucketAssigner;
import org.apache.paimon.schema.Schema;
import org.apache.paimon.schema.SchemaChange;
import org.apache.paimon.schema.SchemaManager;
import org.apache.paimon.shade.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.paimon.shade.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.paimon.table.BucketMode;
import org.apache.paimon.table.FileStoreTable;
import org.apache.paimon.table.FileStoreTableFactory;
import org.apache.paimon.table.sink.RowPartitionKeyExtractor;
import org.apache.paimon.table.sink.TableWrite;
import org.apache.paimon.types.ArrayType;
import org.apache.paimon.types.DataType;
import org.apache.paimon.types.DataTypeJsonParser;
import org.apache.paimon.types.DataTypes;
import org.apache.paimon.types.MapType;
import org.apache.paimon.types.RowKind;
import org.apache.paimon.types.RowType;
import org.apache.paimon.utils.TypeUtils;

/**
 * Works on tables with Java Paimon. Each line of stdin is a JSON object with a `warehouse`, a `table` of the database
 * `shop`, and what to `do`:
 *
 * <ul>
 *   <li>`create`, with `columns` from names to types as schema files have them, `key` and `options`
 *   <li>`write` its `rows`, each a kind such as `+I` and an object
 *   <li>`add` a text `column`, given as its path
 *   <li>`compact` fully
 *   <li>`read` the rows, those with a `column` of some `value` if these are given, or all `changes`; both print a line
 * </ul>
 */
public class WorkOnTables {
    interface Writing {
        void to(TableWrite write, IOManager scratch) throws Exception;
    }

    public static void main(String[] arguments) throws Exception {
        var steps = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (var line = steps.readLine(); line != null; line = steps.readLine()) {
            try {
                carryOut(new ObjectMapper().readTree(line));
            } catch (Exception failure) {
                throw new IllegalStateException(line.substring(0, Math.min(line.length(), 200)), failure);
            }
        }
        System.exit(0);
    }

    static void carryOut(JsonNode step) throws Exception {
        var warehouse = step.get("warehouse").asText();
        var name = step.get("table").asText();
        var folder = new Path(warehouse + "/shop.db/" + name);
        var schemas = new SchemaManager(LocalFileIO.create(), folder);
        if (step.get("do").asText().equals("create")) {
            schemas.createTable(schema(step));
            return;
        }
        var table = FileStoreTableFactory.create(LocalFileIO.create(), folder);
        switch (step.get("do").asText()) {
            case "write" -> {
                commit(table, (write, scratch) -> write(table, write, scratch, step.get("rows")));
                // Flink's sink does this at a checkpoint.
                if (table.options().containsKey("full-compaction.delta-commits")) {
                    compact(table);
                }
            }
            case "compact" -> compact(table);
            case "add" -> {
                var path = texts(step.get("column")).toArray(String[]::new);
                schemas.commitChanges(SchemaChange.addColumn(path, DataTypes.STRING(), null, null));
            }
            case "changes" -> System.out.println(changes(table));
            default -> {
                var request = new ArrayList<>(List.of("shop", name));
                if (step.has("column")) {
                    request.addAll(List.of(step.get("column").asText(), step.get("value").asText()));
                }
                System.out.println(ReadTables.read(warehouse, request.toArray(String[]::new)));
            }
        }
    }

    static List<String> texts(JsonNode array) {
        var texts = new ArrayList<String>();
        array.forEach(item -> texts.add(item.asText()));
        return texts;
    }

    static Schema schema(JsonNode step) {
        var schema = Schema.newBuilder().primaryKey(texts(step.get("key")));
        for (var name : (Iterable<String>) step.get("columns")::fieldNames) {
            schema.column(name, DataTypeJsonParser.parseDataType(step.get("columns").get(name)));
        }
        for (var option : texts(step.get("options"))) {
            schema.option(option.split("=", 2)[0], option.split("=", 2)[1]);
        }
        return schema.build();
    }

    static void compact(FileStoreTable table) throws Exception {
        commit(table, (write, scratch) -> {
            for (var bucket : table.newSnapshotReader().bucketEntries()) {
                write.compact(bucket.partition(), bucket.bucket(), true);
            }
        });
    }

    static void commit(FileStoreTable table, Writing writing) throws Exception {
        var user = UUID.randomUUID().toString();
        var folder = Files.createTempDirectory("paimon");
        var scratch = IOManager.create(folder.toString());
        var write = table.newWrite(user).withIOManager(scratch);
        var commit = table.newCommit(user);
        writing.to(write, scratch);
        commit.commit(1, write.prepareCommit(true, 1));
        write.close();
        commit.close();
        scratch.close();
        Files.delete(folder);
    }

    /** Buckets that no hash decides are assigned as Flink's sink does it. */
    static void write(FileStoreTable table, TableWrite write, IOManager scratch, JsonNode changes) throws Exception {
        var rows = new ArrayList<InternalRow>();
        for (var change : changes) {
            var row = (GenericRow) value(change.get(1), table.rowType());
            row.setRowKind(RowKind.fromShortString(change.get(0).asText()));
            rows.add(row);
        }
        if (table.bucketMode() == BucketMode.KEY_DYNAMIC) {
            writeAcrossPartitions(table, write, scratch, rows);
        } else if (table.bucketMode() == BucketMode.HASH_DYNAMIC) {
            var keys = new RowPartitionKeyExtractor(table.schema());
            var indexes = table.store().newIndexFileHandler();
            long target = table.coreOptions().dynamicBucketTargetRowNum();
            var assigner = new HashBucketAssigner(table.snapshotManager(), "test", indexes, 1, 1, 0, target, -1);
            for (var row : rows) {
                write.write(row, assigner.assign(keys.partition(row), keys.trimmedPrimaryKey(row).hashCode()));
            }
        } else {
            for (var row : rows) {
                write.write(row);
            }
        }
    }

    static void writeAcrossPartitions(FileStoreTable table, TableWrite write, IOManager scratch, List<InternalRow> rows)
            throws Exception {
        try (var assigner = new GlobalIndexAssigner(table)) {
            assigner.open(0, null, scratch, 1, 0, (row, bucket) -> {
                try {
                    write.write(row, bucket);
                } catch (Exception failure) {
                    throw new IllegalStateException(failure);
                }
            });
            try (var keys = new IndexBootstrap(table).bootstrap(1, 0)) {
                for (var batch = keys.readBatch(); batch != null; batch = keys.readBatch()) {
                    for (var key = batch.next(); key != null; key = batch.next()) {
                        assigner.bootstrapKey(key);
                    }
                    batch.releaseBatch();
                }
            }
            assigner.endBoostrap(false);
            for (var row : rows) {
                assigner.processInput(row);
            }
        }
    }

    static Object value(JsonNode json, DataType type) {
        if (json == null || json.isNull()) {
            return null;
        }
        if (type instanceof RowType row) {
            return GenericRow.of(row.getFields().stream().map(it -> value(json.get(it.name()), it.type())).toArray());
        }
        if (type instanceof ArrayType array) {
            var items = new ArrayList<>();
            json.forEach(item -> items.add(value(item, array.getElementType())));
            return new GenericArray(items.toArray());
        }
        if (type instanceof MapType map) {
            var entries = new HashMap<>();
            for (var key : (Iterable<String>) json::fieldNames) {
                entries.put(TypeUtils.castFromString(key, map.getKeyType()), value(json.get(key), map.getValueType()));
            }
            return new GenericMap(entries);
        }
        return TypeUtils.castFromString(json.asText(), type);
    }

    /** What a stream reader gets from the first snapshot on, as pairs of a kind and a row. */
    static String changes(FileStoreTable table) throws Exception {
        var builder = table.copy(Map.of("scan.snapshot-id", "1")).newReadBuilder();
        var scan = builder.newStreamScan();
        var changes = new StringJoiner(",", "[", "]");
        long latest = table.snapshotManager().latestSnapshotId();
        while (scan.checkpoint() == null || scan.checkpoint() <= latest) {
            builder.newRead().createReader(scan.plan()).forEachRemaining(row -> changes.add(
                    "[\"" + row.getRowKind().shortString() + "\"," + ReadTables.json(row, table.rowType()) + "]"));
        }
        return changes.toString();
    }
}
