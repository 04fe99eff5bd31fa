"""What the bodies of all APIs are made of."""

from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, model_validator

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # or every wrong item would be described, at a kilobyte each
Count = Annotated[int, Field(ge=0, lt=2**63)]


def spelled(*names: str, default: Any = None) -> Any:
    """A field that has several names."""
    return Field(default, validation_alias=AliasChoices(*names))


class Lenient(BaseModel):
    """Ignores unknown fields, and takes null as a field left out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data
