"""Validate a part of a config.json with pydantic, and name the first wrong key in one line."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import Field

from vllm_dsv4_rocm.errors import SetupError

MAX_COUNT = 1 << 17
MAX_REAL = 1e12

Real = Annotated[float, Field(gt=0, le=MAX_REAL)]
Decimal = Annotated[pydantic.InstanceOf[float], Field(gt=0, le=MAX_REAL)]
"""vLLM reads the config through transformers, which converts nothing: 10 is no float there."""

_WANTED = {
    "bool_type": "true or false, without quotes",
    "int_type": "a whole number, without a decimal point",
    "is_instance_of": "a number with a decimal point, such as 10.0",
    "float_type": f"a positive number up to {MAX_REAL:g}",
    "string_type": "a string",
    "dict_type": "an object",
    "list_type": "a list",
    "literal_error": "{expected}",
    "greater_than": "over {gt:g}",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le:,}, the plugin's limit",
}


class Section(pydantic.BaseModel, strict=True, defer_build=True):
    """Its fields are the keys that we read, or whose type vLLM demands. Others are passed over."""


def count(default: Any = ..., *, least: int = 1, most: int = MAX_COUNT) -> Any:
    return Field(default, ge=least, le=most)


def shown(value: Any) -> str:
    """Any value, short and on one line."""
    return reprlib.repr(value)


def refusal(key: object, value: Any, wanted: str) -> SetupError:
    if value is None:
        return SetupError(f"The config lacks {key}. Restore the model's own config.json.")
    return SetupError(f"The config's {key} is {shown(value)}; it must be {wanted}.")


SomeSection = TypeVar("SomeSection", bound=Section)


def validated(section: type[SomeSection], content: Mapping[str, Any]) -> SomeSection:
    lists = {key: list(value) for key, value in content.items() if isinstance(value, tuple)}
    try:
        return section.model_validate({**content, **lists})
    except pydantic.ValidationError as failure:
        error = failure.errors()[0]
    key, *within = error["loc"]
    place = f"{key}[{within[0]}]" if within else key
    wanted = _WANTED.get(error["type"], "of another kind").format(**error.get("ctx", {}))
    raise refusal(place, None if error["type"] == "missing" else error["input"], wanted)
