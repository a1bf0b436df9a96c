"""Turn an image file into its embeddings. The tower, and torch with it, is loaded at its first use."""

from collections import OrderedDict
from concurrent.futures import CancelledError
from functools import cached_property
from threading import Event
from typing import TYPE_CHECKING

from llm_engine.config import EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.images import PromptImage

if TYPE_CHECKING:
    from llm_engine.vision.tower import VisionTower

CACHE_BYTES = 256 << 20


class ImageEncoder:
    """One thread uses it at a time."""

    def __init__(self, config: EngineConfig, cores: CoreShare) -> None:
        self._config, self.cores = config, cores

    @cached_property
    def tower(self) -> "VisionTower":
        from llm_engine.vision.tower import VisionTower

        return VisionTower(self._config)

    def embeddings(self, image: PromptImage, file: bytes, cancelled: Event | None = None) -> bytes:
        """Return the embeddings as `Vision` describes them. Raise RequestError, or CancelledError once `cancelled`."""
        from llm_engine.vision.files import open_image

        def threads() -> int:
            if cancelled and cancelled.is_set():
                raise CancelledError
            return self.cores.share()

        assert self._config.vision
        data = self.tower.encode(open_image(file), threads)
        assert len(data) == self._config.vision.embedding_bytes(image), "the frontend read another size from the file"
        return data

    def close(self) -> None:
        if "tower" in vars(self):
            self.tower.close()


class CachingImageEncoder(ImageEncoder):
    """An encoder that keeps its latest results, for an engine without a store. A hit may end within an image."""

    def __init__(self, config: EngineConfig, cores: CoreShare) -> None:
        super().__init__(config, cores)
        self._recent: OrderedDict[bytes, bytes] = OrderedDict()

    def embeddings(self, image: PromptImage, file: bytes, cancelled: Event | None = None) -> bytes:
        data = self._recent.pop(image.digest, None) or super().embeddings(image, file, cancelled)
        while self._recent and len(data) + sum(map(len, self._recent.values())) > CACHE_BYTES:
            self._recent.popitem(last=False)
        self._recent[image.digest] = data
        return data

    def clear(self) -> None:
        self._recent.clear()
