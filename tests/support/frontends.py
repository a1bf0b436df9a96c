"""The real frontends in this process: over a real dispatcher, or over a script for what no model does on demand."""

import asyncio
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import uvloop

from llm_engine.spec.errors import RequestError, StartError
from llm_engine.spec.sampling import Token
from router.frontend.generation import Generation, Output
from router.frontend.progress import Progress
from router.frontend.router_client import RouterClient
from router.frontend.server import Frontends
from router.frontend.settings import FrontendSettings
from router.stats.totals import TotalsBoard
from tests.support.local_cluster import connect_frontend
from tests.support.one_model import one_model


class ScriptedDispatcher(RouterClient):
    """Each sample gets the tokens of `script`, up to its end. A RequestError in it fails the job there."""

    ready = degraded = None

    def __init__(self, catalog):
        super().__init__("frontend", catalog, TotalsBoard(), None, None)
        self.reset()

    def reset(self):
        self.ready, self.degraded = True, []
        self.script, self.refusal, self.room = [], None, 1000
        self.jobs, self.open, self.stopped = [], {}, []
        self.cached_tokens, self.worker = 0, None  # Without a worker, a request has not left the queue.

    def check_room(self, tenant="", fairness_id="", priority=None, deployment_id=None):
        if len(self.open) >= self.room:
            raise self.refusal

    def submit(self, job, so_far=None, image_files=None):
        self.check_room()
        generation = Generation(
            Progress(job, "scripted", [0] * job.n), self.stopped.append, lambda: self.open.pop(job.id, None)
        )
        generation.settle_routes(range(job.n))
        generation.routes[0].cached_tokens, generation.routes[0].prefill_worker = self.cached_tokens, self.worker
        self.jobs.append(job)
        self.image_files = image_files
        self.open[job.id] = generation
        for count, step in enumerate(self.script, 1):
            if isinstance(step, RequestError):
                generation.fail(step)
                break
            if isinstance(step, Output):  # as it stands, however wrong
                generation.push(step)
                break
            token = step if isinstance(step, Token) else Token(step)
            finish_reason = job.sampling.finish_reason(token.id, count)
            for sample in range(job.n):
                generation.push(Output(sample, token, finish_reason))
            if finish_reason:
                break
        return generation


@dataclass
class Served:
    frontends: Frontends
    dispatcher: object
    loop: asyncio.AbstractEventLoop
    url: str
    http: httpx.Client


MODEL_KEYWORDS = ("served_model_names", "chat_template", "tool_call_parser")


@contextmanager
def running_frontends(config, router, loop, supervisor=None, **settings):
    """`loop` is the router's, and runs on another thread. Without a router, a script answers.

    Keywords are fields of FrontendSettings, or MODEL_KEYWORDS. A script also takes `tenants` and `dispatch`.
    """
    own = {name: settings.pop(name) for name in (*MODEL_KEYWORDS, "tenants", "dispatch") if name in settings}

    async def start():
        if router:
            [earlier] = (each.deployment for each in router.dispatchers.values())
            catalog = one_model(config, earlier.dispatch, router._shared.limits._settings, **own)
            router.set_catalog(catalog)
            client = await connect_frontend(router, catalog)
        else:
            client = ScriptedDispatcher(catalog := one_model(config, **own))
        try:
            frontends = Frontends(FrontendSettings(**{"http_port": 0, "grpc_port": 0} | settings), client, supervisor)
            await frontends.models.set_catalog(catalog)
            await frontends.start()
        except StartError:
            await client.close()
            raise
        return frontends, client

    frontends, client = asyncio.run_coroutine_threadsafe(start(), loop).result(120)
    dispatcher = router.dispatchers[""] if router else client
    url = f"http{'s' if 'tls_cert' in settings else ''}://127.0.0.1:{frontends.http_port}"
    try:
        with http_client(url) as http:
            yield Served(frontends, dispatcher, loop, url, http)
    finally:
        asyncio.run_coroutine_threadsafe(frontends.close(), loop).result(120)
        if router:
            asyncio.run_coroutine_threadsafe(client.close(), loop).result(120)


@contextmanager
def scripted_frontends(config, **settings):
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        with running_frontends(config, None, loop, **settings) as served:
            yield served
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def http_client(url, **options):
    return httpx.Client(base_url=url, timeout=120, trust_env=False, **options)


def events(response):
    """The JSON events of a whole stream, which must end as OpenAI's do."""
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), response.text
    *data, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in data if not event.startswith(":")]


def named_events(response):
    """The JSON events of a whole stream in which each is named for its type."""
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), response.text
    frames = [frame.split("\n") for frame in response.text.split("\n\n")[:-1] if not frame.startswith(":")]
    found = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in found]
    return found


def say(served, text):
    """Make the scripted model write `text`, and return its token ids."""
    served.dispatcher.script = served.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    return served.dispatcher.script


def last_prompt(served):
    """The text of the prompt that the scripted model was last given."""
    token_ids = served.dispatcher.jobs[-1].prompt_token_ids
    return served.http.post("/detokenize", json={"tokens": token_ids}).json()["prompt"]
