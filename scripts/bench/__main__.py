import argparse

from scripts.bench import following, page, previewing, processes, report, scheduled, together
from scripts.bench.lab import Lab
from scripts.workbench import ROOT
from sqlmesh_dag_generator import is_airflow_3
from tests.support import servers

PAGE = ROOT / "docs/benchmarks.md"
#: The peer loads nothing on Airflow 3.
ON_AIRFLOW_2 = [processes.parse, processes.task, scheduled.run]
ON_AIRFLOW_3 = [
    *(processes.runners, processes.observe, processes.idle, processes.cold),
    *(scheduled.skip, scheduled.arrive),
    *(together.default, together.together, together.together_large, together.together_waiting),
    *(following.deployed_parse, following.deployed_arrive, page.page),
    previewing.preview,
]
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (*ON_AIRFLOW_2, *ON_AIRFLOW_3)}

parser = argparse.ArgumentParser("make bench BENCH=")
parser.add_argument("names", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}")
parser.add_argument("--quick", action="store_true", help="tiny projects, and the docs untouched")
given = parser.parse_args()
if unknown := set(given.names) - BENCHMARKS.keys():
    parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")

fitting = ON_AIRFLOW_3 if is_airflow_3() else ON_AIRFLOW_2
names = [name for name in given.names or BENCHMARKS if BENCHMARKS[name] in fitting]
if not names:
    parser.exit()

with servers.postgres() as postgres:
    lab = Lab(ROOT / ".work/bench", postgres, given.quick)
    for name in names:
        table = BENCHMARKS[name](lab)
        print(table, *table.missed, "", sep="\n", flush=True)
        if not given.quick:
            report.put(PAGE, name, table)
if not given.quick:
    (ROOT / "docs/images/benchmarks.svg").write_text(report.chart(PAGE))
