import argparse

from scripts.bench import following, page, previewing, processes, report, runs, saving, tenancy
from scripts.bench.lab import Lab
from scripts.workbench import ROOT
from tests.support import servers

PAGE = ROOT / "docs/benchmarks.md"
#: Those of the manual, which run when none is named.
USUAL = [
    *(processes.parse, processes.task, runs.hundred, runs.thousand),
    *(tenancy.triggerer, saving.unchanged, saving.gaps),
]
#: For those who work on these parts. Their tables are only printed.
ON_REQUEST = [
    *(processes.runners, processes.observe, processes.idle, processes.cold),
    *(runs.mostly_idle, runs.waiting, previewing.preview, page.page),
    *(following.arrive, following.deployed_parse, following.deployed_arrive),
]
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (*USUAL, *ON_REQUEST)}

parser = argparse.ArgumentParser("make bench BENCH=")
parser.add_argument("names", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}")
parser.add_argument("--quick", action="store_true", help="tiny projects, and the docs untouched")
parser.add_argument("--baseline", default="f60282e", help="the commit to compare a parse with")
given = parser.parse_args()
if unknown := set(given.names) - BENCHMARKS.keys():
    parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")

with servers.postgres() as postgres:
    lab = Lab(ROOT / ".work/bench", postgres, given.quick, given.baseline)
    for benchmark in [BENCHMARKS[name] for name in given.names] or USUAL:
        table = benchmark(lab)
        print(table, *table.missed, "", sep="\n", flush=True)
        if benchmark in USUAL and not given.quick:
            report.put(PAGE, benchmark.__name__, table)
if not given.quick:
    (ROOT / "docs/images/benchmarks.svg").write_text(report.chart(PAGE))
