"""The errors that quantport raises on purpose."""


class QuantportError(Exception):
    """Names the layer or file at fault, the cause and the way out."""


def temporary_folder_error(error: BaseException) -> QuantportError:
    return QuantportError(
        f"Cannot build in a temporary folder: {error}. Set TMPDIR to a folder that has room "
        "and allows programs to run."
    )
