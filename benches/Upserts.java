import java.util.HexFormat;
import java.util.List;
import org.apache.paimon.catalog.Catalog;
import org.apache.paimon.catalog.CatalogContext;
import org.apache.paimon.catalog.CatalogFactory;
import org.apache.paimon.catalog.Identifier;
import org.apache.paimon.data.BinaryString;
import org.apache.paimon.data.Decimal;
import org.apache.paimon.data.GenericRow;
import org.apache.paimon.data.InternalRow;
import org.apache.paimon.data.Timestamp;
import org.apache.paimon.disk.IOManager;
import org.apache.paimon.fs.Path;
import org.apache.paimon.schema.Schema;
import org.apache.paimon.table.Table;
import org.apache.paimon.types.DataTypes;

/**
 * Java Paimon's library as the peer of `inlet bench`, with the same arguments, rows and output. A last line gives the
 * CPU seconds without the start of the JVM.
 */
public class Upserts {
    static final Identifier TABLE = Identifier.create("bench", "orders");
    static final int COMMITS = 10;
    static final int VERSIONS_PER_KEY = 5;
    static final String[] STATUSES = {"new", "paid", "packed", "shipped", "returned"};

    public static void main(String[] arguments) throws Exception {
        var catalog = CatalogFactory.createCatalog(CatalogContext.create(new Path(arguments[1])));
        boolean writes = arguments[0].equals("write");
        if (writes) {
            create(catalog, List.of(arguments).subList(3, arguments.length));
        }
        var table = catalog.getTable(TABLE);
        double before = cpuSeconds();
        if (writes) {
            write(table, Long.parseLong(arguments[2]), arguments[1] + "-scratch");
        } else {
            read(table);
        }
        System.out.println(cpuSeconds() - before);
        System.exit(0);
    }

    static double cpuSeconds() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toMillis() / 1000.0;
    }

    static void create(Catalog catalog, List<String> options) throws Exception {
        var schema = Schema.newBuilder()
                .column("id", DataTypes.BIGINT())
                .column("customer_id", DataTypes.INT())
                .column("status", DataTypes.STRING())
                .column("quantity", DataTypes.SMALLINT())
                .column("price", DataTypes.DECIMAL(12, 2))
                .column("weight", DataTypes.DOUBLE())
                .column("gift", DataTypes.BOOLEAN())
                .column("ship_on", DataTypes.DATE())
                .column("created_at", DataTypes.TIMESTAMP(6))
                .column("email", DataTypes.STRING())
                .column("token", DataTypes.STRING())
                .column("note", DataTypes.STRING());
        if (!options.contains("bucket=-1")) {
            schema.primaryKey("id");
        }
        options.stream().map(option -> option.split("=")).forEach(pair -> schema.option(pair[0], pair[1]));
        catalog.createDatabase(TABLE.getDatabaseName(), true);
        catalog.createTable(TABLE, schema.build(), false);
    }

    @SuppressWarnings("try") // Paimon declares that any exception can come from close().
    static void write(Table table, long rows, String scratch) throws Exception {
        var builder = table.newStreamWriteBuilder();
        try (var writer = builder.newWrite(); var committer = builder.newCommit()) {
            writer.withIOManager(IOManager.create(scratch));
            for (int commit = 1; commit <= COMMITS; commit++) {
                long began = System.nanoTime();
                for (long i = rows * (commit - 1) / COMMITS; i < rows * commit / COMMITS; i++) {
                    writer.write(order(i, rows / VERSIONS_PER_KEY));
                }
                committer.commit(commit, writer.prepareCommit(commit == COMMITS, commit));
                System.out.println((System.nanoTime() - began) / 1e9);
            }
        }
    }

    static void read(Table table) throws Exception {
        var builder = table.newReadBuilder();
        long[] rows = {0};
        builder.newRead().createReader(builder.newScan().plan()).forEachRemaining(row -> rows[0]++);
        System.out.println(rows[0]);
    }

    static InternalRow order(long i, long keys) {
        var hex = HexFormat.of();
        long customer = i * 7919 % 1_000_003;
        return GenericRow.of(
                Long.remainderUnsigned(scramble(i), keys),
                (int) customer,
                BinaryString.fromString(STATUSES[(int) (i % 5)]),
                (short) (i % 40 + 1),
                Decimal.fromUnscaledLong(i * 31 % 999_983, 12, 2),
                i * 17 % 65_521 / 64.0,
                i % 9 == 0,
                (int) (20_454 + i % 365),
                Timestamp.fromMicros(i * 1237),
                BinaryString.fromString("customer" + customer + "@example.com"),
                BinaryString.fromString(hex.toHexDigits(scramble(~i)) + hex.toHexDigits(scramble(scramble(i)))),
                i % 4 == 0 ? null : BinaryString.fromString("leave parcel " + i % 977 + " at door " + i * 13 % 9973));
    }

    static long scramble(long number) {
        long bits = number * 0x9e3779b97f4a7c15L;
        bits = (bits ^ bits >>> 30) * 0xbf58476d1ce4e5b9L;
        bits = (bits ^ bits >>> 27) * 0x94d049bb133111ebL;
        return bits ^ bits >>> 31;
    }
}
