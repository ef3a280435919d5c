"""Messages survive the wire, and nothing else passes for one."""

import io
from dataclasses import fields, is_dataclass
from enum import Enum

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlmesh_dag_generator import errors, protocol
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.protocol import messages, requests, results, wire
from sqlmesh_dag_generator.protocol.messages import Fault, Logged, Printed


def test_a_change_to_a_message_raises_the_protocols_version():
    classes = {
        name: [field.name for field in fields(found)] if is_dataclass(found) else [*found]
        for module in (messages, requests, results)
        for name, found in vars(module).items()
        if isinstance(found, type) and (is_dataclass(found) or Enum in found.__mro__[1:])
    }
    assert (protocol.VERSION, digest(classes)[:8]) == (7, "56d1ab28")


@given(st.lists(st.text(st.characters())))
def test_any_text_arrives_as_it_was_sent(texts):
    sent = [Logged(text, 20, text) for text in texts]
    assert list(wire.read(io.BytesIO(b"\n".join(map(wire.encode, sent))))) == sent


@pytest.mark.parametrize(
    "line",
    [b"hunter2", b'["Hunter2", {}]', b'["Logged", {"text": "hunter2"}]', b"[" * 10**5],
    ids=["text", "type", "fields", "deep"],
)
def test_a_line_that_is_no_message_is_refused_unquoted(line):
    with pytest.raises(wire.WireError, match=r"^a line is not a message$"):
        list(wire.read(io.BytesIO(line + b"\n")))


def test_a_message_past_the_limit_is_neither_sent_nor_read():
    with pytest.raises(wire.WireError, match="limit of 64 MiB"):
        wire.encode(Printed("x" * protocol.MAX_MESSAGE_BYTES))
    with pytest.raises(wire.WireError, match="limit of 64 MiB"):
        list(wire.read(io.BytesIO(b"x" * (protocol.MAX_MESSAGE_BYTES + 1))))


def test_every_fault_names_an_error():
    assert all(issubclass(getattr(errors, f.value), errors.SQLMeshDagError) for f in Fault)


def test_a_message_is_a_value_that_cannot_change_and_shows_no_credential():
    from sqlmesh_dag_generator.protocol.messages import Connection
    from sqlmesh_dag_generator.protocol.requests import Bound, Window

    window = Window(2, bound=Bound(3))

    assert {window, Window(2, bound=Bound(3)), Window(2)} == {Window(2), window}
    assert window != Window(2)
    assert repr(Connection({"password": "x"}, "dwh")) == "Connection(name='dwh', expires=False)"
    with pytest.raises(AttributeError, match="cannot assign to field 'end'"):
        window.end = 3
