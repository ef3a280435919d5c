"""Another team's trigger. It notes the longest time that a request to Airflow has taken it."""

import asyncio
import time
from pathlib import Path

from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

PAUSE_SECONDS = 0.2


class Stopwatch(BaseTrigger):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def serialize(self):
        return "neighbour.Stopwatch", {"file": self.file}

    async def run(self):
        ask, longest, file = sync_to_async(RuntimeTaskInstance.get_ti_count), 0, Path(self.file)
        await ask("neighbour")
        file.touch()
        while file.exists():
            began = time.monotonic()
            await asyncio.sleep(PAUSE_SECONDS)
            await ask("neighbour")
            if (delay := time.monotonic() - began - PAUSE_SECONDS) > longest:
                longest = delay
                file.write_text(str(delay))
        yield TriggerEvent(longest)
