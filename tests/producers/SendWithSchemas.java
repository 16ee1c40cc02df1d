import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.Api;
import com.google.protobuf.DescriptorProtos.FileDescriptorProto;
import com.google.protobuf.Descriptors.FileDescriptor;
import com.google.protobuf.DynamicMessage;
import com.google.protobuf.SourceContext;
import com.google.protobuf.Syntax;
import com.google.protobuf.TextFormat;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.List;
import java.util.Map;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.io.DecoderFactory;
import org.apache.avro.io.EncoderFactory;
import org.apache.pulsar.client.api.AuthenticationFactory;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.client.api.schema.SchemaDefinition;
import org.apache.pulsar.client.impl.schema.ProtobufNativeSchemaUtils;
import org.apache.pulsar.common.schema.KeyValue;
import org.apache.pulsar.common.schema.KeyValueEncodingType;
import org.apache.pulsar.common.schema.SchemaInfo;
import org.apache.pulsar.common.schema.SchemaType;

/** SendWithSchemas URL TOKEN: fills a topic `typed_…` for each type of schema, with Pulsar's own client. */
public final class SendWithSchemas {
  private static final String ORDER = """
      {"type": "record", "name": "Order", "fields": [{"name": "id", "type": "int"},
        {"name": "tags", "type": {"type": "array", "items": "string"}}%s]}""";
  private static final String NOTE = ", {\"name\": \"note\", \"type\": [\"null\", \"string\"], \"default\": null}";
  private static final String KEY = """
      {"type": "record", "name": "Key", "fields": [{"name": "id", "type": "int"}]}""";
  private static final String ENVELOPE = """
      {"type": "record", "name": "Envelope", "connect.name": "server.shop.items.Envelope", "fields": [
        {"name": "before", "type": ["null", {"type": "record", "name": "Value", "fields": [
          {"name": "id", "type": "int"},
          {"name": "day", "type": {"type": "int", "connect.name": "io.debezium.time.Date"}}]}], "default": null},
        {"name": "after", "type": ["null", "Value"], "default": null},
        {"name": "source", "type": {"type": "record", "name": "Source", "fields": [
          {"name": "connector", "type": "string"}, {"name": "db", "type": "string"}, {"name": "table", "type": "string"}]}},
        {"name": "op", "type": "string"}]}""";
  private static final String PROTO = """
      name: "order.proto" package: "shop" syntax: "proto3"
      message_type { name: "Order" field { name: "id" number: 1 type: TYPE_INT32 } %s }""";

  private final PulsarClient client;

  private SendWithSchemas(PulsarClient client) {
    this.client = client;
  }

  public static final class Key {
    public int id;

    Key(int id) {
      this.id = id;
    }
  }

  public static final class Order {
    public int id;
    public List<String> tags = List.of("a", "b");
    public String note;

    Order(int id, String note) {
      this.id = id;
      this.note = note;
    }
  }

  /** Sends bytes that are already encoded, under a schema. Pulsar's Debezium connectors do the same. */
  private static final class Encoded implements Schema<byte[]> {
    private final SchemaInfo info;

    Encoded(SchemaType type, byte[] schema, Map<String, String> properties) {
      info = SchemaInfo.builder().name("").type(type).schema(schema).properties(properties).build();
    }

    @Override
    public SchemaInfo getSchemaInfo() {
      return info;
    }

    @Override
    public byte[] encode(byte[] bytes) {
      return bytes;
    }

    @Override
    public Schema<byte[]> clone() {
      return this;
    }
  }

  private <T> void send(String topic, Schema<T> schema, List<T> values) throws IOException {
    try (var producer = client.newProducer(schema).topic("typed_" + topic).create()) {
      var sent = values.stream().map(producer::sendAsync).toList();
      sent.forEach(receipt -> receipt.join());
    }
  }

  private void sendOrders() throws IOException {
    for (var order : List.of(new Order(1, null), new Order(2, "new"), new Order(3, null))) {
      var definition = SchemaDefinition.<Order>builder().withJsonDef(ORDER.formatted(order.note == null ? "" : NOTE)).build();
      send("json", Schema.JSON(definition), List.of(order));
      var avro = Schema.generic(Schema.AVRO(definition).getSchemaInfo());
      var record = avro.newRecordBuilder().set("id", order.id).set("tags", order.tags);
      send("avro", avro, List.of((order.note == null ? record : record.set("note", order.note)).build()));
    }
    for (var encoding : KeyValueEncodingType.values()) {
      var schema = Schema.KeyValue(Schema.AVRO(Key.class), Schema.AVRO(Order.class), encoding);
      send(encoding.name().toLowerCase(), schema, List.of(
          new KeyValue<>(new Key(1), new Order(1, "old")),
          new KeyValue<>(new Key(2), new Order(2, "gone")),
          new KeyValue<>(new Key(1), new Order(1, "new")),
          new KeyValue<>(new Key(2), null)));
    }
  }

