import com.mongodb.kafka.connect.source.MongoSourceTask;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.metrics.PluginMetrics;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTaskContext;
import org.apache.kafka.connect.storage.Converter;
import org.apache.kafka.connect.storage.OffsetStorageReader;
import org.apache.kafka.connect.storage.StringConverter;

/**
 * RunMongoConnector BROKER PREFIX KEY=VALUE...: runs MongoDB's source connector until stdin closes. It sends each event
 * once for each output format and converter, to the topic PREFIX-FORMAT-CONVERTER.
 */
public final class RunMongoConnector {
  private RunMongoConnector() {}

  /** What Connect gives a task that has never run. */
  private record FirstRun(Map<String, String> configs) implements SourceTaskContext, OffsetStorageReader {
    @Override
    public OffsetStorageReader offsetStorageReader() {
      return this;
    }

    @Override
    public PluginMetrics pluginMetrics() {
      return null;
    }

    @Override
    public <T> Map<String, Object> offset(Map<String, T> partition) {
      return null;
    }

    @Override
    public <T> Map<Map<String, T>, Map<String, Object>> offsets(Collection<Map<String, T>> partitions) {
      return Map.of();
    }
  }

  public static void main(String[] arguments) throws Exception {
    Thread.setDefaultUncaughtExceptionHandler(
        (thread, error) -> {
          error.printStackTrace();
          Runtime.getRuntime().halt(1);
        });
    Map<String, Object> broker = Map.of("bootstrap.servers", arguments[0]);
    var producer = new KafkaProducer<>(broker, new ByteArraySerializer(), new ByteArraySerializer());
    for (String format : List.of("json", "schema")) {
      var settings = new HashMap<>(Map.of("name", format, "output.format.value", format));
      for (int index = 2; index < arguments.length; index++) {
        String[] setting = arguments[index].split("=", 2);
        settings.put(setting[0], setting[1]);
      }
      var converters = new HashMap<>(Map.of("bare", jsonConverter(false), "wrapped", jsonConverter(true)));
      if (format.equals("json")) {
        converters.put("text", new StringConverter());
      }
      var task = new MongoSourceTask();
      task.initialize(new FirstRun(settings));
      task.start(settings);
      new Thread(() -> forward(task, converters, producer, arguments[1] + "-" + format), format).start();
    }
    System.in.readAllBytes();
    Runtime.getRuntime().halt(0);
  }

  private static Converter jsonConverter(boolean hasSchemas) {
    var converter = new JsonConverter();
    converter.configure(Map.of("schemas.enable", hasSchemas), false);
    return converter;
  }

  private static void forward(
      MongoSourceTask task, Map<String, Converter> converters, KafkaProducer<byte[], byte[]> producer, String prefix) {
    while (true) {
      List<SourceRecord> events = task.poll();
      for (SourceRecord event : events == null ? List.<SourceRecord>of() : events) {
        converters.forEach(
            (name, converter) -> {
              String topic = prefix + "-" + name;
              byte[] key = converter.fromConnectData(topic, event.keySchema(), event.key());
              byte[] value = converter.fromConnectData(topic, event.valueSchema(), event.value());
              producer.send(new ProducerRecord<>(topic, key, value));
            });
      }
    }
  }
}
