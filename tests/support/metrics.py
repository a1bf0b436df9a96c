"""Read `/metrics`, as Prometheus does and as a gateway's endpoint picker does."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.frontends import http_client


def parse(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def scrape(url, **options):
    with http_client(url) as http:
        response = http.get(url, **options)
    assert response.status_code == 200 and response.headers["content-type"].startswith("text/plain")
    return parse(response.text)


def series(samples, name, **labels):
    return [sample for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]


def total(samples, name, **labels):
    found = series(samples, name, **labels)
    assert found, name
    return sum(sample.value for sample in found)


def picked(samples, **selector):
    """What the picker learns: the first series of each gauge that its selector matches, and the latest of adapters."""
    waiting, running, kv_usage, cache = (
        series(samples, f"vllm:{name}", **selector)[0]
        for name in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "cache_config_info")
    )
    lora = max(series(samples, "vllm:lora_requests_info", **selector), key=lambda sample: sample.value)
    assert lora.value > 0
    return {
        "waiting": waiting.value,
        "running": running.value,
        "kv_usage": kv_usage.value,
        "block_size": int(cache.labels["block_size"]),
        "blocks": int(cache.labels["num_gpu_blocks"]),
        "max_lora": int(lora.labels["max_lora"]),
        "running_adapters": lora.labels["running_lora_adapters"],
        "waiting_adapters": lora.labels["waiting_lora_adapters"],
    }
