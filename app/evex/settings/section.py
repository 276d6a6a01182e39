from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ConfigDict
from pydantic.alias_generators import to_camel

from evex.core.model import Model


class Section(Model):
    """A part of the config file, whose keys are camelCase."""

    model_config = ConfigDict(alias_generator=to_camel, use_attribute_docstrings=True)


def _resolve(path: Path) -> Path:
    # A relative path would mean something else in each directory that a host happens to start us from.
    if not (path := path.expanduser()).is_absolute():
        raise ValueError("the path is relative; start it with / or ~")
    return path.resolve()


AbsolutePath = Annotated[Path, AfterValidator(_resolve)]
