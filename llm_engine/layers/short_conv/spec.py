"""A short convolution mixes each token with the few before it, channel by channel, between two gates.

    B, C, x = projection(input);  output = out(C * conv(B * x))

Its state is the last inputs of the convolution. A rank has the channels that go with its KV heads.
"""

from functools import cached_property

from llm_engine.cache.spec import State, StateTensor
from llm_engine.layers.operation import Operation, Terms
from llm_engine.layers.parts import Linear, Parameter, Weight, channels_of


class ShortConv(Operation, frozen=True):
    title = "short convolutions"

    kv_heads: int
    size: int  # the tokens that the convolution spans
    has_bias: bool = False

    @property
    def head_channels(self) -> int:
        """The channels that go with one KV head."""
        return self.hidden_size // self.kv_heads

    @property
    def channels(self) -> range:
        return channels_of(self.shard.heads(self.kv_heads), self.head_channels)

    @cached_property
    def projection(self) -> Linear:
        """It gives B, C and x, one after another."""
        parts = (channels_of(self.channels, 1, part * self.hidden_size) for part in range(3))
        return Linear(tuple(self._input_matrix("conv.in_proj", rows) for rows in parts))

    @cached_property
    def taps(self) -> Parameter:
        """[channels, size], with the oldest token's first."""
        return self._parameter("conv.conv.weight", (self.hidden_size, 1, self.size), self.channels)

    @cached_property
    def bias(self) -> Parameter | None:
        return self._parameter("conv.conv.bias", (self.hidden_size,), self.channels) if self.has_bias else None

    @cached_property
    def out(self) -> Linear:
        return self._output_linear("conv.out_proj", self.channels)

    @property
    def weights(self) -> tuple[Weight | None, ...]:
        return self.projection, self.taps, self.bias, self.out

    @property
    def cache(self) -> State:
        return State(self.kv_heads, (StateTensor("inputs", (self.size - 1, self.head_channels)),))

    @property
    def terms(self) -> Terms:
        return {"short_conv_layers": [self.layer], "state": {"short_conv_size": self.size, "has_bias": self.has_bias}}
