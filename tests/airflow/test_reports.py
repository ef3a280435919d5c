"""The loader's reports reach their tasks whole, whatever they hold, and no wait is endless."""

import asyncio
import json
import random
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.reports import Inbox, Outbox, Report
from sqlmesh_dag_generator.airflow.triggers import together
from sqlmesh_dag_generator.reporting.story import MAX_CHARACTERS, Transcript


def loader_with(xcom):
    """The context of a task whose XCom takes what MySQL's and Postgres's both would."""

    def push(key, value):
        text = json.dumps(value)
        assert len(text) < 2**16
        assert "\\u0000" not in text
        xcom[key] = json.loads(text)

    def pull(task_ids, key):
        return xcom.get(key)

    return {"ti": SimpleNamespace(task_id="sqlmesh_load", xcom_push=push, xcom_pull=pull)}


@settings(max_examples=30)
@given(st.dictionaries(st.text(), st.text(), min_size=1), st.integers(1, 4))
def test_any_report_arrives_also_from_a_loader_that_was_deferred_meanwhile(texts, per_bundle):
    xcom, models = {}, list(texts)
    for at in range(0, len(models), per_bundle):
        bundle = {model: Report(summary=texts[model]) for model in models[at : at + per_bundle]}
        Outbox(loader_with(xcom)).send(bundle)

    inbox = Inbox(xcom.get)
    inbox.refresh()
    assert {model: inbox.report_on(model).summary for model in models} == texts
    assert inbox.report_on("".join(models) + "another") is None


def test_a_task_finds_a_large_report_among_thousands_in_a_few_requests():
    xcom, asked = {}, []
    outbox, noise = Outbox(loader_with(xcom)), random.Random(0).randbytes(70_000).hex()
    for bundle in range(100):
        outbox.send({f"m.m{bundle}_{number}": Report() for number in range(30)})
    outbox.send({"m.large": Report(summary=noise)})

    inbox = Inbox(lambda key: asked.append(key) or xcom.get(key))
    inbox.refresh()
    assert inbox.report_on("m.large").summary == noise
    assert len(asked) == 4


def test_a_long_story_keeps_its_end_and_says_so():
    transcript = Transcript("m.a")
    for letter in "abc":
        transcript.log.info("%s", letter * (MAX_CHARACTERS // 2))

    notice, *kept = (text for _, text in transcript.lines())
    assert notice == "1 earlier line: see the loader's log."
    assert [text[0] for text in kept] == ["b", "c"]


def test_tasks_share_one_poller_and_give_up_on_a_loader_that_gets_no_slot(monkeypatch):
    asked = []
    monkeypatch.setattr(together, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(together, "RESUME_SECONDS", 0)
    monkeypatch.setattr(compat, "xcom_in", lambda *_: None)
    monkeypatch.setattr(compat, "states_in", lambda *_: asked.append(1) or {"load": {"scheduled"}})

    async def first_event(number):
        trigger = together.ReportTrigger("load", "start", f"m.m{number}", ["dag", "run"])
        return [event.payload async for event in trigger.run()]

    async def all_events():
        return await asyncio.gather(*map(first_event, range(100)))

    assert asyncio.run(all_events()) == [["on to a worker"]] * 100
    assert 0 < len(asked) < 50