  private void sendProtobuf(String moreFields, String message) throws Exception {
    var file = TextFormat.parse(PROTO.formatted(moreFields), FileDescriptorProto.class);
    var type = FileDescriptor.buildFrom(file, new FileDescriptor[0]).findMessageTypeByName("Order");
    var value = DynamicMessage.newBuilder(type);
    TextFormat.merge(message, value);
    var schema = new Encoded(SchemaType.PROTOBUF_NATIVE, ProtobufNativeSchemaUtils.serialize(type), Map.of());
    send("native", schema, List.of(value.build().toByteArray()));
  }

  /** Encodes Avro's JSON form in binary, after Confluent's header. */
  private static byte[] framedAvro(String schemaText, String json) {
    try {
      var schema = new org.apache.avro.Schema.Parser().parse(schemaText);
      Object value = new GenericDatumReader<>(schema).read(null, DecoderFactory.get().jsonDecoder(schema, json));
      var bytes = new ByteArrayOutputStream();
      bytes.write(new byte[] {0, 0, 0, 0, 1});
      new GenericDatumWriter<>(schema).write(value, EncoderFactory.get().directBinaryEncoder(bytes, null));
      return bytes.toByteArray();
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  private static KeyValue<byte[], byte[]> change(SchemaType type, String table, String op, int id) {
    String key = "{\"id\": %d}".formatted(id);
    String row = "{\"id\": %d, \"day\": 19844}".formatted(id);
    row = type == SchemaType.AVRO ? "{\"Value\": %s}".formatted(row) : row;
    String value = """
        {"before": %s, "after": %s, "source": {"connector": "mysql", "db": "shop", "table": "%s"}, "op": "%s"}"""
        .formatted(op.equals("d") ? row : null, op.equals("d") ? null : row, table, op);
    return type == SchemaType.AVRO
        ? new KeyValue<>(framedAvro(KEY, key), framedAvro(ENVELOPE, value))
        : new KeyValue<>(key.getBytes(UTF_8), value.getBytes(UTF_8));
  }

  /** Writes change events in the three ways of Pulsar's adaptor for Kafka Connect. */
  private void sendChanges() throws IOException {
    for (var type : List.of(SchemaType.JSON, SchemaType.AVRO, SchemaType.BYTES)) {
      var properties = Map.of("__AVRO_READ_OFFSET__", type == SchemaType.AVRO ? "5" : "0");
      var schema = type == SchemaType.BYTES
          ? Schema.KeyValue(Schema.BYTES, Schema.BYTES, KeyValueEncodingType.INLINE)
          : Schema.KeyValue(
              new Encoded(type, KEY.getBytes(UTF_8), properties),
              new Encoded(type, ENVELOPE.getBytes(UTF_8), properties),
              KeyValueEncodingType.SEPARATED);
      String table = "from_" + type.name().toLowerCase();
      send(table, schema, List.of(change(type, table, "c", 1), change(type, table, "c", 2), change(type, table, "d", 1)));
    }
  }

  public static void main(String[] arguments) throws Exception {
    var builder = PulsarClient.builder().serviceUrl(arguments[0]).authentication(AuthenticationFactory.token(arguments[1]));
    try (PulsarClient client = builder.build()) {
      var sender = new SendWithSchemas(client);
      sender.sendOrders();
      sender.sendChanges();
      sender.sendProtobuf("field { name: 'name' number: 2 type: TYPE_STRING }", "id: 1 name: 'first'");
      sender.sendProtobuf(
          "field { name: 'title' number: 2 type: TYPE_STRING } field { name: 'count' number: 3 type: TYPE_SINT64 }",
          "id: 2 title: 'second' count: -5");
      var api = Api.newBuilder().setName("api").setSyntax(Syntax.SYNTAX_PROTO3);
      var withFile = api.clone().setVersion("2").setSourceContext(SourceContext.newBuilder().setFileName("f"));
      sender.send("protobuf", Schema.PROTOBUF(Api.class), List.of(api.build(), withFile.build()));
      sender.send("generated", Schema.PROTOBUF_NATIVE(Api.class), List.of(withFile.build()));
      sender.send("string", Schema.STRING, List.of("{\"id\": 1}"));
      sender.send("number", Schema.INT32, List.of(1));
    }
  }
}
