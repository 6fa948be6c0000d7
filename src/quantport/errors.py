"""The errors that quantport raises on purpose."""


class QuantportError(Exception):
    """Names the layer or file at fault, the cause and the way out."""
