import java.io.BufferedReader;
import java.io.File;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Properties;
import com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.commons.codec.binary.Hex;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hive.common.type.Date;
import org.apache.hadoop.hive.common.type.HiveDecimal;
import org.apache.hadoop.hive.common.type.Timestamp;
import org.apache.hadoop.hive.common.type.TimestampTZ;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hadoop.hive.ql.DriverFactory;
import org.apache.hadoop.hive.ql.IDriver;
import org.apache.hadoop.hive.ql.processors.CommandProcessorResponse;
import org.apache.hadoop.hive.ql.session.SessionState;
import org.apache.hadoop.hive.serde2.FetchFormatter;
import org.apache.hadoop.hive.serde2.SerDeUtils;
import org.apache.hadoop.hive.serde2.objectinspector.ListObjectInspector;
import org.apache.hadoop.hive.serde2.objectinspector.MapObjectInspector;
import org.apache.hadoop.hive.serde2.objectinspector.ObjectInspector;
import org.apache.hadoop.hive.serde2.objectinspector.PrimitiveObjectInspector;
import org.apache.hadoop.hive.serde2.objectinspector.StructField;
import org.apache.hadoop.hive.serde2.objectinspector.StructObjectInspector;

/**
 * Reads Paimon tables with Hive 3, which needs Java 8. It starts no server, and keeps its metastore in memory. Its
 * second argument is the warehouse. Requests and answers are those of tests/readers/answers.py.
 */
public class ReadWithHive {
    public static void main(String[] arguments) throws Exception {
        // Hive's threads would keep the process alive, after an error as well as at the end.
        Thread.currentThread().setUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            System.exit(1);
        });
        PrintStream answers = new PrintStream(System.out, true, "UTF-8");
        System.setOut(System.err);
        IDriver hive = start();
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = requests.readLine(); line != null; line = requests.readLine()) {
            String[] request = line.split("\t");
            String table = "`" + request[0] + "_" + request[1] + "`";
            String location = "file://" + arguments[1] + "/" + request[0] + ".db/" + request[1];
            run(hive, "CREATE EXTERNAL TABLE IF NOT EXISTS " + table
                    + " STORED BY 'org.apache.paimon.hive.PaimonStorageHandler' LOCATION '" + location + "'");
            run(hive, "SELECT * FROM " + table + (request.length > 2 ? " WHERE `" + request[2] + "` = " + literal(request[3]) : ""));
            List<Object> rows = new ArrayList<>();
            for (List<Object> batch = new ArrayList<>(); hive.getResults(batch); batch.clear()) {
                rows.addAll(batch);
            }
            answers.println(new ObjectMapper().writeValueAsString(rows));
        }
        System.exit(0);
    }

    static String literal(String value) {
        return value.matches("[-.0-9]+") ? value : "'" + value + "'";
    }

    static IDriver start() {
        String folder = new File("hive").getAbsolutePath();
        HiveConf conf = new HiveConf();
        conf.set("javax.jdo.option.ConnectionURL", "jdbc:derby:memory:metastore;create=true");
        conf.set("datanucleus.schema.autoCreateAll", "true");
        conf.set("hive.metastore.schema.verification", "false");
        conf.set("hive.metastore.warehouse.dir", folder + "/warehouse");
        conf.set("hive.exec.scratchdir", folder + "/scratch");
        conf.set("hive.exec.local.scratchdir", folder + "/local");
        conf.set("hive.downloaded.resources.dir", folder + "/resources");
        // Hive then answers these queries in this process, without MapReduce.
        conf.set("hive.fetch.task.conversion.threshold", "-1");
        conf.set(SerDeUtils.LIST_SINK_OUTPUT_FORMATTER, TextFormatter.class.getName());
        SessionState.start(conf);
        return DriverFactory.newDriver(conf);
    }

    static void run(IDriver hive, String sql) {
        CommandProcessorResponse response = hive.run(sql);
        if (response.getResponseCode() != 0) {
            throw new IllegalStateException(sql + ": " + response.getErrorMessage(), response.getException());
        }
    }

    /** Turns a row into nested lists of text. */
    public static class TextFormatter implements FetchFormatter<Object> {
        @Override
        public void initialize(Configuration conf, Properties properties) {}

        @Override
        public void close() {}

        @Override
        public Object convert(Object value, ObjectInspector type) {
            if (value == null) {
                return null;
            }
            List<Object> items = new ArrayList<>();
            if (type instanceof StructObjectInspector) {
                StructObjectInspector row = (StructObjectInspector) type;
                for (StructField member : row.getAllStructFieldRefs()) {
                    items.add(convert(row.getStructFieldData(value, member), member.getFieldObjectInspector()));
                }
            } else if (type instanceof ListObjectInspector) {
                ListObjectInspector array = (ListObjectInspector) type;
                array.getList(value).forEach(item -> items.add(convert(item, array.getListElementObjectInspector())));
            } else if (type instanceof MapObjectInspector) {
                MapObjectInspector map = (MapObjectInspector) type;
                map.getMap(value).forEach((key, item) -> items.add(Arrays.asList(
                        convert(key, map.getMapKeyObjectInspector()), convert(item, map.getMapValueObjectInspector()))));
            } else {
                PrimitiveObjectInspector plain = (PrimitiveObjectInspector) type;
                return text(plain.getPrimitiveJavaObject(value), plain.scale());
            }
            return items;
        }

        static String text(Object value, int scale) {
            if (value instanceof byte[]) {
                return Hex.encodeHexString((byte[]) value);
            } else if (value instanceof HiveDecimal) {
                return ((HiveDecimal) value).bigDecimalValue().setScale(scale).toPlainString();
            } else if (value instanceof Date) {
                return Integer.toString(((Date) value).toEpochDay());
            } else if (value instanceof Timestamp) {
                return micros(((Timestamp) value).toEpochSecond(), ((Timestamp) value).getNanos());
            } else if (value instanceof TimestampTZ) {
                Instant instant = ((TimestampTZ) value).getZonedDateTime().toInstant();
                return micros(instant.getEpochSecond(), instant.getNano());
            }
            return value == null ? null : value.toString();
        }

        static String micros(long seconds, int nanos) {
            return Long.toString(seconds * 1_000_000 + nanos / 1000);
        }
    }
}
