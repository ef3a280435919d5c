import json
import multiprocessing
import threading
import time

from sqlmesh_dag_generator.config.observer import SinkConfig
from sqlmesh_dag_generator.reporting.events import QUEUE_SIZE, Sink, Stream, open_sink
from sqlmesh_dag_generator.reporting.text_records import MAX_TOTAL_BYTES, Output


def append_many(path):
    sink = open_sink(SinkConfig(type="jsonl", path=path))
    stream = Stream([sink], {"padding": "x" * 20_000})
    for _ in range(300):
        stream.publish("statement_started", {}, {})
    sink.close(time.monotonic() + 60)


def test_several_processes_appending_to_one_file_tear_no_line(tmp_path):
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        pool.map(append_many, [tmp_path / "events.jsonl"] * 4)
    with (tmp_path / "events.jsonl").open() as lines:
        assert len({json.loads(line)["event_id"] for line in lines}) == 1200


def test_a_flood_into_a_stalled_sink_is_bounded_keeps_failures_and_adds_up():
    released, delivered = threading.Event(), []
    sink = Sink("stalled", lambda line: released.wait() and delivered.append(json.loads(line)))
    stream = Stream([sink], {})

    for number in range(20_000):
        stream.publish("statement_" + ("started", "completed")[number % 2], {}, {})
        if number % 40 == 0:
            stream.publish("statement_failed", {}, {})
    released.set()
    sink.close(time.monotonic() + 60)

    kinds = [event["event_type"] for event in delivered]
    assert len(delivered) <= QUEUE_SIZE + 1
    assert kinds.count("statement_failed") == 500
    assert kinds.count("statement_started") <= 1
    assert delivered == sorted(delivered, key=lambda event: event["invocation_sequence"])
    assert (sink.accepted, sink.delivered) == (20_500, len(delivered))
    assert sink.accepted == sink.delivered + sink.failed + sink.dropped


def test_command_output_comes_in_bounded_records_with_a_record_of_what_was_lost():
    records = []
    output = Output(Stream([lambda event, _: records.append(event["payload"])], {}), str)

    output("console", "\x1b[31mé\x1b[0m" + "日" * 2_000_000)
    output.close()

    *texts, lost = records
    sizes = [len(record["text"].encode()) for record in texts]
    assert texts[0]["text"].startswith("é日")
    assert max(sizes) <= 64 * 1024
    assert sum(sizes) <= MAX_TOTAL_BYTES
    assert sum(sizes) + lost["bytes"] == 6_000_002
