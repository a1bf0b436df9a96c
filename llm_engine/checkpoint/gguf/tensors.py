"""Find each weight of a draft among the file's tensors, and check that none is missing, misshapen or left over."""

from collections.abc import Iterator
from reprlib import repr as short_repr

from llm_engine.checkpoint.gguf.draft import Draft, Weight
from llm_engine.checkpoint.gguf.header import TensorInfo
from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.model import StoredTensor
from llm_engine.checkpoint.tensors import FLOAT_DTYPES
from llm_engine.spec.formats import GROUP

# A file may have one of these tensors in place of those that it lists, whose rows then follow each other.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_MAY_HAVE_BIAS = ("_proj", ".router", "mamba.conv1d", "mixer.conv1d", "conv.conv")


class FileTensors:
    """The tensors of all the parts of a model."""

    def __init__(self, metadata: Metadata, parts: list[dict[str, TensorInfo]]) -> None:
        self._metadata = metadata
        self._places = {name: (part, info) for part, tensors in enumerate(parts) for name, info in tensors.items()}
        self._used: set[str] = set()
        self.names = self._places.keys()
        if len(self.names) != sum(map(len, parts)):
            raise metadata.damaged("two of its parts hold the same tensor")

    def find(self, name: str) -> TensorInfo:
        if name not in self._places:
            raise self._metadata.damaged(f"it has no tensor {name}")
        return self._places[name][1]

    def locate(self, draft: Draft) -> dict[str, StoredTensor]:
        """Return where each weight lies, by its name in Transformers. Raise `StartError` unless all fit."""
        located = dict(self._locate(draft.outer, "", ""))
        for index, weights in enumerate(draft.layers):
            located.update(self._locate(weights, f"blk.{index}.", f"layers.{index}."))
        ignored = tuple(draft.ignored)
        if unused := [name for name in self.names - self._used if not name.startswith(ignored)]:
            extra = f"the tensor {short_repr(min(unused))} beside those that its settings call for"
            raise self._metadata.unsupported(extra)
        return located

    def _locate(self, weights: list[Weight], block: str, layer: str) -> Iterator[tuple[str, StoredTensor]]:
        biases = [_bias(weight) for weight in weights if weight.name.endswith(_MAY_HAVE_BIAS)]
        runs = self._runs(weights, block)
        runs += [(name, run) for name, run in self._runs(biases, block) if name in self.names]
        # Gemma 4 reads the scales of its experts' outputs as weights of their own.
        self._used.update(name for name, _ in runs)
        for stored_name, run in runs:
            for name, stored in self._cut(stored_name, run):
                yield layer + name, stored

    def _runs(self, weights: list[Weight], block: str) -> list[tuple[str, list[Weight]]]:
        """Return the names of the stored tensors that hold these weights, each with the weights that it holds."""
        runs = []
        for fused, members in _FUSED.items():
            run = [weight for member in members for weight in weights if weight.stored_name == member]
            if len(run) == len(members) and (name := block + fused + run[0].suffix) in self.names:
                runs.append((name, run))
                weights = [weight for weight in weights if weight not in run]
        return runs + [(block + weight.stored_name + weight.suffix, [weight]) for weight in weights]

    def _cut(self, stored_name: str, run: list[Weight]) -> Iterator[tuple[str, StoredTensor]]:
        """Yield the weights that lie one after another in a tensor. In a stack, each expert has all of them in turn."""
        first = run[0]
        rows = [weight.share.stored_rows(weight.shape[0]) if weight.share else weight.shape[0] for weight in run]
        shape = first.stored_shape or (sum(rows), *first.shape[1:])
        whole = self._take(stored_name, (first.stacked, *shape) if first.stacked else shape)
        for weight in run:
            self._check_type(stored_name, whole.type, weight)
        count = first.stacked or 1
        start, row_bytes = whole.start, (whole.end - whole.start) // (count * sum(rows))
        for number, scale_at in enumerate(self._scales(stored_name, whole.type, count)):
            for weight, own_rows in zip(run, rows, strict=True):
                end = start + own_rows * row_bytes
                order = weight.interleaved, weight.tiling, weight.share
                stored = StoredTensor(whole.part, whole.type, weight.shape, start, end, *order, scale_at)
                yield weight.name.format(number) + weight.suffix, stored
                start = end

    def _scales(self, stored_name: str, type_name: str, count: int) -> list[tuple[int, int] | None]:
        """Return where the scale of each of a tensor's matrices lies. Only NVFP4 has one, unless all would be 1."""
        module = stored_name.removesuffix(".weight")
        if type_name != "NVFP4":
            return [None] * count
        self._used.add(f"{module}.input_scale")  # We quantise activations in our own way.
        if (name := f"{module}.scale") not in self.names or name in self._used:
            return [None] * count
        scales = self._take(name, (count,))
        if scales.type != "F32":
            raise self._metadata.unsupported(f"the vector {name} in the type {scales.type}")
        return [(scales.part, offset) for offset in range(scales.start, scales.end, 4)]

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        info = self.find(name)
        if _squeezed(shape) != _squeezed(info.shape):
            raise self._metadata.damaged(
                f"{name} has the shape {list(info.shape)}, but its settings give {list(shape)}"
            )
        self._used.add(name)
        return StoredTensor(self._places[name][0], info.type, shape, info.start, info.end)

    def _check_type(self, stored_name: str, type_name: str, weight: Weight) -> None:
        if type_name in FLOAT_DTYPES:
            return
        if weight.tiling and weight.tiling.axis and weight.tiling.size % GROUP:
            raise self._metadata.unsupported(f"quantised value heads of the size {weight.tiling.size:,}")
        if len(weight.shape) != 2 or weight.shape[1] == 1:
            raise self._metadata.unsupported(f"the vector {stored_name} in the type {type_name}")


def _bias(weight: Weight) -> Weight:
    return weight._replace(shape=weight.shape[:1], suffix=".bias", stored_shape=None)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Writers differ in the dimensions of one that they keep."""
    return [size for size in shape if size != 1]
