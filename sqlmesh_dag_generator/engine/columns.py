"""What a model's SQL shows about the columns that it reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Optional

from sqlglot import Dialect, exp
from sqlglot.optimizer.scope import Scope, traverse_scope, walk_in_scope
from sqlmesh.core.dialect import normalize_model_name

from sqlmesh_dag_generator.common.formatting import unquoted

#: Names of columns. None stands for all, or for ones that are not known.
Columns = Optional[set[str]]
#: Columns that engines have in every table, beside those that begin with an underscore.
_IMPLICIT = {"rowid", "ctid", "xmin", "xmax", "tableoid", "user", "sysdate"}


def _query(model: Any) -> exp.Query | None:
    query = model.render_query() if model.is_sql else None
    return query if isinstance(query, exp.Query) else None


def _name(table: exp.Table, model: Any) -> str | None:
    if not isinstance(table.this, exp.Identifier):
        return None
    return normalize_model_name(table, model.default_catalog, model.dialect)


def _own_columns(node: Any) -> list[exp.Column]:
    """Leaves out those of subqueries."""
    return [
        each for each in walk_in_scope(node) if isinstance(each, exp.Column) and not each.is_star
    ]


def missing_columns(model: Any, models: Mapping[str, Any]) -> list[str]:
    """Returns the columns that it reads of the project's other models, and that those lack."""
    # SQLMesh has resolved all columns, unless a parent's are unknown or it has complained.
    are_known = all(n in models and models[n].columns_to_types for n in model.depends_on)
    if (are_known and not model.violated_rules_for_query) or models.keys().isdisjoint(
        model.depends_on
    ):
        return []
    query = _query(model)
    implicit = _IMPLICIT | {n.lower() for n in Dialect.get_or_raise(model.dialect).PSEUDOCOLUMNS}

    def outputs(source: Any) -> tuple[Columns, list[str]]:
        """Also names the models that they come from unchanged."""
        if isinstance(source, exp.Table):
            parent = models.get(_name(source, model) or "")
            if (
                not parent
                or parent.kind.is_external
                or source.alias_column_names
                or parent is model
            ):
                return None, []
            known = parent.columns_to_types
            is_whole = known and not source.args.get("pivots")
            return {*map(str.lower, known)} if is_whole else None, [unquoted(parent.name)]
        select = source.expression
        if not isinstance(select, exp.Select) or source.outer_columns or not select.is_star:
            return None, []
        names, parents = {name.lower() for name in select.named_selects}, list[str]()
        for _, inner in source.selected_sources.values():
            more, behind = outputs(inner)
            if more is None or any(star.args.get("rename") for star in select.find_all(exp.Star)):
                return None, []
            names, parents = names | more, parents + behind
        return names, parents

    missing = set()
    for scope in traverse_scope(query) if query else ():
        select = scope.expression
        if not isinstance(select, exp.Select) or scope.pivots:
            continue
        sources = {alias: outputs(found) for alias, (_, found) in scope.selected_sources.items()}
        visible, outer = [*sources.values()], scope
        while outer.is_subquery and outer.parent:
            outer = outer.parent
            visible += [outputs(found) for _, found in outer.selected_sources.values()]
        # What a comprehension binds looks like a column.
        bound = {each.expression.name.lower() for each in select.find_all(exp.Comprehension)}
        # A column in USING belongs to the joined table, and to one before it.
        using = [
            exp.column(each.name, table)
            for join in select.args.get("joins") or ()
            for each in join.args.get("using") or ()
            for table in (join.alias_or_name, *([*sources][:1] if len(sources) == 2 else ()))
        ]
        aliases = {each.alias.lower() for each in select.selects if isinstance(each, exp.Alias)}
        for column in (*_own_columns(select), *using):
            name = column.name.lower()
            if column.table:
                candidates = [sources[column.table]] if column.table in sources else []
            else:
                own = column.find_ancestor(exp.Alias)
                is_alias = name in aliases and not (own and own.alias.lower() == name)
                is_other = is_alias or name in bound or column.name in sources
                is_lateral = select.args.get("laterals") or select.find_ancestor(exp.Lateral)
                candidates = [] if is_other or is_lateral else visible
            is_implicit = name in implicit or name.startswith(
                ("_", "metadata$", "current_", "session_user")
            )
            if is_implicit or not candidates:
                continue
            if all(known is not None and name not in known for known, _ in candidates):
                parents = " or ".join(sorted({p for _, behind in candidates for p in behind}))
                missing.add(f"{column.name} of {parents}")
    return sorted(missing)


