import java.net.InetSocketAddress;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.CatalogUtil;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.eclipse.jetty.ee10.servlet.ServletContextHandler;
import org.eclipse.jetty.ee10.servlet.ServletHolder;
import org.eclipse.jetty.server.Server;

/** IcebergRest PORT FOLDER: Iceberg's reference REST catalog on loopback. Its own launcher would listen on every address. */
public class IcebergRest {
    public static void main(String[] args) throws Exception {
        var options = Map.of("type", "jdbc", "uri", "jdbc:sqlite:" + args[1] + "/catalog.db", "jdbc.schema-version", "V1", "warehouse", args[1]);
        var catalog = CatalogUtil.buildIcebergCatalog("test", options, new Configuration());
        var context = new ServletContextHandler();
        context.addServlet(new ServletHolder(new RESTCatalogServlet(new RESTCatalogAdapter(catalog))), "/*");
        var server = new Server(new InetSocketAddress("127.0.0.1", Integer.parseInt(args[0])));
        server.setHandler(context);
        server.start();
        server.join();
    }
}
