import asyncio
import threading
from contextlib import closing

from llm_engine.core.image_encoder import ImageEncoder
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.images import PromptImage
from llm_engine.vision.layout import image_layout
from llm_engine.vision.threads import spread
from node_runtime.images import WorkerImages
from tests.support.image_parts import image_file, vision_config
from tests.support.vision_models import our_embeddings, picture
from worker_link import messages as m


def test_a_cancelled_encoding_stops_at_its_next_piece_and_leaves_the_tower_to_the_next_image(monkeypatch):
    config = vision_config("mistral3", dtype="float32")
    encoder, tokens = ImageEncoder(config, CoreShare(1)), image_layout(config.vision, 40, 28).tokens
    job = m.Encode(1, PromptImage(b"", 0, tokens, tokens), image_file(), [], True)
    has_begun, may_go_on, pieces, sent = threading.Event(), threading.Event(), [], []

    def piece(index):
        pieces.append(index)
        has_begun.set()
        may_go_on.wait(30)

    async def cancel_and_encode(images):
        with monkeypatch.context() as patch:
            patch.setattr(encoder.tower, "_encode", lambda *_: spread(piece, range(9)))
            encoding = asyncio.create_task(images.encode(job, sent.append))
            await asyncio.to_thread(has_begun.wait, 30)
        encoding.cancel()
        await asyncio.wait([encoding])
        may_go_on.set()
        await images.encode(job, sent.append)

    with closing(WorkerImages(encoder, [])) as images:
        asyncio.run(cancel_and_encode(images))
    assert pieces == [0]
    assert sent == [m.Published(1, []), m.Encoded(1, our_embeddings(config, picture()).tobytes())]
