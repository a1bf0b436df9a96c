"""An OpenAI-compatible server that behaves as a test tells it to, which a real one cannot be made to."""

import json
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer

from tests.support.http_servers import QuietHandler, serving


def token(text="x", finish_reason=None):
    return {"choices": [{"text": text, "finish_reason": finish_reason}]}


def whole_answer(body):
    count = body["max_tokens"]
    usage = {"prompt_tokens": len(body.get("prompt", "")), "completion_tokens": count}
    return [*[token()] * (count - 1), token(finish_reason="length"), {"choices": [], "usage": usage}]


@contextmanager
def scripted_server(script=whole_answer, model="scripted", tls=None, headers=lambda body: {}):
    """Yields the URL and the list of (path, headers, body) received.

    `script(body)` returns (status, text), or the events to stream: each a dict, or bytes to send as they are.
    With an `ssl.SSLContext` as `tls`, it serves HTTPS. `headers(body)` returns those of the answer.
    """
    received = []

    class Handler(QuietHandler):
        def do_GET(self):
            pages = {"/v1/models": json.dumps({"data": [{"id": model}]}), "/metrics": ""}
            with suppress(ConnectionError):
                self.answer((200, pages[self.path]) if self.path in pages else (404, ""))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.append((self.path, self.headers, body))
            with suppress(ConnectionError):
                self.answer(script(body), headers(body).items())

        def answer(self, answer, own_headers=()):
            status, events = (answer[0], [answer[1].encode()]) if isinstance(answer, tuple) else (200, answer)
            self.send_response(status)
            for name, value in own_headers:
                self.send_header(name, value)
            self.end_headers()
            for event in events:
                self.wfile.write(event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    server = Server(("127.0.0.1", 0), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with serving(server):
        yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}", received
