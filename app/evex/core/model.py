from difflib import get_close_matches
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, WithJsonSchema, model_validator

from evex.core.errors import EvexError, describe_faults

Json = dict[str, Any]
M = TypeVar("M", bound=BaseModel)

_STORED = object()

# Hosts put every schema in every prompt, so a field with one of these has its limits enforced but not listed.
STRING = WithJsonSchema({"type": "string"})
STRINGS = WithJsonSchema({"type": "array", "items": {"type": "string"}})


class Model(BaseModel):
    """Immutable data from outside. An unknown key is refused with the nearest valid name."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict) and info.context is not _STORED:
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key, value in data.items():
                if key not in known and not cls.takes_key(key, value):
                    shown = str(key)[:100]
                    nearest = get_close_matches(shown, known, n=1, cutoff=0)
                    advice = f"the nearest valid name is {nearest[0]!r}" if nearest else "no keys are taken here"
                    raise ValueError(f"unknown key {shown!r}; {advice}")
        return data

    @classmethod
    def takes_key(cls, key: object, value: object) -> bool:
        """Whether it takes this key, which is none of its fields."""
        return False

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate a caller's arguments, or refuse them in words that it can act on."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise EvexError("INVALID_ARGUMENTS", f"{describe_faults(error)}. Correct this and call again.") from None


def read_stored(kind: type[M], text: str | bytes) -> M:
    """A record that EVEX wrote. A later release may have added keys, which must not hide it from this one."""
    return kind.model_validate_json(text, extra="ignore", context=_STORED)
