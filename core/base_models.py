"""The pydantic base classes of stored records and of files that users write."""

from pydantic import BaseModel, ConfigDict


class Model(BaseModel):
    model_config = ConfigDict(defer_build=True)


class StrictModel(Model):
    """A model of user input, which rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", serialize_by_alias=True)
