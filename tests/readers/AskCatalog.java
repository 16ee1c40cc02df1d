import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import org.apache.paimon.catalog.Catalog;
import org.apache.paimon.catalog.CatalogContext;
import org.apache.paimon.catalog.CatalogFactory;
import org.apache.paimon.catalog.Identifier;
import org.apache.paimon.options.Options;
import org.apache.paimon.schema.Schema;
import org.apache.paimon.schema.SchemaChange;
import org.apache.paimon.shade.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.paimon.shade.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.paimon.table.Table;
import org.apache.paimon.types.DataTypes;

/**
 * Asks a catalog with Java Paimon. Each request is two lines of JSON: the catalog's options, and an object with a
 * `database`, a `table`, and what to `do`. A `read` may have the table's `options`, and the `columns` to return. The
 * answer is a line of JSON, which is an object with an `error` if Paimon throws an exception.
 */
public class AskCatalog {
    static final ObjectMapper JSON = new ObjectMapper();

    public static void main(String[] arguments) throws Exception {
        var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (var line = lines.readLine(); line != null; line = lines.readLine()) {
            var context = CatalogContext.create(Options.fromMap(texts(JSON.readTree(line))));
            var request = JSON.readTree(lines.readLine());
            Object answer;
            try {
                answer = carryOut(CatalogFactory.createCatalog(context), request);
            } catch (Exception failure) {
                var causes = new StringJoiner(": ");
                for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
                    causes.add(cause.toString());
                }
                answer = Map.of("error", causes.toString());
            }
            System.out.writeBytes(JSON.writeValueAsBytes(answer));
            System.out.println();
        }
        System.exit(0);
    }

    static Map<String, String> texts(JsonNode object) {
        var texts = new HashMap<String, String>();
        object.fieldNames().forEachRemaining(name -> texts.put(name, object.get(name).asText()));
        return texts;
    }

    static Object carryOut(Catalog catalog, JsonNode request) throws Exception {
        var database = request.path("database").asText();
        var id = Identifier.create(database, request.path("table").asText());
        return switch (request.get("do").asText()) {
            case "databases" -> catalog.listDatabases();
            case "tables" -> catalog.listTables(database);
            case "read" -> read(catalog.getTable(id).copy(texts(request.path("options"))), request.path("columns"));
            case "partitions" -> catalog.listPartitions(id).stream().map(partition -> partition.spec()).toList();
            case "branches" -> catalog.listBranches(id);
            case "totals" -> {
                var totals = catalog.loadSnapshot(id).orElseThrow();
                yield List.of(totals.fileCount(), totals.recordCount(), totals.fileSizeInBytes());
            }
            case "tags" -> {
                var tags = new HashMap<String, Long>();
                for (var name : catalog.listTagsPaged(id, null, null, null).getElements()) {
                    tags.put(name, catalog.getTag(id, name).snapshot().id());
                }
                yield tags;
            }
            default -> write(catalog, id, request.get("do").asText());
        };
    }

    static JsonNode read(Table table, JsonNode columns) throws Exception {
        var all = table.rowType();
        var names = new ArrayList<String>();
        columns.forEach(column -> names.add(column.asText()));
        var type = names.isEmpty() ? all : all.project(names);
        var builder = table.newReadBuilder().withReadType(type);
        var rows = new StringJoiner(",", "[", "]");
        builder.newRead().createReader(builder.newScan().plan()).forEachRemaining(row -> rows.add(ReadTables.json(row, type)));
        return JSON.readTree(rows.toString());
    }

    static String write(Catalog catalog, Identifier id, String action) throws Exception {
        switch (action) {
            case "create" -> catalog.createTable(id, Schema.newBuilder().column("id", DataTypes.INT()).build(), false);
            case "alter" -> catalog.alterTable(id, SchemaChange.addColumn("added", DataTypes.INT()), false);
            case "drop" -> catalog.dropTable(id, false);
            case "branch" -> catalog.getTable(id).createBranch("side", "first");
            case "truncate" -> {
                var table = catalog.getTable(id).copy(Map.of("commit.max-retries", "0"));
                table.newBatchWriteBuilder().newCommit().truncateTable();
            }
            default -> throw new AssertionError(action);
        }
        return "done";
    }
}
