"""A project in which several things are wrong at once, for the status page to explain."""

from tests.support.projects import BY_TIME, HOURS, carries, feed, reads, ticks

#: The model m.spoilt has a NULL from this day on.
_SPOILT = "SELECT ts::TIMESTAMP AS ts, (CASE WHEN ts < '%s' THEN 1 END)::INT AS v FROM " + HOURS
WATCH = {"select": "raw.feed", "column": "ts", "lag_minutes": 60, "timeout_minutes": 0}
MARKUP = "<img src=x onerror=alert(1)>"


def models(spoilt_from):
    return {
        "m.spoilt": (
            f"{BY_TIME}, owner ops, tags core, audits not_null(columns := v)",
            _SPOILT % spoilt_from,
        ),
        "m.child": carries("m.spoilt", "owner finance, tags core"),
        "m.grandchild": reads("m.child", "owner finance", kind="kind FULL"),
        "m.fed": carries("raw.feed", "owner ops"),
        "m.holed": ticks(),
        "m.fine": ticks(f"owner '{MARKUP}'"),
    }


def deploy(project, through, hole):
    """Loads all up to `through`, which is all that the source has. m.holed then lacks `hole`."""
    feed(project, through).plan(execution_time=through)
    with project.native(load=False) as context:
        state = context.state_sync
        snapshots = state.get_snapshots(state.get_environment("prod").snapshots).values()
        [holed] = (snapshot for snapshot in snapshots if snapshot.node.name == "m.holed")
        state.remove_intervals([(holed, hole)])
        # As if it had been deployed before the hole, which a run would otherwise fill.
        state.unpause_snapshots([holed], hole[0] - 1)
    project.sql(
        f"DELETE FROM {holed.table_name()} WHERE EXTRACT(EPOCH FROM ts) * 1000 "
        f"BETWEEN {hole[0]} AND {hole[1] - 1}"
    )
    return project
