"""Image files, the parts that carry them, and a web server on loopback that has some."""

import base64
import threading
from contextlib import contextmanager, suppress
from functools import cache
from http.server import ThreadingHTTPServer
from io import BytesIO

from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from tests.support.http_servers import QuietHandler, serving
from tests.support.vision_models import picture, vision_checkpoint


@cache
def vision_config(name, **options):
    return plan_engine(EngineOptions(str(vision_checkpoint(name)), num_blocks=256, **options), workers=1)


def image_file(width=40, height=28, seed=0, file_format="PNG", **options):
    file = BytesIO()
    picture(width, height, seed).save(file, file_format, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


@contextmanager
def web_server(pages):
    """Serve `pages`, each a file or (status, headers, body), by path. A body of None never comes.

    The server has its `url`, and the path and headers of its `requests`.
    """
    closing = threading.Event()

    class Handler(QuietHandler):
        def do_GET(self):
            server.requests.append((self.path, self.headers))
            page = pages.get(self.path, (404, {}, b""))
            status, headers, body = page if isinstance(page, tuple) else (200, {"Content-Length": len(page)}, page)
            with suppress(ConnectionError):
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                closing.wait() if body is None else self.wfile.write(body)

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        server.requests, server.host = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        try:
            yield server
        finally:
            closing.set()
