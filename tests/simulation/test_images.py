"""The promises hold for requests with images, and each image is encoded once, away from the streams."""

import asyncio
from collections import Counter
from dataclasses import replace

from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.errors import RequestError
from llm_engine.spec.images import PromptImage
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from node_runtime.images import WorkerImages
from tests.simulation.world import World, run
from tests.support.fake_model import IMAGE_TOKEN, fake_embeddings, fake_vision

COLUMNS = 4
MAX_TOKENS = 6 * COLUMNS


class FakeEncoder:
    def __init__(self, world, name):
        self._world, self._name, self.cores = world, name, CoreShare(1)

    def embeddings(self, image, file, cancelled):
        assert file == image.digest
        self._world.on_encode(self._name, file)
        self._world.encoded.append((self._name, file))
        self._world.loop.extra_s += 0.2
        return fake_embeddings(image).tobytes()

    def close(self):
        pass


class ImageWorld(World):
    """Three worlds in a row have plain images, images that see themselves, and positions with several axes."""

    def __init__(self, seed, **options):
        super().__init__(seed, **options)
        kind = [{}, {"bidirectional": "always"}, {"rotary_axes": (0, 1, 2)}][seed // 3 % 3]
        config = replace(self.config, vision=fake_vision(MAX_TOKENS, **kind))
        if "bidirectional" in kind:  # as the planner does
            budget = max(config.token_budget, config.max_num_seqs + MAX_TOKENS)
            length = config.layout.max_tokens(config.num_blocks, budget, config.max_model_len)
            config = replace(config, token_budget=budget, max_model_len=length)
        self.config, self.encoded, self.on_encode = config, [], lambda name, file: None

    def _images(self, name, buffers):
        return WorkerImages(FakeEncoder(self, name), buffers)

    def _request(self, number):
        """Lay images over the prompt, at the same places in most, so that other images stand behind equal words."""
        request = super()._request(number)
        prompt, images = request.prompt_token_ids.copy(), []
        for start, tokens in ((0, 8), (13, MAX_TOKENS), (60, 12), (120, 16)):
            if start + tokens < len(prompt) and self.random.random() < 0.8:
                prompt[start : start + tokens] = [IMAGE_TOKEN] * tokens
                images.append(
                    PromptImage(bytes([tokens, self.random.randrange(2)]), start, start + tokens, tokens, COLUMNS)
                )
        return replace(request, prompt_token_ids=prompt, images=tuple(images))


def question(name, digest, words=(5, 6), max_tokens=5, **fields):
    prompt = [1, 2, *[IMAGE_TOKEN] * MAX_TOKENS, *words]
    image = PromptImage(digest, 2, 2 + MAX_TOKENS, MAX_TOKENS, COLUMNS)
    return EngineRequest(name, prompt, Sampling(max_tokens, temperature=0.0), images=(image,), **fields)


def healthy(seed, scenario, **engine):
    def make(seed, **options):
        world = ImageWorld(seed, **options)
        world.config = replace(world.config, prefix_cache=True, **engine)
        world.unreachable, world.stop_points = {name: [] for name in world.names}, [None]
        world.configure(store_cache=True, disaggregate="always")
        return world

    return run(seed, scenario, make, faults=False, roomy=True)


def test_requests_with_images_end_once_with_the_right_tokens_under_faults(seeds):
    encoders = Counter()
    for seed in seeds[: max(1, len(seeds) // 2)]:
        world = run(seed, World.traffic, ImageWorld)
        assert set(world.endings) <= {"answered", "cancelled", "own deadline"}, f"seed {seed}: {world.endings}"
        assert not any(worker.node._encoding for worker in world.workers.values())
        encoders.update(name.split("-")[0] for name, _ in world.encoded)
    assert len(seeds) < 10 or encoders["prefill"] > len(seeds)


def test_an_image_is_encoded_once_for_the_whole_cluster_and_never_beside_streams(seeds):
    async def scenario(world):
        def beside_no_stream(name, _):
            assert all(sequence.is_prefill for sequence in world.workers[name].node.scheduler.running)

        world.on_encode = beside_no_stream
        traffic = asyncio.create_task(world.traffic())
        for name in [name for name in world.names if name.startswith("decode")][1:]:
            await asyncio.sleep(0.5)
            await world.drain(name)
        await traffic

    for seed in seeds[::10]:
        world = healthy(seed, scenario)
        assert set(world.endings) <= {"answered", "own deadline"}, f"seed {seed}: {world.endings}"
        if "own deadline" not in world.endings:  # The work for a request that has ended is dropped.
            assert max(Counter(file for _, file in world.encoded).values(), default=1) == 1, f"seed {seed}"
            meters = world.dispatcher.context.totals.whole()[1]
            assert (meters.images_encoded, meters.image_encode_s > 0) == (len(world.encoded), bool(world.encoded))
        assert all(name.startswith("prefill") for name, _ in world.encoded)


def test_tenants_and_salts_share_no_embeddings():
    async def scenario(world):
        for fields in ({}, {"cache_tenant": "a"}, {"cache_tenant": "b"}, {"cache_salt": "a"}):
            before = len(world.encoded)
            for words in ((5, 6), (7, 8)):
                assert await world.client(question("ask", b"cat", words, **fields)) == "answered"
            assert len(world.encoded) == before + 1

    healthy(0, scenario)


def test_a_flood_of_images_keeps_another_tenant_waiting_for_only_a_few():
    async def scenario(world):
        flood = [world.client(question(f"flood-{n}", bytes([n]), tenant="flood")) for n in range(12)]
        flooding = asyncio.gather(*flood)
        while not world.encoded:
            await asyncio.sleep(0.01)
        assert await world.client(question("light", b"cat", tenant="light")) == "answered"
        await flooding
        assert [file for _, file in world.encoded].index(b"cat") <= 4

    healthy(0, scenario, token_budget=100, max_num_seqs=16)


def test_a_request_gets_its_images_although_every_worker_is_being_drained():
    async def scenario(world):
        clients = asyncio.gather(*(world.client(question("ask", each, timeout_s=30)) for each in (b"cat", b"dog")))
        while not world.encoded:
            await asyncio.sleep(0.01)
        await asyncio.gather(*map(world.drain, [name for name in world.names if world._attached(name).remotes]))
        assert await clients == ["answered"] * 2

    def make(seed, **options):
        world = ImageWorld(seed, **options)
        world.names, world.stop_points = ["prefill-0"], [None]
        world.config = replace(world.config, token_budget=100, max_num_seqs=16)
        return world

    run(0, scenario, make, faults=False, roomy=True)


def test_embeddings_that_a_store_damages_or_cannot_take_cost_only_time():
    async def scenario(world):
        assert await world.client(question("first", b"cat")) == "answered"
        for store in world.stores.values():
            for value in store.values.values():
                value[-1] ^= 1
        assert await world.client(question("damaged", b"cat", (7, 8))) == "answered"
        assert len(world.encoded) == 2
        for store in world.stores.values():
            store.down = True
        assert await world.client(question("without a store", b"dog")) == "answered"
        assert all(name.startswith("prefill") for name, _ in world.encoded)
        for store in world.stores.values():
            store.down = False
        world.fault_rate = 1  # What the stores hold need not match their ledgers now.

    for seed in range(6):
        healthy(seed, scenario)


def test_an_image_that_cannot_be_encoded_fails_only_its_own_request():
    async def scenario(world):
        def refuse_or_die(name, file):
            if file == b"bad":
                raise RequestError("invalid_request", "the image is damaged")
            if file == b"deadly":
                world.workers[name].running.cancel()

        world.on_encode = refuse_or_die
        endings = await asyncio.gather(*(world.client(question("ask", each)) for each in (b"bad", b"deadly", b"cat")))
        assert endings == ["invalid_request", "request_kills_workers", "answered"]
        world.fault_rate = 1

    for seed in range(6):
        healthy(seed, scenario)
