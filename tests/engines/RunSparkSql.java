import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import org.apache.spark.sql.SparkSession;

/**
 * Runs each line of stdin as a statement of Spark SQL, and prints `done`, or `refused` with the cause. The arguments are
 * a warehouse, which becomes Iceberg's Hadoop catalog `hadoop`, and the URL of the REST catalog `rest`.
 */
public class RunSparkSql {
    static final String ICEBERG = "org.apache.iceberg.spark.SparkCatalog";

    public static void main(String[] arguments) throws Exception {
        var answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        System.setOut(System.err);
        var spark = SparkSession.builder()
                .master("local[2]")
                .config("spark.driver.host", "127.0.0.1")
                .config("spark.ui.enabled", false)
                .config("spark.log.level", "ERROR")
                .config("spark.sql.shuffle.partitions", 2)
                .config("spark.sql.sources.parallelPartitionDiscovery.parallelism", 2)
                .config("spark.databricks.delta.snapshotPartitions", 1)
                .config("spark.databricks.delta.retentionDurationCheck.enabled", false)
                .config("spark.sql.extensions", "io.delta.sql.DeltaSparkSessionExtension")
                .config("spark.sql.catalog.spark_catalog", "org.apache.spark.sql.delta.catalog.DeltaCatalog")
                .config("spark.sql.catalog.hadoop", ICEBERG)
                .config("spark.sql.catalog.hadoop.type", "hadoop")
                .config("spark.sql.catalog.hadoop.warehouse", arguments[0])
                .config("spark.sql.catalog.rest", ICEBERG)
                .config("spark.sql.catalog.rest.type", "rest")
                .config("spark.sql.catalog.rest.uri", arguments[1])
                .getOrCreate();
        var statements = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (var statement = statements.readLine(); statement != null; statement = statements.readLine()) {
            try {
                spark.sql(statement).collectAsList();
                answers.println("done");
            } catch (Exception refusal) {
                answers.println("refused: " + String.valueOf(refusal.getMessage()).replace('\n', ' '));
            }
        }
        spark.stop();
    }
}
