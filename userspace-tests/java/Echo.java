import java.net.InetSocketAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.channels.SocketChannel;
import java.util.Arrays;
import java.util.Random;

/**
 * An echo server and its client, which know nothing of SDP: {@code Echo server|client HOST PORT
 * BYTES}. The server uses java.net and the client java.nio, so that both are covered.
 */
public class Echo {
    public static void main(String[] arguments) throws Exception {
        var address = new InetSocketAddress(arguments[1], Integer.parseInt(arguments[2]));
        if (arguments[0].equals("server")) {
            serve(address);
        } else {
            ask(address, Integer.parseInt(arguments[3]));
        }
    }

    static void serve(InetSocketAddress address) throws Exception {
        try (var listener = new ServerSocket()) {
            listener.bind(address);
            try (Socket socket = listener.accept()) {
                socket.getOutputStream().write(socket.getInputStream().readAllBytes());
            }
        }
    }

    static void ask(InetSocketAddress address, int length) throws Exception {
        var question = new byte[length];
        new Random(1).nextBytes(question);
        try (var channel = SocketChannel.open(address)) {
            channel.write(ByteBuffer.wrap(question));
            channel.shutdownOutput();
            if (!Arrays.equals(question, channel.socket().getInputStream().readAllBytes())) {
                throw new AssertionError("the echo differs");
            }
        }
        System.out.println("the echo is exact");
    }
}
