"""Records what a job's calls really use, which reading their code cannot tell, and checks later that it is unchanged.

    in each worker                              in the caller
    variables.py ─┐
    modules.py   ─┼─► Recorder ═══ commits ═══► Witness ─► journal ─► settled() ─► the entry's record ─► changes()
    opening.py   ─┘                    named.py ──┘

The three files on the left hold the hooks. `named.py` finds the files that compiled code may read, which no hook sees.
To add a kind of thing, name it in `kinds.py`, `note` it where it is used, and give it a check in `records.py`.
"""

from parmap.usage import hooks, modules, opening, variables
from parmap.usage.kinds import MEDIA, Used
from parmap.usage.recorder import Recorder, declared, is_recording, note, replay
from parmap.usage.records import changes, settled, still_holds
from parmap.usage.variables import steady_variables
from parmap.usage.witness import Witness

hooks.HOOKS += [*variables.HOOKS, *modules.HOOKS, *opening.HOOKS]
hooks.TRIPWIRES += opening.TRIPWIRES
hooks.AUDITS |= opening.AUDITS

__all__ = [
    "MEDIA",
    "Recorder",
    "Used",
    "Witness",
    "changes",
    "declared",
    "is_recording",
    "note",
    "replay",
    "settled",
    "steady_variables",
    "still_holds",
]
