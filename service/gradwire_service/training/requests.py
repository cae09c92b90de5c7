"""What a caller may say about training, and its translation to the core's options."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from gradwire import training
from gradwire.training.options import OptimizerType, ScheduleType
from gradwire_service.wire.fields import (
    Integer,
    Name,
    Number,
    RecordsField,
    Request,
    TensorField,
    Text,
    VersionField,
)

Count: TypeAlias = Annotated[Integer, Field(ge=1)]
Size: TypeAlias = Annotated[Number, Field(ge=0)]
Fraction: TypeAlias = Annotated[Number, Field(ge=0, lt=1)]


def _short_for(field: str) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {field: value})


class Optimizer(Request):
    """What is left out has PyTorch's default for the type."""

    type: OptimizerType = "adam"
    learning_rate: Size | None = None
    momentum: Size | None = None
    nesterov: bool | None = None
    weight_decay: Size | None = None
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] | None = None
    eps: Size | None = None
    alpha: Fraction | None = None


class Schedule(Request):
    """Scales the learning rate over this run's steps, after a linear warm-up."""

    type: ScheduleType = "constant"
    warmup_steps: Annotated[Integer, Field(ge=0)] = 0
    final_factor: Size = Field(0.0, description="Where linear and cosine end.")
    gamma: Size = Field(0.1, le=1, description="The factor for each step_size steps.")
    step_size: Count = 1


class EarlyStopping(Request):
    patience: Count = Field(3, description="Epochs without improvement.")
    min_delta: Size = 0.0
    monitor: str = Field("loss", description="Or a metric's name. On the validation data, if any.")
    mode: Literal["min", "max"] = "min"
    restore_best: bool = True


class ScoredRequest(Request):
    data: dict[Text, TensorField] | None = None
    dataset: Name | None = None
    records: RecordsField | None = Field(None, description="Rows by column, for a table's model.")
    loss: str | None = Field(None, description="A program over the model's names and the data.")
    metrics: dict[Text, str] | None = Field(None, description="Programs like the loss, by name.")
    version: VersionField = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.data, self.dataset, self.records].count(None) != 2:
            raise ValueError(
                'the rows come from "data", "dataset" or "records". Fix: give one of them'
            )
        return self


class TrainRequest(ScoredRequest):
    optimizer: Annotated[Optimizer, _short_for("type")] | None = Field(
        None, description="By default the version's last one, or Adam."
    )
    epochs: Count = Field(1, le=1_000_000)
    batch_size: Count | None = Field(None, description="By default, all the rows.")
    shuffle: bool = True
    seed: Annotated[Integer, Field(ge=0)] = 0
    schedule: Annotated[Schedule, _short_for("type")] | None = None
    clip_norm: Annotated[Number, Field(gt=0)] | None = None
    trainable: list[str] | None = Field(None, description="Globs of parameter names.")
    validation: Annotated[Number, Field(gt=0, lt=1)] | Name | None = Field(
        None, description="A fraction of the rows to hold out, or a dataset."
    )
    early_stopping: Annotated[EarlyStopping, _short_for("patience")] | None = None
    promote: bool = True
    keep_versions: Count | None = Field(None, description="Of the versions stored with this field.")
    background: bool = False

    def options(self) -> training.Options:
        def fields(part: Request) -> dict[str, Any]:
            return part.model_dump(exclude_none=True)

        stopping = self.early_stopping
        plain = (
            "loss",
            "epochs",
            "batch_size",
            "shuffle",
            "seed",
            "clip_norm",
            "trainable",
            "metrics",
        )
        return training.Options(
            optimizer=training.Optimizer(**fields(self.optimizer)) if self.optimizer else None,
            schedule=training.Schedule(**(fields(self.schedule) if self.schedule else {})),
            early_stopping=training.EarlyStopping(**fields(stopping)) if stopping else None,
            **{name: getattr(self, name) for name in plain},
        )
