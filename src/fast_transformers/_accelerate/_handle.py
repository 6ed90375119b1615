"""What `accelerate` returns: the means to undo it, and a report."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ..integrations.routes import ROUTED, Route, Routes


class Acceleration(Routes):
    """Undoes `accelerate` on `remove()`, or at the end of a `with` block. Prints as a report."""

    def __init__(self, model_name: str) -> None:
        super().__init__()
        self._model_name = model_name
        self.routes: list[Route] = []
        #: Modules that stay as they were, by their class and the reason.
        self.left: Counter[tuple[str, str]] = Counter()

    def __repr__(self) -> str:
        state = "accelerated" if any(route.active for route in self.routes) else "not accelerated"
        lines = [f"{self._model_name}, {state}"]
        left = [f"{count} × {name}: {reason}" for (name, reason), count in self.left.items()]
        for title, entries in ("Routed", list(self._routed())), ("Left", left):
            lines += [f"{title}:", *(f"  {entry}" for entry in entries or ["nothing"])]
        return "\n".join(lines)

    def _routed(self) -> Iterator[str]:
        groups: dict[tuple[str, str], list[Route]] = defaultdict(list)
        for route in self.routes:
            if route.label:
                groups[type(route.module).__name__, route.label].append(route)
        for (name, label), routes in groups.items():
            calls = sum((route.calls.copy() for route in routes), Counter[str]())
            yield f"{len(routes)} × {name}: {label} (calls: {calls.pop(ROUTED, 0):,})"
            for reason, count in calls.most_common():
                yield f"    left, because {reason} (calls: {count:,})"
