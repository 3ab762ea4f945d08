"""Opens the backends that a `LoadModel` command names."""

from edged.runtime.backend import Backend
from edged.runtime.fallback import open_fallback
from edged.schema.plan import ExecutionMode, Plan, RuntimeOptions
from edged.schema.runner import LoadModel


def open_whole(command: LoadModel, options: RuntimeOptions) -> Backend:
    return open_fallback(command.model_file, command.provider, options, command.priority)


def open_engines(command: LoadModel, options: RuntimeOptions) -> Backend:
    from edged.runtime.branches import BranchBackend
    from edged.runtime.executor import PlanBackend, open_plan

    def open_one(plan: Plan, mode: ExecutionMode) -> PlanBackend:
        return open_plan(plan, command.provider, options, mode=mode, priority=command.priority)

    plan = command.plan
    assert plan is not None
    return BranchBackend(plan, open_one) if plan.flag else open_one(plan, command.mode)
