import json
import runpy
import sys
from pathlib import Path

import numpy as np
import soundfile

from tests.http_server import serve

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "speech_from_urls.py")


def test_a_resumed_run_gives_the_same_batches_and_fetches_only_those(tmp_path, monkeypatch, capsys):
    main = runpy.run_path(EXAMPLE)["main"]

    def run(*flags):
        server.reset()
        monkeypatch.setattr(sys, "argv", [EXAMPLE, str(tmp_path / "clips.jsonl"), "--longest", "1.25", *flags])
        main()
        return capsys.readouterr().out.splitlines(), [request["name"] for request in server.requests]

    with serve(tmp_path) as server:
        with open(tmp_path / "clips.jsonl", "w") as manifest:
            for n in range(1, 15):
                soundfile.write(tmp_path / f"{n}.flac", np.sin(np.arange(800 * n)) / 2, 8000)
                print(json.dumps({"audio": server.url(f"{n}.flac"), "text": "A" * n, "seconds": n / 10}), file=manifest)
        steps, fetched = run()
        resumed_steps, resumed_fetched = run("--resume-at", "2")

    assert sorted(fetched) == sorted(f"{n}.flac" for n in range(1, 13))
    assert sum("spectrograms [4, 121, 201], labels [4, 12]" in step for step in steps) == 1  # 1.2 s at 16 kHz
    assert len(steps) == 3
    assert resumed_steps == steps[2:]
    assert sorted(resumed_fetched) == sorted(fetched[8:])
