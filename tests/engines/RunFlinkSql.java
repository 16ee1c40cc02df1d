import java.util.StringJoiner;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;

/**
 * Runs Flink SQL on a cluster inside this JVM. Its arguments are the runtime mode and the statements. Each row of the
 * last one is printed as it comes: its kind and its values, with commas between them. A system property
 * flink.KEY sets that option.
 */
public class RunFlinkSql {
    public static void main(String[] arguments) throws Exception {
        var options = new Configuration();
        options.setString("execution.runtime-mode", arguments[0]);
        options.setString("parallelism.default", "1");
        options.setString("classloader.resolve-order", "parent-first");
        for (var server : new String[] {"rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host"}) {
            options.setString(server, "127.0.0.1");
        }
        System.getProperties().forEach((key, value) -> {
            if (key instanceof String name && name.startsWith("flink.")) {
                options.setString(name.replaceFirst("flink.", ""), value.toString());
            }
        });
        var flink = TableEnvironment.create(options);
        for (int index = 1; index < arguments.length - 1; index++) {
            flink.executeSql(arguments[index]);
        }
        flink.executeSql(arguments[arguments.length - 1]).collect().forEachRemaining(row -> {
            var line = new StringJoiner(",").add(row.getKind().shortString());
            for (int column = 0; column < row.getArity(); column++) {
                line.add(String.valueOf(row.getField(column)));
            }
            System.out.println(line);
        });
        System.exit(0);
    }
}
