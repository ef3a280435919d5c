"""What a preview costs beside a native plan of the same change."""

from __future__ import annotations

from scripts.bench.lab import Lab
from scripts.bench.report import Table

NATIVE, OURS = "`sqlmesh plan dev`", "`--preview`, with its diff"


def preview(lab: Lab) -> Table:
    size = 30 if lab.quick else 1000
    table = Table("wall", f"One changed model among {size:,}")
    project = lab.project(size, deployed=True)
    name = [name for name, kind in project.kinds.items() if "INCREMENTAL" in kind][-1]
    file = project.path / f"models/{name.replace('.', '/')}.sql"
    text = file.read_text()
    for turn in range(2 if lab.quick else 4):
        commands = {
            NATIVE: ["sqlmesh", "plan", f"dev{turn}", "--auto-apply", "--no-prompts"],
            OURS: ["sqlmesh-dag-gen", "--preview"],
        }
        for number, (label, command) in enumerate(commands.items()):
            # Each gets a change of its own, or the second would find the table built.
            file.write_text(text.replace("p0.m0::INT", f"(p0.m0 + {turn}{number})::INT"))
            cost = lab.time(command, cwd=project.path)
            if turn:
                table.add(label, cost)
    file.write_text(text)
    table.ratio_by_turn(OURS, NATIVE, at_most=1.25)
    return table
