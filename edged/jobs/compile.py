"""From a prepared model to a plan whose engines are in the cache."""

from __future__ import annotations

from pathlib import Path

from edged.compiler.oracle import open_oracle
from edged.errors import EdgedError
from edged.graph.partition.check import flaw_in
from edged.graph.partition.placement import Placer
from edged.jobs.compilation.assembly import assemble
from edged.jobs.compilation.drawings import Drafter
from edged.jobs.compilation.journal import Journal
from edged.jobs.compilation.meter import Meter
from edged.jobs.compilation.search import GraphRewritten, Search
from edged.jobs.compilation.study import Study
from edged.jobs.compilation.workshop import NeedsFreshProcess, Workshop
from edged.jobs.report import Report
from edged.plan import Plan
from edged.store.layout import Store
from edged.tasks import CompileTask


def run(task: CompileTask, report: Report) -> Plan | None:
    store, meter = Store(Path(task.state_dir)), Meter(report)
    oracle, journal = open_oracle(task.target), Journal(task, store.notes)
    workshop = Workshop(task, store, journal, report)
    study = Study(task, journal, meter)
    while True:
        facts, rewrites = study.facts()
        drafter = Drafter(task, Placer(facts, oracle.boundary_types))
        try:
            found = Search(oracle, drafter, workshop, journal, meter).run()
            break
        except GraphRewritten:
            continue
        except NeedsFreshProcess:
            return None
    plan = assemble(drafter, found, rewrites)
    if flaw := flaw_in(plan, facts.flow.model.graph):
        raise EdgedError(f"edged made a faulty plan, and will not use it: {flaw}")
    journal.close()
    meter.building("finishing the plan", 1)
    return plan
