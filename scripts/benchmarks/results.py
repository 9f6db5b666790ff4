"""One measured figure."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Result:
    group: str
    case: str
    unit: str
    value: float
    peers: dict[str, float] = field(default_factory=dict)
    limit: float | None = None  # what copy bandwidth would allow
    contender: str = "pyruntime"

    @property
    def figures(self) -> dict[str, float]:
        return {
            self.contender: self.value,
            **self.peers,
            **({"limit": self.limit} if self.limit else {}),
        }

    def __str__(self) -> str:
        figures = "; ".join(f"{name} {value:,.5g}" for name, value in self.figures.items())
        return f"{self.group}, {self.case} ({self.unit}): {figures}"
