"""A log's SQL is in lines, and means what the warehouse was sent."""

import pytest
import sqlglot
from hypothesis import given
from hypothesis import strategies as st

from sqlmesh_dag_generator.reporting.sql_lines import WIDTH, in_lines


def test_each_clause_has_a_line_and_a_subquery_is_indented():
    columns = ", ".join(f'"column_{number}"' for number in range(12))
    inner = 'SELECT EXTRACT(DAY FROM "ts") AS "d" FROM "a" LEFT JOIN "b" ON 1 = 1'
    sql = f"""INSERT INTO "t" SELECT {columns} FROM ({inner}) AS "q" WHERE "d" = 'a, b FROM c'"""

    lines = in_lines(sql).splitlines()

    assert lines[0] == 'INSERT INTO "t"'
    assert lines[-4:] == [
        'FROM (SELECT EXTRACT(DAY FROM "ts") AS "d"',
        '  FROM "a"',
        '  LEFT JOIN "b" ON 1 = 1) AS "q"',
        """WHERE "d" = 'a, b FROM c'""",
    ]
    assert max(map(len, lines)) <= WIDTH


WORDS = st.sampled_from(["SELECT", "FROM", "a,", "AND", "(", ")", "LEFT JOIN", "x" * 40])
TEXT = st.lists(WORDS | st.sampled_from([*"'\"`\\[]#", "$$", "--", "/*", "*/"])).map(" ".join)


@pytest.mark.parametrize("dialect", ["postgres", "mysql", "bigquery", "snowflake", "tsql"])
@given(st.lists(WORDS | st.tuples(st.booleans(), TEXT), min_size=8))
def test_no_token_changes(dialect, parts):
    def written(is_name, text):
        node = sqlglot.exp.to_identifier(text, True) if is_name else sqlglot.exp.convert(text)
        return node.sql(dialect)

    def tokens(sql):
        return [token.text for token in sqlglot.tokenize(sql, dialect)]

    sql = " ".join(part if isinstance(part, str) else written(*part) for part in parts)
    try:
        before = tokens(sql)
    except sqlglot.TokenError:
        before = None

    assert in_lines(sql).split() == sql.split()
    assert before is None or tokens(in_lines(sql)) == before