def edited_columns(new: Any, old: Any) -> Columns:
    """Returns the columns whose own expression differs. All, if anything else does."""
    queries = _query(new), _query(old)
    if not all(isinstance(query, exp.Select) for query in queries) or new.kind != old.kind:
        return None
    rests = [query.copy() for query in queries if query]
    after, before = ({each.alias_or_name: each for each in rest.selects} for rest in rests)
    edited = {name for name in {*after, *before} if after.get(name) != before.get(name)}
    regroups = edited & _keys(new) or any(_decides_rows(rest, edited) for rest in rests)
    for rest in rests:
        rest.set("expressions", [])
    return edited if edited and rests[0] == rests[1] and not regroups else None


def _decides_rows(select: Any, names: set[str]) -> bool:
    """Whether other values in these columns of its result can make it give other rows."""
    chosen = [each for each in select.selects if each.alias_or_name in names]
    if select.args.get("distinct") or any(each.find(exp.Explode, exp.Unnest) for each in chosen):
        return bool(chosen)
    if select.args.get("group") and any(not each.find(exp.AggFunc) for each in chosen):
        return True
    clauses = filter(None, map(select.args.get, ("having", "qualify", "order")))
    return any(c.name in names and not c.table for each in clauses for c in _own_columns(each))


def affected_columns(model: Any, changed: Callable[[str], Columns]) -> Columns:
    """Returns its columns that depend on the changed ones of its parents. All, if its rows do."""
    if all(changed(parent) == set() for parent in model.depends_on):
        return set()
    query, found = _query(model), dict[int, Columns]()
    if not query:
        return None
    for scope in traverse_scope(query):
        found[id(scope.expression)] = _affected_in(scope, model, changed, found)
    own = found.get(id(query))
    return None if own and own & _keys(model) else own


def _keys(model: Any) -> set[str]:
    """SQLMesh itself filters by the time column, and merges by the unique key."""
    keys = [*model.unique_key, *([model.time_column.column] if model.time_column else [])]
    return {column.name for key in keys for column in key.find_all(exp.Column)}


def _affected_in(
    scope: Scope, model: Any, changed: Callable[[str], Columns], found: dict[int, Columns]
) -> Columns:
    select = scope.expression
    if not isinstance(select, exp.Select):
        parts = (found.get(id(each.expression)) for each in scope.union_scopes)
        return set() if scope.union_scopes and all(part == set() for part in parts) else None
    if any(found.get(id(inner.expression)) != set() for inner in scope.subquery_scopes):
        return None
    inputs: dict[str, set[str]] = {}
    for alias, (_, source) in scope.selected_sources.items():
        if isinstance(source, Scope):
            own = found.get(id(source.expression))
        else:
            own = changed(_name(source, model) or "")
        if own is None:
            return None
        inputs[alias] = own
    anywhere = {name for own in inputs.values() for name in own}

    def reads_changed(node: Any) -> bool:
        return any(c.name in inputs.get(c.table, anywhere) for c in _own_columns(node))

    rest = select.copy()
    for key in ("expressions", "with", "with_"):
        rest.set(key, None)
    names = {each.alias_or_name for each in select.selects if reads_changed(each)}
    joined_by = (
        each.name for join in rest.args.get("joins") or () for each in join.args.get("using") or ()
    )
    if anywhere.intersection(joined_by) or reads_changed(rest) or _decides_rows(select, names):
        return None
    return names | anywhere if select.is_star else names
