import java.nio.charset.StandardCharsets;
import org.apache.pulsar.client.api.AuthenticationFactory;
import org.apache.pulsar.client.api.CompressionType;
import org.apache.pulsar.client.api.PulsarClient;

/** SendCompressed URL TOKEN TOPIC: sends 100 rows in each compression, in batches and singly, with Pulsar's own client. */
public final class SendCompressed {
  private SendCompressed() {}

  public static void main(String[] arguments) throws Exception {
    var builder = PulsarClient.builder().serviceUrl(arguments[0]).authentication(AuthenticationFactory.token(arguments[1]));
    try (PulsarClient client = builder.build()) {
      for (CompressionType compression : CompressionType.values()) {
        for (boolean batched : new boolean[] {true, false}) {
          var settings = client.newProducer().topic(arguments[2]).compressionType(compression).enableBatching(batched);
          try (var producer = settings.compressionMinMsgBodySize(0).batchingMaxMessages(30).create()) {
            for (int n = 1; n <= 100; n++) {
              String row = "{\"codec\": \"%s\", \"batched\": %s, \"n\": %d}".formatted(compression, batched, n);
              producer.sendAsync(row.getBytes(StandardCharsets.UTF_8));
            }
            producer.flush();
          }
        }
      }
    }
  }
}
