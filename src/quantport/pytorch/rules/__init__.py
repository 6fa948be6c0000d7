"""The lowering rules, a module for each family of operators. Importing this registers them all."""

from importlib import import_module
from pkgutil import iter_modules

for family in iter_modules(__path__):
    import_module(f"{__name__}.{family.name}")
