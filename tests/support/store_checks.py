"""What the tests of a cluster's stores ask again and again."""

import itertools

from tests.support.local_cluster import random_prompt, wait_until
from tests.support.reference import greedy

_seeds = itertools.count(1000)


def new_prompt(length):
    return random_prompt(length, next(_seeds))


def ask(cluster, prompt, max_tokens=4, **options):
    """The reply, once the cluster is at rest. Its tokens must be those of Transformers."""
    reply = cluster.generate(prompt, max_tokens, **options)
    assert reply.token_ids == greedy(cluster.config.folder, prompt, max_tokens)
    cluster.wait_until_at_rest()
    return reply


def wait_for_state(cluster, state, tier=0):
    wait_until(lambda: cluster.status().stores[tier].state == state)


def assert_healthy(cluster):
    """Hand-offs and hits both work again."""
    wait_for_state(cluster, "ready")
    prompt = new_prompt(150)
    route = ask(cluster, prompt).route
    assert (route.transferred_tokens, route.recomputed_tokens) == (150, 0)
    cluster.forget_on_workers()
    route = ask(cluster, prompt).route
    assert (route.cached_tokens, route.recomputed_tokens) == (128, 0)
    assert cluster.router.degraded == []
