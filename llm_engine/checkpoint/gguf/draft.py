"""The description of a GGUF model while it is made: first a Llama's, which each departure then corrects."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llm_engine.checkpoint.gguf.metadata import Metadata, Size
from llm_engine.checkpoint.gguf.model import Share, Tiling

SLIDING, FULL, RECURRENT = "sliding_attention", "full_attention", "linear_attention"
KV_HEADS, MLP_SIZE = "attention.head_count_kv", "feed_forward_length"


class Weight(NamedTuple):
    """A tensor that the file calls `stored_name`, and Transformers calls `name`. Both lack the final `suffix`."""

    stored_name: str
    name: str
    shape: tuple[int, ...]
    interleaved: bool = False
    tiling: Tiling | None = None
    suffix: str = ".weight"
    stacked: int = 0  # The file has so many experts or heads of this shape, numbered in the "{}" of the name.
    stored_shape: tuple[int, ...] | None = None  # if the file has the same values in another shape
    share: Share | None = None


def parameter(stored_name: str, name: str, *shape: int, tiling: Tiling | None = None) -> Weight:
    """Return a small tensor whose two names are whole."""
    return Weight(stored_name, name, shape, tiling=tiling, suffix="")


@dataclass
class Draft:
    """What a model's config.json would hold, and the weights that must go with that."""

    hparams: Metadata
    tensors: Collection[str]  # the names of those in the file
    layers: list[list[Weight]]  # each named without its block
    outer: list[Weight] = field(default_factory=list)  # the weights of no layer
    settings: dict[str, Any] = field(default_factory=dict)
    unfollowed: dict[str, str] = field(default_factory=dict)
    """What the file has and a Llama has not, by the key that says so. It is refused unless a departure follows it."""
    ignored: list[str] = field(default_factory=list)
    """The beginnings of the names of tensors that the model does not need."""

    @property
    def hidden_size(self) -> int:
        return self.settings["hidden_size"]

    @property
    def rope(self) -> dict[str, Any]:
        return self.settings["rope_parameters"]

    @property
    def all_layers(self) -> range:
        return range(len(self.layers))

    def has(self, stored_name: str) -> bool:
        """Tell whether any layer has a tensor of this whole name."""
        return any(f"blk.{index}.{stored_name}" in self.tensors for index in self.all_layers)

    def follow(self, key: str, kind: Any, *default: Any) -> Any:
        """Return a setting that a Llama does not have, which the caller must put into effect."""
        self.unfollowed.pop(key, None)
        return self.hparams.get(key, kind, *default)

    def for_each_layer(self, key: str, kind: Any, *default: Any) -> list[Any]:
        """Follow a setting that the file gives once for all layers, or as a list."""
        value, layers = self.follow(key, kind | list[kind], *default), len(self.layers)
        if not isinstance(value, list):
            return [value] * layers
        if len(value) not in (layers, self.hparams.get("block_count", int)):
            raise self.hparams.damaged(f"its {key} and its tensors are not those of {layers:,} layers")
        return value[:layers]

    def layers_without(self, key: str) -> list[int]:
        """Follow a size that is 0 in some layers and the same in all others, and return the former."""
        sizes = self.for_each_layer(key, Size)
        if len(set(sizes) - {0}) > 1:
            raise self.hparams.unsupported(f"layers that differ in their {key}")
        return [index for index, size in enumerate(sizes) if not size]

    def add(self, weights: Collection[Weight], layers: Iterable[int] | None = None) -> None:
        """Give these weights to some layers, or to all."""
        for index in self.all_layers if layers is None else layers:
            self.layers[index] += weights

    def replace(self, module: str, weights: Collection[Weight], layers: Iterable[int] | None = None) -> None:
        """Put these weights in the place of a module of some layers, or of all. `module` is how its names begin."""
        for index in self.all_layers if layers is None else layers:
            self.layers[index] = [each for each in self.layers[index] if not each.name.startswith(module)]
            self.layers[index] += weights

    def change(self, current_name: str, **changes: Any) -> None:
        """Set these fields of the weights whose stored name is `current_name`."""
        self._map(lambda weight: weight._replace(**changes) if weight.stored_name == current_name else weight)

    def rename(self, **words: str) -> None:
        """Replace words, which lie between dots, in the names that Transformers gives the layers' weights."""

        def renamed(weight: Weight) -> Weight:
            return weight._replace(name=".".join(words.get(word, word) for word in weight.name.split(".")))

        self.layers = [list(map(renamed, weights)) for weights in self.layers]

    def _map(self, change: Callable[[Weight], Weight]) -> None:
        self.outer = list(map(change, self.outer))
        self.layers = [list(map(change, weights)) for weights in self.layers]


Departure = Callable[[Draft], None]
