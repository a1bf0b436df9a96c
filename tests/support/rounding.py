"""The independent answer for a quantised engine: Transformers, with the same weights and the same roundings."""

import re
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, DynamicCache

from llm_engine.backends.cpu.host import instructions_for
from llm_engine.cache.layout import hadamard_size
from llm_engine.checkpoint.safetensors.tensor_names import usual_embedding
from llm_engine.checkpoint.weights import open_weights
from llm_engine.layers.parts import Matrix
from tests.support.activations import rounded_activations, to_8_bits
from tests.support.weight_formats import dequantize

TOLERANCE = 2e-4  # of a logprob, as for float32 weights
_NEAR_TIE = 3e-4  # The errors of float32 can carry a value this far, on the scale of its 8-bit code.
_MOST_FLIPS = 12  # A sequence of these tests has a few at most.
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj")


class _Attempt(NamedTuple):
    wrong_tokens: int  # from the first that differs to the end
    first_error: float
    largest_error: float
    flipped: list[float]
    near_ties: set[float]


class RoundedModel(TorchFunctionMode):
    """This runs the float checkpoint in `folder` as the engine of `config` rounds it.

    Weights that the engine has quantised itself are taken over from it, if they are near the checkpoint's.
    """

    def __init__(self, config, folder=None, adapter=None):
        super().__init__()
        options = {"dtype": "float32", "attn_implementation": "eager", "experts_implementation": "eager"}
        self.model = AutoModelForCausalLM.from_pretrained(folder or config.folder, **options).requires_grad_(False)
        self._config, self._flipped, self._near_ties = config, [], set()
        self._matrices = {}  # by the address of the parameter's storage
        unmatched = set(config.weight_formats)
        for parameter, name, values in self._quantized_parts():
            unmatched.discard(name)
            matrix = open_weights(config).matrix(Matrix(name, *map(range, config.graph.shapes()[name])))
            self._matrices[parameter.untyped_storage().data_ptr()] = matrix
            if config.quantizer_version:
                held = torch.from_numpy(dequantize(matrix))
                assert 0 < (held - values).norm() < {"int8": 0.01, "int4": 0.12}[config.quantization] * values.norm()
                values.copy_(held)
        assert not unmatched
        if adapter:
            from peft import PeftModel

            self.model = PeftModel.from_pretrained(self.model, adapter)

    def logprobs(self, token_ids):
        """[len(token_ids), vocab]: row i is the distribution of the token after `token_ids[i]`."""
        cache = _RoundedCache(self._to_integers) if self._config.layout.int8 else None
        return self.model(torch.tensor([token_ids]), cache=cache).logits[0].log_softmax(-1).numpy()

    def error(self, ours, compute):
        """Return the largest difference of `ours` from what `compute` gives with the roundings. A row is a token.

        A value that lies all but halfway between two codes may round either way, which shows in all later tokens.
        So such values are rounded the other way, one by one, for as long as that comes closer to `ours`.
        """

        def attempt(flipped):
            self._flipped, self._near_ties = flipped, set()
            with self:
                errors = np.abs(compute() - ours).reshape(len(ours), -1).max(axis=1)
            wrong = errors[np.logical_or.accumulate(~(errors < TOLERANCE))]
            return _Attempt(len(wrong), wrong[:1].sum(), errors.max(), flipped, self._near_ties)

        best = attempt([])
        while best.wrong_tokens and len(best.flipped) < _MOST_FLIPS:
            closest = min((attempt([*best.flipped, each]) for each in best.near_ties), default=best)
            if not closest[:2] < best[:2]:
                break
            best = closest
        return best.largest_error

    def sequences_error(self, ours, sequences):
        """Return the error of `ours`, which has all logprobs for the tokens of one sequence after another."""
        parts = np.split(ours, np.cumsum([len(each) for each in sequences[:-1]]))
        return max(self.error(own, partial(self.logprobs, each)) for own, each in zip(parts, sequences, strict=True))

    def reply_error(self, prompt, reply):
        """Return the error of a reply that has the logprobs of its prompt and of its tokens."""
        token_ids = prompt + reply.token_ids
        ours = np.array([token.logprob for token in [*reply.prompt_logprobs, *reply.tokens[0]]])
        return self.error(ours, lambda: self.logprobs(token_ids[:-1])[np.arange(len(ours)), token_ids[1:]])

    def __torch_function__(self, function, types, args=(), kwargs=None):
        """On the tuned path, a product with a quantised weight rounds its input."""
        is_product = function in (functional.linear, torch.Tensor.matmul) and self._config.path == "tuned"
        if is_product and (matrix := self._matrices.get(args[1].untyped_storage().data_ptr())):
            x, isa = args[0], instructions_for(self._config.arithmetic)
            rounded = rounded_activations(x.flatten(0, -2).numpy(), isa, matrix, self._to_integers)
            args = torch.from_numpy(rounded).float().view(x.shape), *args[1:]
        return function(*args, **kwargs or {})

    def _to_integers(self, values):
        nearest = np.rint(values)
        self._near_ties.update(values[np.abs(values - nearest) > 0.5 - _NEAR_TIE].tolist())
        return np.where(np.isin(values, self._flipped), nearest + np.sign(values - nearest), nearest)

    def _quantized_parts(self):
        """Yield each parameter with the name and the values of each of the engine's quantised matrices in it."""
        for stored, parameter in self.model.named_parameters():
            name = usual_embedding(stored).removeprefix("model.").removesuffix(".weight")
            parts = {name: parameter}
            if fused := _FUSED_EXPERTS.fullmatch(name):
                kinds = fused[2].split("_")
                parts = {
                    f"{fused[1]}.{expert}.{kind}_proj": values
                    for expert, own in enumerate(parameter)
                    for kind, values in zip(kinds, own.chunk(len(kinds)), strict=True)
                }
            yield from ((parameter, *part) for part in parts.items() if part[0] in self._config.weight_formats)


class _RoundedCache(DynamicCache):
    """This cache rounds each head's value to 8 bits, and its key too, between two Hadamard transforms."""

    def __init__(self, to_integers):
        super().__init__()
        self._to_integers = to_integers

    def update(self, keys, values, *arguments, **options):
        size = hadamard_size(keys.shape[-1])
        block = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1)) / size**0.5
        hadamard = torch.from_numpy(np.kron(np.eye(keys.shape[-1] // size), block)).float()
        return super().update(self._round(keys @ hadamard) @ hadamard, self._round(values), *arguments, **options)

    def _round(self, heads):
        largest = heads.abs().amax(-1, keepdim=True).numpy()
        return torch.from_numpy(to_8_bits(heads.numpy(), largest, self._to_integers)).float()
