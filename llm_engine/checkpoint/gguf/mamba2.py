"""The Mamba-2 layers of the hybrid architectures."""

from typing import NamedTuple

from llm_engine.checkpoint.gguf.draft import Weight, parameter
from llm_engine.checkpoint.gguf.metadata import Count, Metadata


class Mamba2Shape(NamedTuple):
    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_size: int

    def weights(self, module: str, hidden: int) -> list[Weight]:
        """Return the weights of one layer."""
        inner = self.heads * self.head_dim
        channels = inner + 2 * self.groups * self.state_size
        return [
            Weight("ssm_in", f"{module}.in_proj", (inner + channels + self.heads, hidden)),
            Weight("ssm_conv1d", f"{module}.conv1d", (channels, 1, self.conv_size)),
            parameter("ssm_dt.bias", f"{module}.dt_bias", self.heads),
            parameter("ssm_a", f"{module}.A_log", self.heads),
            parameter("ssm_d", f"{module}.D", self.heads),
            Weight("ssm_norm", f"{module}.norm", (inner,), stored_shape=(self.groups, inner // self.groups)),
            Weight("ssm_out", f"{module}.out_proj", (hidden, inner)),
        ]


def read_shape(hparams: Metadata) -> Mamba2Shape:
    """Return the sizes of the layers. A file gives their heads under the key of Mamba-1's time step."""
    ssm = hparams.under("ssm")
    inner, heads, groups = (ssm.get(key, Count) for key in ("inner_size", "time_step_rank", "group_count"))
    if inner % heads or heads % groups:
        raise hparams.damaged(f"it claims {inner:,} Mamba channels in {heads:,} heads and {groups:,} groups")
    return Mamba2Shape(heads, inner // heads, groups, ssm.get("state_size", Count), ssm.get("conv_kernel", Count))
