"""The names of the weights of a model that Transformers' own code runs. Transformers converts those of its files."""

from collections.abc import Iterator, Mapping
from copy import deepcopy

from torch import Tensor
from torch.nn import Parameter
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.spec.errors import WeightsError
from llm_engine.updates.matching import Target, UnusedNames


class ModuleNames:
    """These `WeightNames`, and their keys, are those of the module's `state_dict`."""

    def __init__(self, module: PreTrainedModel, checkpoint: Checkpoint) -> None:
        self._module = module
        keys: dict[int, str] = {}  # the first name of each tensor
        self.targets: dict[str, Target] = {}
        for name, tensor in module.state_dict(keep_vars=True).items():
            key = keys.setdefault(id(tensor), name)
            is_buffer = not isinstance(tensor, Parameter)
            is_required = not (is_buffer or name.startswith("pooler."))  # No embedding uses an encoder's own pooler.
            self.targets[name] = Target(key, tuple(tensor.shape), tensor.dtype, is_buffer, is_required)
        transforms = get_model_conversion_mapping(module)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        stored = [self._in_memory(name)[0] for name in checkpoint.tensors]
        self.unused = UnusedNames(stored, [*self.targets, module.base_model_prefix])

    def rename(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, str, Tensor]]:
        groups: dict[str, WeightConverter] = {}  # Each makes a weight of several tensors, or several of one.
        for given in sorted(tensors, key=dot_natural_key):  # Experts are stacked in the order in which they are added.
            name, pattern = self._in_memory(given)
            if pattern is None or name not in self.targets:
                yield given, name, tensors[given]
                continue
            if name not in groups:
                groups[name] = deepcopy(next(each for each in self._converters if pattern in each.source_patterns))
            groups[name].add_tensor(name, given, pattern, tensors[given])
        for first_name, group in groups.items():
            try:
                converted = group.convert(first_name, model=self._module, config=self._module.config)
            except Exception as error:  # Its operations fail in many ways.
                raise WeightsError(f"the tensors that make up {first_name} do not fit together: {error}") from error
            for name, tensor in converted.items():
                yield name, name, tensor[0] if isinstance(tensor, list) else tensor

    def _in_memory(self, name: str) -> tuple[str, str | None]:
        """Return the module's name for a tensor, and the pattern of the converter that it must pass, if any."""
        prefix = self._module.base_model_prefix
        own = rename_source_key(name, [], [], prefix, self.targets)
        if own[0] in self.targets:
            return own
        return rename_source_key(name, self._renamings, self._converters, prefix, self.targets)
