"""How many replicas a graph gets, and how large each is."""

from dataclasses import dataclass

from ovserve.types import LoadError


@dataclass(frozen=True)
class Scale:
    replicas: int
    max_replicas: int
    cores: int
    reserves_cores: bool = True
    """Whether Ray books them. On one machine that would leave no room to reload a graph."""

    def __post_init__(self) -> None:
        if self.max_replicas < self.replicas:
            raise LoadError(
                f"max_replicas ({self.max_replicas}) is below replicas ({self.replicas})."
            )
