"""What runs in each process of `--jobs`."""

from typing import Any

from ovbisect.suite.judge import judge_json


class Actions:
    def __init__(self, context: object) -> None:
        pass

    def judge(self, task: dict[str, Any]) -> dict[str, Any]:
        return judge_json(task)
