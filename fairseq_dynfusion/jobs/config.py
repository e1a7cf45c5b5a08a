"""Options that select and configure the executor. They are also keys of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from ..errors import InputError
from ..io.schema import ConfigModel, NamedValues, Nullable, ValueList, require_pattern

MemorySize = Annotated[str, require_pattern(r"\d+[KMGT]?", "a size such as 32G")]
DeviceId = Annotated[str, require_pattern(r"\d+|(GPU|MIG)-[\w/-]+", "device IDs, such as '0 1'")]


class SlurmConfig(ConfigModel, frozen=True):
    """Resources that each job requests. None selects the cluster's default."""

    partition: Nullable[str] = None
    account: Nullable[str] = None
    qos: Nullable[str] = None
    constraint: Nullable[str] = None
    memory: Nullable[MemorySize] = None
    cpus: PositiveInt = 4
    minutes: PositiveInt = 720
    requeues: NonNegativeInt = 20  # after a timeout; preemptions are not counted
    setup: str = ""  # shell lines that run before the job
    sbatch: NamedValues[str] = {}  # options without the leading --; they override the keys above


class ExecutorConfig(ConfigModel, frozen=True):
    executor: Literal["local", "slurm"] = "local"
    jobs: Nullable[PositiveInt] = None  # maximum number of concurrent jobs
    gpus: ValueList[DeviceId] = ()  # devices for local jobs
    gpus_per_job: NonNegativeInt = 1
    slurm: SlurmConfig = SlurmConfig()

    @model_validator(mode="after")
    def _validate_gpus(self) -> Self:
        if self.gpus and self.executor == "slurm":
            raise InputError("executor=slurm allocates devices; replace gpus with gpus_per_job.")
        if self.gpus and not 0 < self.gpus_per_job <= len(self.gpus):
            raise InputError(
                f"gpus_per_job is {self.gpus_per_job}; expected 1 to {len(self.gpus)}, the number "
                "of gpus."
            )
        return self
