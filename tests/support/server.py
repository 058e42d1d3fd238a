"""An HTTP server on loopback that can be told to misbehave."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = "drop the connection"


class Server:
    """Subclasses define `answer(request)`, which returns a status, a body and headers, or None."""

    def __init__(self):
        self.requests, self.faults = [], []
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                owner.requests.append((self.command, self.path, self.headers.get("Range")))
                fault = owner.next_fault(self.path)
                if fault == DROP:
                    return
                reply = (fault, b"{}", {}) if isinstance(fault, int) else owner.answer(self, fault)
                if reply:
                    self.send(*reply)

            def send(self, status, body, headers):
                self.send_response(status)
                for key, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(key, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

            def log_message(self, *arguments):
                pass

            do_GET = do_HEAD = do_POST = do_PUT = respond

        self.httpd = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.httpd.server_port}"
        threading.Thread(target=self.httpd.serve_forever, args=(0.01,), daemon=True).start()

    def fail(self, pattern, fault, times=1):
        """`fault` is a status, DROP, or something that `answer` understands."""
        self.faults += [(pattern, fault)] * times

    def next_fault(self, path):
        for position, (pattern, _) in enumerate(self.faults):
            if re.search(pattern, path):
                return self.faults.pop(position)[1]
        return None

    def close(self):
        self.httpd.shutdown()
        self.httpd.server_close()
