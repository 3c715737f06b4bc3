import multiprocessing
import os

from parmap.system import files, launching
from parmap.system.channel import ParentEnd, wait_for_any
from parmap.system.link import Link

CHILD = """
import os
from parmap.system.channel import WorkerEnd

end.attach()
os.write(end.file, b"note")
WorkerEnd(end.connection).send(b"last words")
os._exit(7)
"""


def test_what_a_child_sent_and_wrote_can_be_read_after_its_sudden_end():
    file = files.anonymous_file("test")
    link = Link("multiprocessing", file)
    process = multiprocessing.Process(target=exec, args=(CHILD, {"end": link.child_end}))
    launching.prepare("multiprocessing", "spawn")
    launching.start(process, "multiprocessing", "spawn")
    link.started(process.pid)
    parent = ParentEnd(link.socket)
    process.join()

    assert wait_for_any([parent], 100) == {parent}
    assert (process.exitcode, parent.receive(), files.read_at(file, 9, 0)) == (7, [b"last words"], b"note")
    link.close()
    os.close(file)
