"""The text that stands for an image in a prompt. It follows from the image's size, as in Transformers' processors."""

import math
from typing import ClassVar, NamedTuple

import msgspec

from llm_engine.spec.errors import RequestError
from llm_engine.spec.images import Vision

_MAX_TILED_EDGE = 4096  # in pixels, whatever the processor's settings
_MAX_ASPECT_RATIO = 200


class ImageLayout(NamedTuple):
    text: str  # It takes the place of `Vision.placeholder`.
    tokens: int  # the image tokens in it
    columns: int = 0  # as in `PromptImage`


class _Rule(msgspec.Struct, frozen=True, tag=True):
    token: str  # the image token
    token_edge: int  # Each stands for a square of so many pixels a side, in the resized image.
    markers: ClassVar[tuple[str, ...]] = ()  # other tokens that the tokenizer must have


class Tiles(_Rule, frozen=True):
    """SmolVLM scales an image to `longest_edge`, and shows its square tiles, and then all of it in one tile."""

    longest_edge: int
    tile_edge: int
    splits: bool
    markers = ("<fake_token_around_image>",)

    @property
    def tile_tokens(self) -> int:
        return (self.tile_edge // self.token_edge) ** 2

    @property
    def max_tokens(self) -> int:
        return self.layout(1, 1).tokens

    def layout(self, width: int, height: int) -> ImageLayout:
        rows, columns = self._grid(width, height)
        mark, tile = self.markers[0], self.token * self.tile_tokens
        whole = f"{mark}<global-img>{tile}{mark}"
        if rows == columns == 1:
            return ImageLayout(whole, self.tile_tokens)
        lines = (
            "".join(f"{mark}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        )
        return ImageLayout("\n".join([*lines, "", whole]), (rows * columns + 1) * self.tile_tokens)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the rows and the columns of tiles, after the processor's three resizings."""
        if not self.splits:
            return 1, 1
        short = _short_edge(width, height, self.longest_edge)
        width, height = _oriented(width, height, self.longest_edge, max(1, short + short % 2))
        if max(width, height) > _MAX_TILED_EDGE:
            short = _short_edge(width, height, _MAX_TILED_EDGE)
            width, height = _oriented(width, height, _MAX_TILED_EDGE, max(1, short))
        long_tiles = math.ceil(max(width, height) / self.tile_edge)
        short_tiles = math.ceil(_short_edge(width, height, long_tiles * self.tile_edge) / self.tile_edge)
        if not short_tiles:
            raise _too_thin(self.longest_edge)
        columns, rows = _oriented(width, height, long_tiles, short_tiles)
        return rows, columns


class Grid(_Rule, frozen=True):
    """Qwen keeps an image's size, within bounds on its area, and gives a token to each square of `token_edge`."""

    min_pixels: int
    max_pixels: int

    @property
    def max_tokens(self) -> int:
        """A small image is rounded up to whole tokens, and so is a thin one to a single row."""
        fewest, most = (pixels / self.token_edge**2 for pixels in (self.min_pixels, self.max_pixels))
        enlarged = (math.sqrt(fewest * _MAX_ASPECT_RATIO) + 1) * (math.sqrt(fewest / _MAX_ASPECT_RATIO) + 1)
        return int(max(most, enlarged, math.sqrt(most * _MAX_ASPECT_RATIO)))

    def layout(self, width: int, height: int) -> ImageLayout:
        if max(width, height) / min(width, height) > _MAX_ASPECT_RATIO:
            raise _too_thin(_MAX_ASPECT_RATIO)
        edge = self.token_edge
        rows, columns = round(height / edge), round(width / edge)
        if rows * columns * edge**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(side / shrink / edge)) for side in (height, width))
        elif rows * columns * edge**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * grow / edge) for side in (height, width))
        return ImageLayout(self.token * (rows * columns), rows * columns, columns)


class Square(_Rule, frozen=True):
    """Gemma 3 stretches every image to the same square."""

    max_tokens: int
    markers = ("<start_of_image>", "<end_of_image>")

    def layout(self, width: int, height: int) -> ImageLayout:
        start, end = self.markers
        return ImageLayout(f"\n\n{start}{self.token * self.max_tokens}{end}\n\n", self.max_tokens)


class Budget(_Rule, frozen=True):
    """Gemma 4 scales every image, up or down, to as many squares of `token_edge` as its budget allows."""

    max_tokens: int
    markers = ("<|image>", "<image|>")

    def layout(self, width: int, height: int) -> ImageLayout:
        scale = math.sqrt(self.max_tokens * self.token_edge**2 / (height * width))
        rows, columns = (math.floor(scale * side / self.token_edge) for side in (height, width))
        tokens = rows * columns or min(max(width, height) // min(width, height), self.max_tokens)
        start, end = self.markers
        return ImageLayout(start + self.token * tokens + end, tokens)


class Rows(_Rule, frozen=True):
    """Mistral shrinks an image to fit in a square, and marks the end of each row of its tokens."""

    longest_edge: int
    markers = ("[IMG_BREAK]", "[IMG_END]")

    @property
    def max_tokens(self) -> int:
        return math.ceil(self.longest_edge / self.token_edge) ** 2

    def layout(self, width: int, height: int) -> ImageLayout:
        shrink = max(1, max(width, height) / self.longest_edge)
        rows, columns = (math.ceil(math.floor(side / shrink) / self.token_edge) for side in (height, width))
        if not rows * columns:
            raise _too_thin(self.longest_edge)
        row_end, end = self.markers
        return ImageLayout(row_end.join([self.token * columns] * rows) + end, rows * columns)


LayoutRule = Tiles | Grid | Square | Budget | Rows


def image_layout(vision: Vision, width: int, height: int) -> ImageLayout:
    """Return what stands for an image of this size. Raise `RequestError` if the processor cannot take its shape."""
    rule: LayoutRule = msgspec.convert(vision.settings["layout"], LayoutRule)
    return rule.layout(width, height)


def _short_edge(width: int, height: int, long_edge: int) -> int:
    """Return the shorter edge when the longer is scaled to `long_edge`, with the processor's own rounding errors."""
    return int(long_edge / (width / height) if width >= height else long_edge * (width / height))


def _oriented(width: int, height: int, long: int, short: int) -> tuple[int, int]:
    return (long, short) if width >= height else (short, long)


def _too_thin(ratio: int) -> RequestError:
    message = f"an image is too thin for this model; crop or pad it to an aspect ratio below {ratio:,} to 1"
    return RequestError("invalid_request", message)
