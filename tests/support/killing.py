"""Ends a loader in this process as `kill -9` would: in mid-work, and with nothing more said."""

from sqlmesh_dag_generator.airflow.run.reports import Outbox
from sqlmesh_dag_generator.engine import perform
from sqlmesh_dag_generator.protocol.messages import EngineEvent


class Killer:
    """The next loader dies at its message number `at`, if that is set and it gets so far.

    It spares an append-only model that is at work, which SQLMesh would then write twice.
    """

    def __init__(self, monkeypatch):
        self.at, self.kills, self._is_dead = None, 0, False
        real_perform, real_send = perform.perform, Outbox.send

        def mortal(project, request, recorder, stop):
            self._is_dead = False
            if getattr(request, "logs_by_model", False) and self.at is not None:
                recorder.send = self._until_death(recorder.send, stop)
            return real_perform(project, request, recorder, stop)

        monkeypatch.setattr(perform, "perform", mortal)
        monkeypatch.setattr(Outbox, "send", lambda *given: self._is_dead or real_send(*given))

    def _until_death(self, send, stop):
        left, self.at, appending = [self.at], None, set()

        def counting(message):
            if isinstance(message, EngineEvent) and message.event_type.startswith(
                "resource_attempt"
            ):
                is_append = message.payload["kind"] == "INCREMENTAL_UNMANAGED"
                begins = is_append and message.event_type.endswith("started")
                (appending.add if begins else appending.discard)(message.scopes["resource_id"])
            left[0] -= 1
            if left[0] < 0 and not (appending or self._is_dead):
                self._is_dead, self.kills = True, self.kills + 1
                stop.request("killed")
            if not self._is_dead:
                send(message)

        return counting
