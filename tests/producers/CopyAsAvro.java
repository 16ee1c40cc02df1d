import com.fasterxml.jackson.databind.ObjectMapper;
import io.apicurio.registry.serde.avro.NonRecordContainer;
import io.apicurio.registry.utils.converter.avro.AvroData;
import java.io.ByteArrayOutputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.io.EncoderFactory;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.connect.data.SchemaAndValue;
import org.apache.kafka.connect.json.JsonConverter;

/**
 * CopyAsAvro BROKER REGISTRY FROM TO: copies a topic of one partition from Connect's JSON with schemas to Avro in
 * Confluent's framing, as if its connector had had an Avro converter.
 */
public final class CopyAsAvro {
  private static final JsonConverter JSON = new JsonConverter();
  private static final HttpClient HTTP = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

  private CopyAsAvro() {}

  public static void main(String[] arguments) throws Exception {
    JSON.configure(Map.of("schemas.enable", true, "replace.null.with.default", false), false);
    Map<String, Object> broker = Map.of("bootstrap.servers", arguments[0]);
    String subject = arguments[1] + "/subjects/" + arguments[3];
    var from = new TopicPartition(arguments[2], 0);
    try (var consumer = new KafkaConsumer<>(broker, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        var producer = new KafkaProducer<>(broker, new ByteArraySerializer(), new ByteArraySerializer())) {
      consumer.assign(List.of(from));
      consumer.seekToBeginning(List.of(from));
      long end = consumer.endOffsets(List.of(from)).get(from);
      while (consumer.position(from) < end) {
        for (var message : consumer.poll(Duration.ofSeconds(1))) {
          byte[] key = toAvro(message.key(), subject + "-key");
          byte[] value = toAvro(message.value(), subject + "-value");
          producer.send(new ProducerRecord<>(arguments[3], key, value)).get();
        }
      }
    }
  }

  private static byte[] toAvro(byte[] json, String subject) throws Exception {
    SchemaAndValue data = JSON.toConnectData("", json);
    if (data.value() == null) {
      return null;
    }
    // A converter that is used again mistakes a later version of a record for the one that it has cached.
    var converter = new AvroData(100);
    Schema schema = converter.fromConnectSchema(data.schema());
    Object value = converter.fromConnectData(data.schema(), data.value());
    var bytes = new ByteArrayOutputStream();
    bytes.write(ByteBuffer.allocate(5).put((byte) 0).putInt(register(schema, subject)).array());
    var encoder = EncoderFactory.get().directBinaryEncoder(bytes, null);
    Object datum = value instanceof NonRecordContainer<?> container ? container.getValue() : value;
    new GenericDatumWriter<>(schema).write(datum, encoder);
    return bytes.toByteArray();
  }

  private static int register(Schema schema, String subject) throws Exception {
    var mapper = new ObjectMapper();
    var body = HttpRequest.BodyPublishers.ofString(mapper.writeValueAsString(Map.of("schema", schema.toString())));
    var request = HttpRequest.newBuilder(URI.create(subject + "/versions")).POST(body).build();
    return mapper.readTree(HTTP.send(request, HttpResponse.BodyHandlers.ofString()).body()).get("id").asInt();
  }
}
