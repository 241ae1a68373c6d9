"""What `tune` chose, and why."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TuneReport:
    settings: dict[str, Any]
    """The chosen settings, pinned ones included. Passing them to `Adapter` repeats the result."""
    pinned: tuple[str, ...]
    accuracy: float | None
    """On the held-out rows, from 0 to 1. None if there were none."""
    compared: dict[str, float]
    """The same for each finalist."""
    basis: str
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        def shown(name: str, value: Any) -> str:
            text = f"{value:g}" if isinstance(value, float) else str(value)
            return f"{name}={text}" + " (pinned)" * (name in self.pinned)

        lines = [
            f"Tuned on {self.basis}.",
            "Chose " + ", ".join(shown(*x) for x in self.settings.items()) + ".",
        ]
        if self.accuracy is not None:
            lines.append(f"Estimated accuracy: {self.accuracy:.2%}. The finalists scored:")
            lines += [f"  {accuracy:7.2%}  {name}" for name, accuracy in self.compared.items()]
        return "\n".join([*lines, *self.notes])
