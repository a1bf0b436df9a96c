"""These constants define `swiglu_oai`, gpt-oss's activation, which is `gate * sigmoid(alpha * gate) * (up + 1)`."""

SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0
"""The gate is first clamped to this from above, and the up from both sides."""
