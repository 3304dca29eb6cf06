"""Collects figures, prints them as Markdown, and keeps the JSON file up to date."""

import itertools
import json
import os
import platform
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.targets import Target
from predictor.evaluation.tables import markdown_table

QUIET_CORES = 0.3


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def _busy_cores(seconds: float = 0.2) -> float:
    """Cores in use now. Between measurements every worker is stopped, so this is other programs' load."""

    def busy_ticks() -> int:
        user, nice, system = map(int, Path("/proc/stat").read_text().split(maxsplit=4)[1:4])
        return user + nice + system

    before = busy_ticks()
    time.sleep(seconds)
    return (busy_ticks() - before) / os.sysconf("SC_CLK_TCK") / seconds


class Report:
    def __init__(self, path: Path, command: list[str]) -> None:
        if path.exists():
            names = (Path(f"{path}.bak{number}") for number in itertools.count(1))
            backup = path.rename(next(name for name in names if not name.exists()))
            print(f"Moved the existing {path} to {backup}", file=sys.stderr)
        self._path = path
        self.sections: list[dict[str, Any]] = []
        self._head = {"format": "predictor-benchmarks", "version": 1, "command": command, "cpu": _processor()}
        self._load = _busy_cores()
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
        before, self._load = self._load, _busy_cores()
        section.update(seconds=seconds, other_load=max(before, self._load))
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
        if section["other_load"] > QUIET_CORES:
            print(f"Other programs kept {section['other_load']:.1f} cores busy, so timings may be unfair.\n")
        print(markdown_table(["Figure", "Value", "Target", "Met", "Note"], rows), flush=True)
