"""The results of finished trials, as one JSON Lines file per task. Several processes can share a directory."""

import json
from pathlib import Path

from benchmarks.experiments.runner import Result
from benchmarks.studies.trial import Trial


class ResultCache:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory

    def load_result(self, trial: Trial) -> Result | None:
        path, settings = self._get_path(trial), json.loads(json.dumps(trial.get_settings()))
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        return next((result for result in map(json.loads, lines) if result["trial"] == settings), None)

    def save_result(self, trial: Trial, metrics: Result) -> None:
        with self._get_path(trial).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"trial": trial.get_settings()} | metrics) + "\n")

    def _get_path(self, trial: Trial) -> Path:
        return self.directory / f"{trial.task}.jsonl"
