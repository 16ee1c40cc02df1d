import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.pulsar.client.api.AuthenticationFactory;
import org.apache.pulsar.client.api.CompressionType;
import org.apache.pulsar.client.api.PulsarClient;

/**
 * SendChunked URL TOKEN TOPIC: sends rows in small chunks from several producers at once, with Pulsar's own client. When
 * stdin closes, it sends one row that is larger than the broker allows, and prints the number of all rows to stderr.
 */
public final class SendChunked {
  private SendChunked() {}

  /** The row has 2,000 numbers from n on, or a million if n is 0, and their text's length. */
  private static byte[] row(int n) {
    var text = new StringBuilder();
    for (int i = 0; i < (n == 0 ? 1_000_000 : 2_000); i++) {
      text.append(n + i).append(' ');
    }
    return "{\"n\": %d, \"text\": \"%s\", \"size\": %d}".formatted(n, text, text.length()).getBytes(StandardCharsets.UTF_8);
  }

  public static void main(String[] arguments) throws Exception {
    var builder = PulsarClient.builder().serviceUrl(arguments[0]).authentication(AuthenticationFactory.token(arguments[1]));
    var count = new AtomicInteger();
    var isDone = new AtomicBoolean();
    var threads = Executors.newCachedThreadPool();
    try (PulsarClient client = builder.build()) {
      var settings = client.newProducer().topic(arguments[2]).enableBatching(false).enableChunking(true);
      var senders = new ArrayList<Future<?>>();
      for (var compression : new CompressionType[] {CompressionType.NONE, CompressionType.NONE, CompressionType.LZ4}) {
        // Each chunk waits for the receipt of the one before, so that the producers' chunks alternate.
        var slow = settings.clone().maxPendingMessages(1).blockIfQueueFull(true);
        var producer = slow.chunkMaxMessageSize(500).compressionType(compression).create();
        senders.add(threads.submit(() -> {
          while (!isDone.get()) {
            producer.send(row(count.incrementAndGet()));
          }
          return null;
        }));
      }
      System.in.readAllBytes();
      isDone.set(true);
      for (var sender : senders) {
        sender.get();
      }
      settings.chunkMaxMessageSize(1 << 20).create().send(row(0));
      System.err.println(count.get() + 1);
    } finally {
      threads.shutdownNow();
    }
  }
}
