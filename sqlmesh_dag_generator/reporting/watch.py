"""Sets up the views that the `observer` settings ask for, for one try of one task."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sqlmesh_dag_generator.config import ObserverConfig
from sqlmesh_dag_generator.engine.observe.recorder import Recorder
from sqlmesh_dag_generator.reporting.events import Stream, View, bounded_context, log_as_json
from sqlmesh_dag_generator.reporting.output import CommandOutput
from sqlmesh_dag_generator.reporting.sinks import close_sinks, open_sink
from sqlmesh_dag_generator.reporting.story import Story


@contextmanager
def watch(
    settings: ObserverConfig,
    integration: Mapping[str, Any],
    story: Story,
    more_views: Sequence[View] = (),
) -> Iterator[Recorder]:
    sinks = [open_sink(sink) for sink in settings.sinks]
    views: list[View] = [*sinks, *more_views]
    if settings.log in ("json", "both"):
        views.append(log_as_json)
    if settings.log in ("text", "both"):
        views.append(story)
    stream = Stream(views, bounded_context(integration, settings.external_context))
    output = CommandOutput(stream) if settings.command_output else None
    try:
        yield Recorder(stream, output)
    finally:
        if output:
            output.close()
        close_sinks(sinks)
