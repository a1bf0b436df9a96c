"""What the tests' own small HTTP servers share."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(server, poll_s=0.01):
    """Run a server on a thread until the block ends, and close it. It notices the end within `poll_s`."""
    with server:
        threading.Thread(target=server.serve_forever, args=(poll_s,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
