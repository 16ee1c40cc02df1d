import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/** RunDebezium BROKER KEY=VALUE...: sends what a connector captures to Kafka, as Connect would, until stdin closes. */
public final class RunDebezium {
  private RunDebezium() {}

  public static void main(String[] arguments) throws Exception {
    var settings = new Properties();
    for (int index = 1; index < arguments.length; index++) {
      String[] setting = arguments[index].split("=", 2);
      settings.setProperty(setting[0], setting[1]);
    }
    Map<String, Object> broker = Map.of("bootstrap.servers", arguments[0]);
    var producer = new KafkaProducer<>(broker, new StringSerializer(), new StringSerializer());
    DebeziumEngine<ChangeEvent<String, String>> engine =
        DebeziumEngine.create(Json.class)
            .using(settings)
            .notifying(event -> producer.send(new ProducerRecord<>(event.destination(), event.key(), event.value())))
            .using(
                (succeeded, message, error) -> {
                  System.err.println(message);
                  if (error != null) {
                    error.printStackTrace();
                  }
                  Runtime.getRuntime().halt(1);
                })
            .build();
    new Thread(engine).start();
    System.in.readAllBytes();
    Runtime.getRuntime().halt(0);
  }
}
