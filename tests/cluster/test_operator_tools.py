"""The console in a real browser, `requests`, `cancel` and traces, on one real cluster with keys and two frontends."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from selenium.webdriver import ActionChains, Keys

from tests.support.browser import running_browser
from tests.support.checkpoints import SMOLLM2
from tests.support.clusters import TestCluster, wait_until
from tests.support.doc_examples import run_examples
from tests.support.frontends import http_client
from tests.support.otlp import otlp_receiver
from tests.support.vision_models import picture, vision_checkpoint

pytestmark = pytest.mark.cluster
HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>bold</b> &amp;'
VISION = "<i>eyes</i>"
SECRET_PROMPT = "The vault's code is zebra"


@pytest.fixture(scope="module")
def receiver():
    with otlp_receiver() as running:
        yield running


@pytest.fixture(scope="module")
def watched(tmp_path_factory, receiver):
    home = tmp_path_factory.mktemp("watched")
    (home / "keys").write_text("blue: blue-key\nred: red-key\n")
    models = [
        {"served_model_name": "chat", "model": str(SMOLLM2)},
        {"served_model_name": VISION, "model": str(vision_checkpoint()), "dtype": "float32"},
    ]
    flags = {"api_key_file": home / "keys", "frontends": 2, "speculate": "off", "num_blocks": 2048}
    running = TestCluster(home, models=models, disaggregate="always", **flags)
    running.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.http_url, "OTEL_BSP_SCHEDULE_DELAY": "200"}
    with running:
        yield running


@pytest.fixture(scope="module")
def _browser():
    with running_browser() as running:
        yield running


@pytest.fixture
def page(_browser, watched):
    """The console in a new tab, which has no key yet."""
    _browser.switch_to.new_window()
    _browser.set_view(1440, 1000)
    _browser.get(watched.http_url)
    _browser.wait_for("#key-form")
    yield _browser
    assert _browser.script_errors() == []
    _browser.close()
    _browser.switch_to.window(_browser.window_handles[0])


def sign_in(page, key):
    ActionChains(page).send_keys(key, Keys.ENTER).perform()  # The field has the focus.
    page.wait_for("#connection", "Live")


def ask(page, question, **fields):
    """Send a question from the chat box. `fields` are added to its request, since the box has no such settings."""
    script = """
        const fields = arguments[0], original = (window.plainFetch ??= window.fetch);
        const extend = (body) => body && JSON.stringify({ ...JSON.parse(body), ...fields });
        window.fetch = (path, options) => original(path, { ...options, body: extend(options.body) });
    """
    page.execute_script(script, fields)
    page.one("#prompt").send_keys(question, Keys.ENTER)


def fetches(page):
    return page.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")


@contextmanager
def long_stream(cluster, key, headers=None, max_tokens=4000):
    """Yield a stream's id once it decodes, and a future of its last event."""
    body = {"prompt": SECRET_PROMPT, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    with (
        http_client(cluster.http_url, headers={"authorization": f"Bearer {key}"} | (headers or {})) as http,
        ThreadPoolExecutor(1) as thread,
        http.stream("POST", "/v1/completions", json=body) as response,
    ):
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        *_, third = (next(events) for _ in range(3))
        try:
            yield third["id"], thread.submit(lambda: list(events)[-1])
        finally:
            cluster.cancel(third["id"])


def worker_of(cluster, worker_id):
    return next(worker for worker in cluster.status()["workers"] if worker["id"] == worker_id)


def test_a_wrong_key_is_refused_and_no_key_reaches_a_url_or_a_log(page, watched):
    assert page.texts("#key-error, main") == []
    page.one("#key").send_keys("wrong-key", Keys.ENTER)
    page.wait_for("#key-error", "does not accept this key")
    assert page.texts("main") == []

    admin_key = watched.endpoint.admin_key
    sign_in(page, admin_key)
    assert "Prefill pool" in page.wait_for("#pools") and page.texts("#caller") == ["Admin key"]
    assert all(url.startswith(watched.http_url + "/") and "?" not in url for url in [page.current_url, *fetches(page)])
    logs = watched.call("logs").stdout
    assert "invalid_api_key" in logs and "wrong-key" not in logs and admin_key not in logs


def test_a_chat_shows_its_route_and_its_hand_off_on_the_timeline(page, watched):
    sign_in(page, watched.endpoint.admin_key)
    ask(page, "What is the capital of France?", temperature=0, max_tokens=12)
    route = page.wait_for(".route")
    assert "Paris" in page.wait_for(".answer")
    assert route.startswith("prompt on prefill-0 → hand-off") and "→ answer on decode-0\n" in route

    page.one(".route button").send_keys(Keys.ENTER)
    page.wait_for("#selected", "finished")
    stages = [text.partition(":")[0] for text in page.texts("#selected li")]
    assert stages == ["Queue", "Prefill on prefill-0", "Hand-off on decode-0", "Decode on decode-0"]
    prefill = page.one("[data-lane=prefill-0] .prefill:not(.faint)").rect
    handoff, decode = (page.one(f"[data-lane=decode-0] .{kind}:not(.faint)").rect for kind in ("handoff", "decode"))
    assert prefill["x"] < handoff["x"] <= decode["x"] and prefill["y"] < handoff["y"] == decode["y"]
    assert "within the objective" in page.wait_for("#latency", "Objectives met by")


def test_html_in_an_answer_a_question_or_a_models_name_stays_text(page, watched):
    sign_in(page, "blue-key")
    ask(page, HTML, structured_outputs={"choice": [HTML]})
    page.wait_for(".route")
    assert page.texts(".question, .answer") == [HTML, HTML]
    assert VISION in page.texts("#pools h2")
    assert page.title == "clusterctl" and not page.texts("main :is(b, i, img, script)")


def test_an_image_can_be_added_only_where_the_model_takes_one(page, watched, tmp_path):
    picture().save(tmp_path / "picture.png")
    sign_in(page, "blue-key")
    assert page.texts("#attach") == []
    page.one("#chat-model").send_keys(Keys.DOWN)
    page.wait_for("#attach")
    (tmp_path / "broken.png").write_text("no image")
    page.one("#image-file").send_keys(str(tmp_path / "broken.png"))
    page.wait_for("#chat-error", "broken.png was not added")
    page.one("#image-file").send_keys(str(tmp_path / "picture.png"))
    page.wait_for("#attached li")
    ask(page, "What is it?", max_tokens=4)
    assert "1 image encoded on prefill-1" in page.wait_for(".route")
    assert page.one(".question img").get_property("naturalWidth") == picture().width


def test_an_api_key_sees_only_its_own(page, watched):
    with long_stream(watched, "blue-key") as (blues, _), long_stream(watched, "red-key") as (reds, _):
        sign_in(page, "red-key")
        page.wait_for("#requests", reds[5:13])
        assert "only with the admin key" in page.wait_for("#pools")
        with http_client(watched.http_url, headers={"authorization": "Bearer red-key"}) as http:
            state = http.get("/console/state").text
    assert json.loads(state)["cluster"] is None
    assert reds[5:] in state and blues[5:] not in state and '"blue"' not in state and "zebra" not in state
    assert page.wait_for("#usage tbody").startswith("red")


def test_a_narrow_dark_window_needs_no_scrolling_sideways_and_a_keyboard_reaches_a_request(page, watched):
    with long_stream(watched, "red-key"):
        sign_in(page, watched.endpoint.admin_key)
        light = page.one("body").value_of_css_property("background-color")
        page.set_view(360, 700, "dark")
        assert page.one("body").value_of_css_property("background-color") != light
        for _ in range(12):
            if not page.switch_to.active_element.get_attribute("data-request"):
                ActionChains(page).send_keys(Keys.TAB).perform()
        focused = page.switch_to.active_element
        focused.send_keys(Keys.SPACE)
        shown = page.wait_for("#selected", "running")
        wait_until(lambda: page.texts("#selected") != [shown])
        focused.send_keys(Keys.SPACE)
    with http_client(watched.http_url, headers={"authorization": "Bearer blue-key"}) as http:
        newest = http.post("/v1/completions", json={"prompt": [[5]] * 70, "max_tokens": 1}).json()["id"]
    page.wait_for("#requests", newest[5:13])
    assert page.switch_to.active_element == focused
    assert page.execute_script("return document.documentElement.scrollWidth") <= 360


def test_a_page_that_is_out_of_view_asks_for_nothing(page, watched):
    sign_in(page, "red-key")
    script = """
        const [isHidden, done] = arguments, original = (window.plainFetch ??= window.fetch);
        let calls = 0;
        window.fetch = (...given) => (calls++, original(...given));
        Object.defineProperty(document, "hidden", { value: isHidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
        setTimeout(() => done(calls), isHidden ? 2500 : 0);
    """
    assert [page.execute_async_script(script, is_hidden) for is_hidden in (True, False)] == [0, 1]


def test_requests_are_listed_and_cancelled_whichever_frontend_has_them(watched, tmp_path):
    with (
        long_stream(watched, "blue-key") as (first, first_end),
        long_stream(watched, "red-key") as (second, second_end),
        long_stream(watched, "red-key") as (third, third_end),
    ):
        listed = json.loads(watched.call("requests", "--json").stdout)
        assert [(f"cmpl-{each['id']}", each["tenant"], each["model"], each["state"]) for each in listed] == [
            (first, "blue", "chat", "running"),
            (second, "red", "chat", "running"),
            (third, "red", "chat", "running"),
        ]
        table = watched.call("requests").stdout
        assert table.count("running (decode)  prefill-0 -> decode-0") == 3 and "zebra" not in table + json.dumps(listed)

        assert watched.call("cancel", first).stdout == f"cancelled {first[5:]}\n"
        assert first_end.result()["error"]["code"] == "cancelled"
        assert "no request" in watched.call("cancel", first, check=False).stderr
        assert len(watched.requests()) == 2
        assert sorted(watched.call("cancel", "--tenant", "red").stdout.split()[1::2]) == sorted([second[5:], third[5:]])
        assert {each.result()["error"]["code"] for each in (second_end, third_end)} == {"cancelled"}
    wait_until(lambda: not any(worker["blocks_held"] for worker in watched.status()["workers"]))
    assert "cancelled by an operator" in watched.call("logs", "--request", first[5:13]).stdout
    assert "on prefill-0, handoff" in run_examples("docs/monitoring.md", tmp_path, env=watched.env)


def test_a_frontend_that_is_stopped_does_not_hang_the_list(watched):
    with watched._admin() as admin:
        frontends = [psutil.Process(each["pid"]) for each in admin.status()["frontends"]]  # This opens its connection.
        ours = {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_ESTABLISHED}
        [other] = [each for each in frontends if not any(link.raddr in ours for link in each.net_connections())]
        other.suspend()
        try:
            assert admin.requests()["silent_frontends"] == 1
        finally:
            other.resume()
        assert admin.requests()["silent_frontends"] == 0


def test_a_workers_death_shows_on_the_page_and_in_one_connected_trace(page, watched, receiver):
    sign_in(page, watched.endpoint.admin_key)
    trace_id, clients_span = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    pid = worker_of(watched, "decode-0")["pids"][0]
    with long_stream(watched, "blue-key", {"traceparent": f"00-{trace_id}-{clients_span}-01"}, 200) as (_, end):
        os.kill(pid, signal.SIGKILL)
        [choice] = end.result()["choices"]
    assert (choice["finish_reason"], choice["route"]["events"][0]["kind"]) == ("length", "migration")
    heir = choice["route"]["decode_worker"]

    page.wait_for(f"[data-lane={heir}] .migration")
    assert "Last error" in page.wait_for(".pool.decode", "1 restart")

    root, stages = receiver.trace(trace_id)
    assert (root.name, root.parent_id, root.is_error) == ("text_completion chat", clients_span, False)
    assert [(span.name, span.attributes.get("clusterctl.worker")) for span in stages] == [
        ("prepare", None),
        ("queue", None),
        ("prefill", "prefill-0"),
        ("handoff", "decode-0"),
        ("decode", "decode-0"),
        ("migration", heir),
        ("decode", heir),
    ]
    assert {span.parent_id for span in stages} == {root.span_id}
    times = [root.start_ns, *(time for span in stages for time in (span.start_ns, span.end_ns)), root.end_ns]
    assert times == sorted(times)
    assert stages[5].attributes["clusterctl.cause"].startswith("decode-0: ")
    assert root.attributes["gen_ai.usage.output_tokens"] == 200
    assert {span.resource["service.name"] for span in receiver.spans} == {"clusterctl"}  # and none of Ray's
    assert receiver.paths == {"/v1/traces"} and b"zebra" not in receiver.received


def test_the_page_says_when_the_cluster_is_gone(page, watched):
    sign_in(page, watched.endpoint.admin_key)
    watched.stop()
    page.wait_for("#connection", "Disconnected")
    assert "What you see is from" in page.wait_for("#problem")
    ask(page, "Hello?")
    page.wait_for(".turn .error", "connection to the cluster broke")
    assert page.one("#prompt").get_property("value") == "Hello?"
