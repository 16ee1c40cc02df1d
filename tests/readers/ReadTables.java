import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.HexFormat;
import java.util.StringJoiner;
import java.util.TreeSet;
import org.apache.paimon.data.DataGetters;
import org.apache.paimon.data.Decimal;
import org.apache.paimon.data.InternalArray;
import org.apache.paimon.data.InternalMap;
import org.apache.paimon.data.InternalRow;
import org.apache.paimon.data.Timestamp;
import org.apache.paimon.fs.Path;
import org.apache.paimon.fs.local.LocalFileIO;
import org.apache.paimon.predicate.PredicateBuilder;
import org.apache.paimon.table.FileStoreTableFactory;
import org.apache.paimon.types.ArrayType;
import org.apache.paimon.types.DataType;
import org.apache.paimon.types.MapType;
import org.apache.paimon.types.RowType;
import org.apache.paimon.utils.InternalRowUtils;
import org.apache.paimon.utils.TypeUtils;

/** Reads tables with Java Paimon. Requests and answers are those of answers.py. */
public class ReadTables {
    public static void main(String[] arguments) throws Exception {
        var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var warehouse = "";
        for (var request = requests.readLine(); request != null; request = requests.readLine()) {
            if (request.contains("\t")) {
                System.out.println(read(warehouse, request.split("\t")));
            } else {
                warehouse = request;
            }
        }
    }

    static String read(String warehouse, String[] request) throws Exception {
        var folder = new Path(warehouse + "/" + request[0] + ".db/" + request[1]);
        var table = FileStoreTableFactory.create(LocalFileIO.create(), folder);
        var type = table.rowType();
        var builder = table.newReadBuilder();
        if (request.length > 2) {
            int column = type.getFieldIndex(request[2]);
            var value = TypeUtils.castFromString(request[3], type.getTypeAt(column));
            builder = builder.withFilter(new PredicateBuilder(type).equal(column, value));
        }
        var rows = new StringJoiner(",", "[", "]");
        var reader = builder.newRead().executeFilter().createReader(builder.newScan().plan());
        reader.forEachRemaining(row -> rows.add(json(row, type)));
        return rows.toString();
    }

    static String json(InternalRow row, RowType type) {
        var values = new StringJoiner(",", "[", "]");
        for (int column = 0; column < type.getFieldCount(); column++) {
            values.add(json(row, column, type.getTypeAt(column)));
        }
        return values.toString();
    }

    static String json(DataGetters holder, int index, DataType type) {
        var value = InternalRowUtils.get(holder, index, type);
        if (value == null) {
            return "null";
        }
        if (value instanceof InternalRow row) {
            return json(row, (RowType) type);
        }
        if (value instanceof InternalMap map && type instanceof MapType parts) {
            var entries = new TreeSet<String>();
            for (int entry = 0; entry < map.size(); entry++) {
                var key = json(map.keyArray(), entry, parts.getKeyType());
                entries.add(key + ":" + json(map.valueArray(), entry, parts.getValueType()));
            }
            return "{" + String.join(",", entries) + "}";
        }
        if (value instanceof InternalArray array) {
            var items = new StringJoiner(",", "[", "]");
            for (int item = 0; item < array.size(); item++) {
                items.add(json(array, item, ((ArrayType) type).getElementType()));
            }
            return items.toString();
        }
        var quoted = new StringBuilder("\"");
        for (char c : text(value).toCharArray()) {
            if (c < ' ' || c > '~' || c == '"' || c == '\\') {
                quoted.append("\\u").append(HexFormat.of().toHexDigits(c));
            } else {
                quoted.append(c);
            }
        }
        return quoted.append('"').toString();
    }

    static String text(Object value) {
        if (value instanceof byte[] bytes) {
            return HexFormat.of().formatHex(bytes);
        }
        if (value instanceof Timestamp time) {
            return Long.toString(time.toMicros());
        }
        return value instanceof Decimal decimal ? decimal.toBigDecimal().toPlainString() : value.toString();
    }
}
