"""The `observer` section: what a task logs, and where its events go."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal, Optional

from pydantic import BeforeValidator, Field, model_validator

from sqlmesh_dag_generator.config.section import AnyCase, Callback, PathText, Section, as_list


class SinkConfig(Section):
    type: Annotated[Literal["jsonl", "python"], AnyCase] = Field(description="The kind of sink.")
    path: Optional[PathText] = Field(None, description="For `jsonl`: the file to append to.")
    callable: Optional[Callback] = Field(
        None, description="For `python`: a function that takes each record, or its import path."
    )
    records: Annotated[
        list[Annotated[Literal["events", "diagnostics", "output"], AnyCase]],
        BeforeValidator(as_list),
    ] = Field(
        [],
        description="What the sink gets. The default is events, and what `command_output` adds.",
    )

    @model_validator(mode="after")
    def _has_its_target(self) -> SinkConfig:
        needed, other = ("path", "callable") if self.type == "jsonl" else ("callable", "path")
        if not getattr(self, needed) or getattr(self, other):
            raise ValueError(f"a {self.type} sink takes {needed}, and no {other}")
        return self


def _as_json(value: Any) -> Any:
    # YAML reads an unquoted date as a date.
    return json.loads(json.dumps(value, default=str))


class ObserverConfig(Section):
    log: Annotated[Literal["text", "json", "both", "off"], AnyCase] = Field(
        "text", description="What the task log gets: the story, the events, both or neither."
    )
    sinks: Annotated[list[SinkConfig], BeforeValidator(as_list)] = Field(
        [], description="Where else events go."
    )
    external_context: Annotated[dict[str, Any], BeforeValidator(_as_json)] = Field(
        {}, description="Your own keys, added to every event."
    )
    command_output: bool = Field(
        False, description="Also record SQLMesh's console text. It may be sensitive."
    )

    @model_validator(mode="after")
    def _output_goes_somewhere(self) -> ObserverConfig:
        has_taker = any(not sink.records or "output" in sink.records for sink in self.sinks)
        if self.command_output and not has_taker and self.log not in ("json", "both"):
            raise ValueError("command_output needs a sink that takes output, or log: json or both")
        return self
