"""A reverse proxy on loopback, in front of a test's own server. It passes no WebSockets, and can be told to slip."""

import http.client
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    node_types = None  # slow to make, and the same for every test

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind, self.address = server.url.removeprefix("http://"), f"127.0.0.1:{self.server_port}"
        self.url, self.seen = f"http://{self.address}", []
        # By the path's first word: what to answer next in the server's place, though the server is still asked.
        self.slips = defaultdict(list)
        self.thawed = threading.Event()
        self.thawed.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.thawed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has given up."""


class _Handler(BaseHTTPRequestHandler):
    def _ask_server(self, word, body):
        if word == "ws":
            return 400, b"no upgrade"
        if word == "object_info" and Proxy.node_types:
            return Proxy.node_types
        connection = http.client.HTTPConnection(self.server.behind)
        connection.request(self.command, self.path, body)
        reply = connection.getresponse()
        answer = reply.status, reply.read()
        connection.close()
        if word == "object_info":
            Proxy.node_types = answer
        return answer

    def do_GET(self):
        proxy, word = self.server, self.path.partition("?")[0].split("/")[1]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)) or None
        proxy.seen.append((self.command, self.path, self.headers))
        proxy.thawed.wait()
        answer = self._ask_server(word, body)
        answer = proxy.slips[word].pop(0) if proxy.slips[word] else answer
        if answer is not None:  # or hang up
            self.send_response(answer[0])
            self.send_header("Content-Length", str(len(answer[1])))
            self.end_headers()
            self.wfile.write(answer[1])

    do_POST = do_GET

    def log_message(self, *_):
        pass
