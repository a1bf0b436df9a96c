"""Kernels with low tiles, which compile in a third of the time.

A kernel has code of its own for each height of its tile, and no bit of a result depends on the height.
"""

from dataclasses import replace

LOW_TILE_ROWS = 2


def with_low_tiles(isa):
    return replace(isa, tile=isa.tile._replace(rows=LOW_TILE_ROWS))
