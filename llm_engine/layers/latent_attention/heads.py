"""A checkpoint's `kv_b_proj` expands a latent into all the keys and values. The layer takes two matrices for each head.

`k_b_proj` is the head's key rows, transposed, so that it turns a query into one for the latents. `v_b_proj` is its
value rows. GGUF files store them so, and all else that names `kv_b_proj` is cut up by these views.
"""

from typing import Any, NamedTuple

EXPANSION = "kv_b_proj"


class HeadView(NamedTuple):
    """A view is these `rows` of the matrix of the module `source`."""

    source: str
    rows: range
    transposed: bool

    def cut(self, whole: Any) -> Any:
        """Return the view's values from those of its source, which are a tensor or an array."""
        part = whole[self.rows.start : self.rows.stop]
        return part.T if self.transposed else part


def head_names(attention: str, head: int) -> tuple[str, str]:
    """Return the names of one head's key matrix and value matrix, within the module `attention`."""
    return f"{attention}.heads.{head}.k_b_proj", f"{attention}.heads.{head}.v_b_proj"


def head_views(attention: str, heads: int, key_dim: int, value_dim: int) -> dict[str, HeadView]:
    """Return where the matrices of all heads lie in the expansion of the module `attention`, by their names."""
    source, views = f"{attention}.{EXPANSION}", {}
    for head in range(heads):
        key_name, value_name = head_names(attention, head)
        first_value = head * (key_dim + value_dim) + key_dim
        views[key_name] = HeadView(source, range(first_value - key_dim, first_value), transposed=True)
        views[value_name] = HeadView(source, range(first_value, first_value + value_dim), transposed=False)
    return views
