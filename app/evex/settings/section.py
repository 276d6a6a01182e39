from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field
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


def _with_host_and_port(url: str) -> str:
    with suppress(ValueError):  # whose words could quote a password
        if (parts := urlsplit(url)).hostname and parts.port != 0:
            return url
    raise ValueError("the address needs a host, and any port must be from 1 to 65535")


HttpUrl = Annotated[str, Field(pattern=r"^https?://[^/\s]+"), AfterValidator(_with_host_and_port)]
