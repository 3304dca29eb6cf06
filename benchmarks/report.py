"""Collects figures, prints them as Markdown, and keeps the JSON file up to date."""

import itertools
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

from benchmarks.targets import Target
from predictor.evaluation.tables import markdown_table


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


class Report:
    def __init__(self, path: Path, command: list[str]) -> None:
        if path.exists():
            names = (Path(f"{path}.bak{number}") for number in itertools.count(1))
            backup = path.rename(next(name for name in names if not name.exists()))
            print(f"Moved the existing {path} to {backup}", file=sys.stderr)
        self._path = path
        self.sections: list[dict[str, Any]] = []
        self._head = {"format": "predictor-benchmarks", "version": 1, "command": command, "cpu": _processor()}
        self.save()

    def begin(self, measurement: str, model: str, format: str) -> None:
        section = {"measurement": measurement, "model": model, "format": format}
        self.sections.append({**section, "engines": {}, "figures": [], "runs": []})

    def figure(
        self, name: str, value: float, form: str = ".2f", target: Target | None = None, note: str = ""
    ) -> None:
        entry: dict[str, Any] = {"name": name, "value": value, "shown": f"{value:{form}}", "note": note}
        if target is not None:
            entry["target"] = f"{'at most' if target.at_most else 'at least'} {target.bound:{form}}"
            entry["met"] = target.is_met(value)
        self.sections[-1]["figures"].append(entry)

    def not_run(self, name: str, reason: object) -> None:
        entry = {"name": name, "value": None, "shown": "not run", "note": str(reason)}
        self.sections[-1]["figures"].append(entry)

    def record(self, side: str, run: dict[str, Any]) -> None:
        self.sections[-1]["runs"].append({"side": side, **run})
        self.save()

    def save(self) -> None:
        partial = Path(f"{self._path}.part")
        partial.write_text(json.dumps({**self._head, "sections": self.sections}), encoding="utf-8")
        os.replace(partial, self._path)

    def end(self, seconds: float) -> None:
        section = self.sections[-1]
        section["seconds"] = seconds
        self.save()
        verdicts = {True: "yes", False: "NO", None: ""}
        rows = [
            [
                entry["name"],
                entry["shown"],
                entry.get("target", ""),
                verdicts[entry.get("met")],
                entry["note"],
            ]
            for entry in section["figures"]
        ]
        print("### {measurement}: {model} {format} ({seconds:.0f} s)\n".format(**section))
        print(markdown_table(["Figure", "Value", "Target", "Met", "Note"], rows), flush=True)
