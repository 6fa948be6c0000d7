"""The optional parts of an installation."""

from importlib.util import find_spec

from quantport.errors import QuantportError

# The modules that compiling needs from each extra of pyproject.toml.
EXTRAS = {
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "executorch": ("executorch",),
    "arm": ("ethosu", "tosa_reference_model", "tosa_serializer"),
}


def is_installed(extra: str) -> bool:
    return all(map(find_spec, EXTRAS[extra]))


def install_command(extra: str) -> str:
    return f'pip install "quantport[{extra}]"'


def require_extra(extra: str, user: str) -> None:
    if not is_installed(extra):
        raise QuantportError(f"{user} needs the {extra!r} extra: {install_command(extra)}")
