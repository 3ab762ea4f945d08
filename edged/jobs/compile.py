"""From a prepared model to a plan whose engines are in the cache."""

from __future__ import annotations

import contextlib
from pathlib import Path

from edged.compiler.oracle import open_oracle
from edged.errors import EdgedError
from edged.graph.partition.check import flaw_in
from edged.graph.partition.placement import Placer
from edged.jobs.compilation.assembly import assemble
from edged.jobs.compilation.drawings import Drafter
from edged.jobs.compilation.journal import Journal
from edged.jobs.compilation.meter import Meter
from edged.jobs.compilation.search import Found, GraphRewritten, Lost, Search
from edged.jobs.compilation.study import Study
from edged.jobs.compilation.workshop import NeedsFreshProcess, Workshop, WouldBuild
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
        search = Search(oracle, drafter, workshop, journal, meter)
        try:
            found = _as_split_before(search, journal) or search.run()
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


def _as_split_before(search: Search, journal: Journal) -> Found | None:
    """Engines that were split under a lower limit stay in use for as long as all of them are in the cache."""
    if not journal.has_old_shortages():
        return None
    journal.honours_old_shortages = True
    try:
        with contextlib.suppress(WouldBuild):
            found = search.run()
            if not any(isinstance(fate, Lost) for fates in found.fates.values() for fate in fates):
                return found
        return None
    finally:
        journal.honours_old_shortages = False
