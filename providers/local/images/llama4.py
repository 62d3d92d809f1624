"""Llama 4's tiling on Pillow, since transformers has it only on torchvision."""

from fractions import Fraction
from typing import Any

import torch
from PIL import Image
from transformers import BaseImageProcessor, BatchFeature


class Llama4Tiler(BaseImageProcessor):
    # The defaults of the settings in a checkpoint's preprocessor_config.json.
    size: Any = {"height": 336, "width": 336}  # noqa: RUF012
    max_patches = 16
    resize_to_max_canvas = False
    image_mean = image_std = (0.5, 0.5, 0.5)

    def __call__(self, images: Any, *_: Any, **settings: Any) -> BatchFeature:  # type: ignore[override]
        max_tiles = settings.get("max_patches", self.max_patches)
        grids = [self._grid(image, max_tiles) for image in images]
        tiles = [
            self._normalised(tile)
            for image, grid in zip(images, grids, strict=True)
            for tile in self._tiles(image, *grid)
        ]
        return BatchFeature(
            {"pixel_values": torch.stack(tiles), "aspect_ratios": torch.tensor(grids)}
        )

    def _tiles(self, image: Image.Image, rows: int, columns: int) -> list[Image.Image]:
        side = self.size["height"]
        width, height = columns * side, rows * side
        if not self.resize_to_max_canvas:  # a small image grows to one tile, and no further
            width, height = min(max(image.width, side), width), min(max(image.height, side), height)
        scale = min(Fraction(width, image.width), Fraction(height, image.height))
        fitted = max(int(image.width * scale), 1), max(int(image.height * scale), 1)
        canvas = image.resize(fitted, Image.Resampling.BILINEAR)
        tiles = [
            canvas.crop((left, top, left + side, top + side))  # black beyond its edges
            for top in range(0, rows * side, side)
            for left in range(0, columns * side, side)
        ]
        if len(tiles) > 1:
            tiles.append(image.resize((side, side), Image.Resampling.BILINEAR))
        return tiles

    def _grid(self, image: Image.Image, max_tiles: int) -> tuple[int, int]:
        """Returns the smallest grid that holds the image unshrunk, or else shrinks it least."""
        side = self.size["height"]
        scales = {
            (rows, columns): min(rows * side / image.height, columns * side / image.width)
            for rows in range(1, max_tiles + 1)
            for columns in range(1, max_tiles // rows + 1)
        }
        large_enough = [scale for scale in scales.values() if scale >= 1]
        best = (
            min(large_enough)
            if large_enough and not self.resize_to_max_canvas
            else max(scales.values())
        )
        return min((grid for grid in scales if scales[grid] == best), key=lambda g: g[0] * g[1])

    def _normalised(self, tile: Image.Image) -> torch.Tensor:
        values = torch.frombuffer(bytearray(tile.tobytes()), dtype=torch.uint8)
        values = values.view(tile.height, tile.width, 3).bfloat16() * (1 / 255)  # as Meta rounds
        mean, deviation = map(values.new_tensor, (self.image_mean, self.image_std))
        return ((values - mean) / deviation).permute(2, 0, 1)
