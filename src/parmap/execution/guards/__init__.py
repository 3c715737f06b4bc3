"""What makes a worker safe and fast, whatever state its parent is in.

In the parent, `find_hazards` gathers facts, `choose_start_method` decides, and `plan_repair` writes down what a
worker must do first. In the worker, `Repair.apply` does it. The guards import no library that they guard against:
they look in `sys.modules` and at the shared libraries that are already loaded.
"""

from parmap.execution.guards.cpus import usable_cpus
from parmap.execution.guards.hazards import Hazard, choose_start_method, find_hazards
from parmap.execution.guards.repair import Repair, plan_repair, repair_forked_child
from parmap.execution.guards.seeding import Seeder, preserved_generators

__all__ = [
    "Hazard",
    "Repair",
    "Seeder",
    "choose_start_method",
    "find_hazards",
    "plan_repair",
    "preserved_generators",
    "repair_forked_child",
    "usable_cpus",
]
