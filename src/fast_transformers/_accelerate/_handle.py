"""What `accelerate` returns: the means to undo it, and a report."""

from collections import Counter, defaultdict

from .._support.private_names import FAULTS
from .routes.route import ROUTED, Route, Routes


class Acceleration(Routes):
    """Undoes `accelerate` on `remove()`, or at the end of a `with` block. Prints as a report."""

    def __init__(self, model_name: str) -> None:
        super().__init__()
        self._model_name = model_name
        self.routes: list[Route] = []
        #: Modules that stay as they were, by their class and the reason.
        self.left: Counter[tuple[str, str]] = Counter()

    def __repr__(self) -> str:
        lines = [f"{self._model_name}, {self._state()}"]
        for title, entries in self._sections().items():
            if entries or title != "Not called yet":
                lines += [f"{title}:", *(f"  {entry}" for entry in entries or ["nothing"])]
        return "\n".join(lines)

    def _state(self) -> str:
        return "accelerated" if any(route.active for route in self.routes) else "not accelerated"

    def _sections(self) -> dict[str, list[str]]:
        groups: dict[tuple[str, str], list[Route]] = defaultdict(list)
        for route in self.routes:
            if route.label:
                groups[type(route.module).__name__, route.label].append(route)
        routed, waiting = [], []
        left = [f"The plain path runs, because {x}" for found in FAULTS.values() for x in found]
        fused = {part for route in self.routes if route.calls[ROUTED] for part in route.absorbed()}
        # The parts of a stack that only its counterpart has run need no lines.
        stacks = [x for x in self.routes if x.skips_padding and {*+x.calls} == {ROUTED}]
        replaced = {part for route in stacks for part in route.absorbed()}
        names = {type(part).__name__ for part in replaced}
        left += [
            f"{n} × {name}: {why}" for (name, why), n in self.left.items() if name not in names
        ]
        for (name, label), routes in groups.items():
            if all(route.module in replaced and not route.was_called for route in routes):
                continue
            calls = sum((route.calls.copy() for route in routes), Counter[str]())
            title = f"{len(routes)} × {name}: {label}"
            if not calls and any(route.was_called for route in routes):
                left.append(
                    f"{title}, because it ran, but called nothing that we have a kernel for"
                )
            elif not calls and any(route.module in fused for route in routes):
                routed.append(f"{title} (within the blocks that hold them)")
            elif not calls:
                waiting.append(title)
            if count := calls.pop(ROUTED, 0):
                routed.append(f"{title} (calls: {count:,})")
            left += [f"{title}, because {why} (calls: {n:,})" for why, n in calls.most_common()]
        return {"Routed": routed, "Left": left, "Not called yet": waiting}
