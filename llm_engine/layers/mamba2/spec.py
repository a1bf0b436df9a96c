"""A Mamba-2 layer mixes tokens through recurrent state, as in Granite 4.0 and Nemotron-H.

One projection gives a gate, x, B, C and a time step. x, B and C pass a short causal convolution and SiLU. Each head has
its own x and step, shares B and C with its group, and keeps a matrix S, which every token changes and reads:

    S = exp(-rate * step) * S + B x (step * x);  output = C . S + skip * x

The output is multiplied by the SiLU of the gate, and then normed over all the heads of a group.

A rank has the heads that go with its KV heads, and so does a chunk of the state. A lone group is therefore cut into one
section for each KV head, and each section convolves B and C for itself. Any other group is one section.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llm_engine.cache.spec import State, StateTensor
from llm_engine.layers.operation import Operation, Terms, unless
from llm_engine.layers.parts import Linear, Parameter, Weight, channels_of


@dataclass(frozen=True)
class Section:
    """The heads that are in one group and go with one KV head."""

    heads: int
    head_dim: int
    state_size: int  # the channels of B, and those of C
    conv_size: int
    per_kv_head: int  # how many sections go with one KV head

    @property
    def head_channels(self) -> int:
        """The channels of all its heads."""
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The channels of its convolution: x, B and C."""
        return self.head_channels + 2 * self.state_size

    @property
    def strip_size(self) -> int:
        """A matrix is stored in strips of this many of its head's channels."""
        return math.gcd(self.head_dim, 32)


class StepLimits(NamedTuple):
    """The time step is clamped to these."""

    least: float = 0.0
    greatest: float | None = None


class Mamba2(Operation, frozen=True):
    title = "Mamba-2 layers"

    kv_heads: int
    heads: int
    groups: int  # one, or a multiple of the KV heads
    head_dim: int
    state_size: int
    conv_size: int
    has_conv_bias: bool
    step_limits: StepLimits
    module: str

    @cached_property
    def section(self) -> Section:
        count = max(self.groups, self.kv_heads)
        return Section(self.heads // count, self.head_dim, self.state_size, self.conv_size, count // self.kv_heads)

    @property
    def own_heads(self) -> range:
        return self.shard.heads(self.heads)

    @property
    def own_groups(self) -> range:
        return self.shard.heads(self.groups)

    @property
    def own_channels(self) -> range:
        return channels_of(self.own_heads, self.head_dim)

    @property
    def own_sections(self) -> int:
        return len(self.own_heads) // self.section.heads

    @property
    def ranks_per_group(self) -> int:
        """Over how many ranks the norm reaches."""
        return self.shard.degree if self.groups == 1 else 1

    @property
    def _all_channels(self) -> int:
        return self.heads * self.head_dim

    @property
    def _all_conv_channels(self) -> int:
        return self._all_channels + 2 * self.groups * self.state_size

    @property
    def conv_rows(self) -> tuple[range, ...]:
        """This rank's channels of x, of B and of C, among all those of the convolution."""
        first_b = self._all_channels
        first_c = first_b + self.groups * self.state_size
        b_and_c = (channels_of(self.own_groups, self.state_size, first) for first in (first_b, first_c))
        return self.own_channels, *b_and_c

    @property
    def conv_channels(self) -> int:
        return sum(map(len, self.conv_rows))

    @cached_property
    def projection(self) -> Linear:
        """It gives the gate, the inputs of the convolution, and the time steps."""
        first_step = self._all_channels + self._all_conv_channels
        rows = [range(first_step + self.heads)]
        if self.shard.degree > 1:
            conv_rows = (channels_of(own, 1, self._all_channels) for own in self.conv_rows)
            rows = [self.own_channels, *conv_rows, channels_of(self.own_heads, 1, first_step)]
        return Linear(tuple(self._input_matrix(f"{self.module}.in_proj", own) for own in rows))

    @cached_property
    def taps(self) -> Parameter:
        """[channels, conv_size], with the oldest token's first."""
        shape = self._all_conv_channels, 1, self.conv_size
        return self._parameter(f"{self.module}.conv1d.weight", shape, *self.conv_rows)

    @cached_property
    def conv_bias(self) -> Parameter | None:
        bias = self._parameter(f"{self.module}.conv1d.bias", (self._all_conv_channels,), *self.conv_rows)
        return bias if self.has_conv_bias else None

    @cached_property
    def step_bias(self) -> Parameter:
        """A head's time step is the softplus of its column plus this."""
        return self._of_heads("dt_bias")

    @cached_property
    def log_rate(self) -> Parameter:
        return self._of_heads("A_log")

    @cached_property
    def skip(self) -> Parameter:
        return self._of_heads("D")

    def _of_heads(self, name: str) -> Parameter:
        return self._parameter(f"{self.module}.{name}", (self.heads,), self.own_heads)

    @cached_property
    def norm(self) -> Parameter:
        return self._parameter(f"{self.module}.norm.weight", (self._all_channels,), self.own_channels)

    @cached_property
    def out(self) -> Linear:
        return self._output_linear(f"{self.module}.out_proj", self.own_channels)

    @property
    def weights(self) -> tuple[Weight | None, ...]:
        return self.projection, self.taps, self.conv_bias, self.step_bias, self.log_rate, self.skip, self.norm, self.out

    @property
    def cache(self) -> State:
        """The last inputs of each section's convolution, oldest first, and each head's matrix."""
        section, strip_size = self.section, self.section.strip_size
        inputs = section.per_kv_head, self.conv_size - 1, section.channels
        matrices = self.heads // self.kv_heads, self.head_dim // strip_size, self.state_size, strip_size
        return State(self.kv_heads, (StateTensor("inputs", inputs), StateTensor("matrices", matrices)))

    @property
    def terms(self) -> Terms:
        state = {
            "kv_heads": self.kv_heads,
            "mamba_heads": self.heads,
            "mamba_groups": self.groups,
            "mamba_head_dim": self.head_dim,
            "state_size": self.state_size,
            "conv_size": self.conv_size,
            "has_conv_bias": self.has_conv_bias,
            "step_limits": unless(StepLimits(), self.step_limits),
        }
        return {"mamba_layers": [self.layer], "state": state}
