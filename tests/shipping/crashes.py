"""`python -m tests.shipping.crashes FOLDER`: rebuilds one artifact many times, and ends each build another way.

Each build is a forked child, so PyTorch starts once. Prints what every ending left behind, as JSON.
"""

import itertools
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import torch

import toolchain
from tests.support import export
from toolchain.artifact.reader import Artifact
from toolchain.trace.record.folder import read_trace_files

_STEPS = ("os.link", "os.rename", "os.mkdir", "subprocess.Popen")  # audit events
_FINISHED, _REFUSED, _INTERRUPTED, _CRASHED = range(4)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def signal_at(step, number):
    count = itertools.count()
    sys.addaudithook(lambda event, _: event in _STEPS and next(count) == step and os.kill(os.getpid(), number))


def start_build(program, folder, prepare):
    if child := os.fork():
        return child
    status = _CRASHED
    try:
        prepare()
        toolchain.build(program, folder / "m.tc")
        status = _FINISHED
    except toolchain.BuildError:
        status = _REFUSED
    except KeyboardInterrupt:
        status = _INTERRUPTED
    finally:
        os._exit(status)


def ending(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return "killed" if status < 0 else ("finished", "refused", "interrupted", "crashed")[status]


def main(root):
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    os.environ["TMPDIR"] = str(root)
    programs = {
        "old": export(torch.neg, (torch.ones(3),)),
        "new": export(torch.nn.Linear(256, 256), (torch.ones(256),)),
    }
    for name, program in programs.items():
        toolchain.build(program, root / name / "m.tc")
    known = {name: contents(root / name) for name in programs}
    work = root / "work"

    def attempt(*builds):
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(root / "old", work)
        endings = [ending(child) for child in [start_build(program, work, prepare) for program, prepare in builds]]
        left = contents(work)
        try:
            with Artifact(work / "m.tc") as artifact:
                accepted = bool(read_trace_files(work / "m.trace", artifact.manifest.build_id))
        except toolchain.ArtifactError:
            accepted = False

        def origin(prefix):
            names = [name for name in known["old"] if name.startswith(prefix)]
            return next((k for k, files in known.items() if all(left.get(n) == files[n] for n in names)), "mixed")

        found = {"artifact": origin("m.tc"), "trace": origin("m.trace"), "trace_accepted": accepted}
        return {"ending": " ".join(endings), **found, "litter": len(left.keys() - known["old"].keys())}

    def sweep(number):
        for step in itertools.count():
            yield (result := attempt((programs["new"], lambda step=step: signal_at(step, number))))
            if result["ending"] == "finished":
                return

    def full_at(limit):
        return attempt((programs["new"], lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))))

    def racing(cache):
        def prepare():
            os.environ["TC_CACHE_DIR"] = str(root / cache)

        return attempt(*((program, prepare) for program in programs.values()))

    size = len(known["new"]["m.tc"])
    return {
        "kill": list(sweep(signal.SIGKILL)),
        "interrupt": list(sweep(signal.SIGINT)),
        "full": [full_at(limit) for limit in (0, 1000, size // 2, size - 1000, size - 1)],
        "race": [racing("shared cache") for _ in range(4)],  # the first finds it empty
    }


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]))))
