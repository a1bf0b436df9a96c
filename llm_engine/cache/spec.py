"""This is the shape of recurrent state: what the gated delta layers of a sequence keep in place of keys and values.

State is float32 whatever the engine's dtype, since its rounding errors would add up from token to token. It is divided
among the KV heads, so that ranks and chunks split it as they split KV. One layer's share for one KV head holds, in
this order:

- the convolution's last inputs, [key heads, conv_size - 1 (oldest first), channels (query, key, values)];
- the matrices of the delta rule, [value heads, strips, key_dim, strip_size], where a strip is some value channels.
"""

import math
from dataclasses import dataclass

FLOAT_BYTES = 4
SNAPSHOT_TOKENS = 512


@dataclass(frozen=True)
class StateShape:
    """Heads are counted for each KV head. The fields are hashed into every KV key, so their names must stay."""

    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    snapshot_tokens: int = SNAPSHOT_TOKENS  # the grid on which state is cached; a whole number of chunks and blocks

    @property
    def values_per_key(self) -> int:
        """This many value heads share one key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The convolution has this many channels for each key head."""
        return 2 * self.key_dim + self.values_per_key * self.value_dim

    @property
    def strip_size(self) -> int:
        return math.gcd(self.value_dim, 32)

    @property
    def conv_floats(self) -> int:
        return self.key_heads * (self.conv_size - 1) * self.channels

    @property
    def layer_floats(self) -> int:
        return self.conv_floats + self.value_heads * self.key_dim * self.value_dim

    @property
    def head_bytes(self) -> int:
        """Return the size of one KV head's share of all the layers."""
        return self.layers * self.layer_floats * FLOAT_BYTES
