import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HexFormat;
import java.util.List;
import com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.spark.api.java.function.VoidFunction2;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.catalyst.util.MapData;
import org.apache.spark.sql.functions;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.MapType;
import org.apache.spark.sql.types.StructType;

/**
 * Reads tables with Spark. Its arguments are the way to read them, and the warehouse or the catalog's URL. Requests and
 * answers are those of tests/readers/answers.py.
 */
public class ReadWithSpark {
    static final String LAKE = "spark.sql.catalog.lake";

    public static void main(String[] arguments) throws Exception {
        var answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        System.setOut(System.err);
        var way = arguments[0];
        var spark = session(way.replaceFirst("Stream.*", ""), arguments[1]);
        var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (var line = requests.readLine(); line != null; line = requests.readLine()) {
            var request = line.split("\t");
            var folder = arguments[1] + "/" + request[0] + ".db/" + request[1];
            var rows = way.contains("Stream") ? stream(spark, way, folder, request[1]) : read(spark, way, folder, request);
            answers.println(new ObjectMapper().writeValueAsString(rows));
        }
        spark.stop();
    }

    static List<Object> read(SparkSession spark, String way, String folder, String[] request) {
        Dataset<Row> table = switch (way) {
            case "SparkIceberg" -> spark.read().format("iceberg").load(folder);
            case "SparkDelta" -> spark.read().format("delta").load(folder);
            case "SparkHudi" -> spark.read().format("hudi").load(folder).drop("_bucket_path");
            default -> spark.table("lake.`" + request[0] + "`.`" + request[1] + "`");
        };
        return collect(request.length > 2 ? table.where(functions.col(request[2]).equalTo(request[3])) : table);
    }

    /** Runs a stream until it has caught up. Its checkpoint is in the current folder, where the next run finds it. */
    static List<Object> stream(SparkSession spark, String way, String folder, String table) throws Exception {
        var format = way.startsWith("SparkIceberg") ? "iceberg" : "delta";
        var rows = Collections.synchronizedList(new ArrayList<Object>());
        var query = spark.readStream()
                .format(format)
                .option("streaming-skip-overwrite-snapshots", way.endsWith("OfAppends"))
                .load(folder)
                .writeStream()
                .option("checkpointLocation", Path.of("streams", format, table).toAbsolutePath().toString())
                .foreachBatch((VoidFunction2<Dataset<Row>, Long>) (batch, number) -> rows.addAll(collect(batch)))
                .start();
        query.processAllAvailable();
        query.stop();
        return rows;
    }

    static List<Object> collect(Dataset<Row> table) {
        var rows = new ArrayList<Object>();
        for (var row : table.queryExecution().executedPlan().executeCollect()) {
            rows.add(texts(row, table.schema()));
        }
        return rows;
    }

    static SparkSession session(String way, String place) {
        var builder = SparkSession.builder()
                .master("local[2]")
                .config("spark.driver.host", "127.0.0.1")
                .config("spark.ui.enabled", false)
                .config("spark.log.level", "ERROR")
                .config("spark.sql.shuffle.partitions", 2)
                .config("spark.databricks.delta.snapshotPartitions", 1);
        return (switch (way) {
            case "SparkPaimon" -> builder.config(LAKE, "org.apache.paimon.spark.SparkCatalog")
                    .config(LAKE + ".warehouse", place)
                    .config("spark.sql.extensions", "org.apache.paimon.spark.extensions.PaimonSparkSessionExtensions");
            case "SparkCatalog" -> builder.config(LAKE, "org.apache.iceberg.spark.SparkCatalog")
                    .config(LAKE + ".type", "rest")
                    .config(LAKE + ".uri", place)
                    .config(LAKE + ".token", System.getenv("INLET_TOKEN"));
            case "SparkHadoop" -> builder.config(LAKE, "org.apache.iceberg.spark.SparkCatalog")
                    .config(LAKE + ".type", "hadoop")
                    .config(LAKE + ".warehouse", place);
            case "SparkHudi" -> builder.config("spark.serializer", "org.apache.spark.serializer.KryoSerializer")
                    .config("spark.sql.parquet.enableVectorizedReader", false);
            // Without a default catalog of its own, Iceberg asks for Hive's.
            case "SparkIceberg" -> builder.config("spark.sql.catalog.default_iceberg", "org.apache.iceberg.spark.SparkCatalog")
                    .config("spark.sql.catalog.default_iceberg.type", "hadoop")
                    .config("spark.sql.catalog.default_iceberg.warehouse", place);
            default -> builder.config("spark.sql.extensions", "io.delta.sql.DeltaSparkSessionExtension")
                    .config("spark.sql.catalog.spark_catalog", "org.apache.spark.sql.delta.catalog.DeltaCatalog");
        }).getOrCreate();
    }

    static Object texts(Object value, DataType type) {
        var items = new ArrayList<Object>();
        if (value instanceof InternalRow row) {
            var members = ((StructType) type).fields();
            for (int index = 0; index < members.length; index++) {
                items.add(texts(row.get(index, members[index].dataType()), members[index].dataType()));
            }
        } else if (value instanceof MapData map && type instanceof MapType parts) {
            var keys = elements(map.keyArray(), parts.keyType());
            var values = elements(map.valueArray(), parts.valueType());
            for (int index = 0; index < keys.size(); index++) {
                items.add(new Object[] {keys.get(index), values.get(index)});
            }
        } else if (value instanceof ArrayData array) {
            return elements(array, ((ArrayType) type).elementType());
        } else if (value instanceof byte[] bytes) {
            return HexFormat.of().formatHex(bytes);
        } else if (value instanceof Decimal decimal) {
            return decimal.toPlainString();
        } else {
            return value == null ? null : value.toString();
        }
        return items;
    }

    static List<Object> elements(ArrayData array, DataType type) {
        var items = new ArrayList<Object>();
        for (int index = 0; index < array.numElements(); index++) {
            items.add(texts(array.get(index, type), type));
        }
        return items;
    }
}
