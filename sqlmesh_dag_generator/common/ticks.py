"""The moments at which crons fire, stepped as SQLMesh steps them."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone
from zoneinfo import ZoneInfo

from croniter import croniter

#: A cron expression and its time zone.
Cron = tuple[str, str]

ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@quarterly": "0 0 1 */3 *",
}


def plain_cron(cron: str) -> str:
    spaced = " ".join(cron.lower().split())
    return ALIASES.get(spaced, spaced)


@dataclass(frozen=True)
class Ticks:
    """Every moment at which any of several crons fires."""

    crons: tuple[Cron, ...]

    def __str__(self) -> str:
        return " | ".join(
            cron if zone == "UTC" else f"{cron} ({zone})" for cron, zone in self.crons
        )

    def after(self, moment: datetime) -> datetime:
        """The first tick later than `moment`."""
        return _utc(min(ticks.get_next() for ticks in self._from(moment.timestamp())))

    def before(self, moment: datetime) -> datetime:
        """The last tick earlier than `moment`."""
        return _utc(max(ticks.get_prev() for ticks in self._from(moment.timestamp())))

    def latest(self, moment: datetime) -> datetime:
        """The last tick at or before `moment`."""
        return self.before(_utc(int(moment.timestamp()) + 1))

    def _from(self, seconds: float) -> list[croniter[float]]:
        return [
            croniter(plain_cron(expression), datetime.fromtimestamp(seconds, ZoneInfo(zone)))
            for expression, zone in self.crons
        ]


def _utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)
