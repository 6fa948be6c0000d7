"""The C that calls a product's routines, and finishes what they cannot."""

from dataclasses import dataclass, replace

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.kernels.dsp.product import Product, Tile, best_tiles
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit


@dataclass(frozen=True)
class Multiplication:
    product: Product
    epilogue: Epilogue
    tiles: list[Tile]
    output_channels: int  # of all groups
    pending: int  # bytes of scratch for each pixel, where its sums wait for an epilogue in C

    @classmethod
    def of(
        cls, product: Product, epilogue: Epilogue, output_channels: int, rows: int, width: int
    ) -> "Multiplication":
        """For `rows` runs of `width` pixels. It sets the product's `output_pitch`."""
        direct = product.finish or (epilogue.dtype == ir.INT32 and not product.wide)
        pending = 0 if direct else product.channels * product.itemsize
        product = replace(product, output_pitch=pending or output_channels * product.itemsize)
        return cls(product, epilogue, best_tiles(product, rows, width), output_channels, pending)

    @property
    def constants(self) -> dict[str, np.ndarray]:
        return {} if self.product.finish else self.epilogue.constants

    def statements(self, unit: Unit, weights: str, used_scratch: int) -> str:
        """They see what `Patches.code` gives: `patches`, `count`, `group` and `to`."""
        routines = [self.product.routine(tile).define(unit, "product") for tile in self.tiles]
        return render(
            "dsp/multiply.c.j2", m=self, routines=routines, weights=weights, used=used_scratch
        )
