"""The gated activations, and the constants of `swiglu_oai`: `gate * sigmoid(alpha * gate) * (up + 1)`."""

from typing import Literal

Activation = Literal["silu", "gelu_tanh", "swiglu_oai"]
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0
"""The gate is first clamped to this from above, and the up from both sides."""
