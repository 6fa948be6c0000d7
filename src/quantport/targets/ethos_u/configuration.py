"""Which system and memory mode Vela compiles for."""

import configparser
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from quantport.errors import QuantportError

SECTIONS = {"system_config": "System_Config.", "memory_mode": "Memory_Mode."}
# Those of ExecuTorch's Arm backend, whose example firmware is laid out for them.
DEFAULTS = {
    "u55": {"system_config": "Ethos_U55_High_End_Embedded", "memory_mode": "Shared_Sram"},
    "u65": {"system_config": "Ethos_U65_High_End", "memory_mode": "Dedicated_Sram_384KB"},
    "u85": {"system_config": "Ethos_U85_SYS_DRAM_Mid", "memory_mode": "Sram_Only"},
}


class Configuration(NamedTuple):
    accelerator: str
    ini: str  # the text of Vela's configuration file
    system_config: str
    memory_mode: str


def family(accelerator: str) -> str:
    return accelerator.split("-")[1]


def configure(accelerator: str, options: Mapping[str, Any]) -> Configuration:
    path = options.get("vela_config") or _arms_file()
    if not isinstance(path, str | os.PathLike):
        raise QuantportError(f"vela_config is {path!r}. Pass the path of a Vela .ini file.")
    parser = configparser.ConfigParser()
    try:
        ini = Path(path).expanduser().read_text(encoding="utf-8-sig")
        parser.read_string(ini, os.fspath(path))
    except (OSError, UnicodeError, configparser.Error) as error:
        raise QuantportError(
            f"cannot read the Vela configuration {path}: {error}. Pass the path of a Vela .ini "
            "file in UTF-8, or leave vela_config out to use Arm's."
        ) from error

    chosen = {}
    for option, prefix in SECTIONS.items():
        names = [name.removeprefix(prefix) for name in parser if name.startswith(prefix)]
        default = names[0] if len(names) == 1 else DEFAULTS[family(accelerator)][option]
        chosen[option] = options.get(option) or default
        if chosen[option] not in names:
            raise QuantportError(
                f"{Path(path).name} has no {option} {chosen[option]!r}. Choose one of its own "
                f"({', '.join(names) or 'it has none'}), or pass another file as vela_config."
            )
    return Configuration(accelerator, ini, **chosen)


def _arms_file() -> Path:
    vela = find_spec("ethosu.vela")
    assert vela and vela.origin
    return Path(vela.origin).parents[1] / "config_files" / "Arm" / "vela.ini"
