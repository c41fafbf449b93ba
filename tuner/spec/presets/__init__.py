"""The built-in studies. A preset is a study file whose first line is a descriptive comment."""

from pathlib import Path

DIRECTORY = Path(__file__).parent


def list_names() -> list[str]:
    return sorted(file.stem for file in DIRECTORY.glob("*.yaml"))


def get_path(name: str) -> Path:
    return DIRECTORY / f"{name}.yaml"


def read_description(name: str) -> str:
    return get_path(name).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
