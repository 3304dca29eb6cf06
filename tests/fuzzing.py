"""Seeded damage to files. FUZZ_ROUNDS=100 makes each test try a hundred times as many inputs."""

import copy
import json
import os
import random
import signal
import traceback
from pathlib import Path

import pytest

from predictor.errors import PredictorError

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
MOST_MIB = 300
VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 255, 4096, 2**24, 2**31 - 1, 2**32 - 1, 2**63, 10**400),
    *(0.5, -0.0, 1e-320, 1e30, 1e308, float("inf"), float("nan")),
    *("", " ", "a", "a\nb", "\0", "\ud800", "é" * 300, "1", "²", "{{", "../x", "(", "I8", "U16"),
    *([], [[]], [0], [-1], ["a"], [None], [{}], [2**62, 0], {}, {"a\nb": {}}, {"": None}, {"1": 1}),
]
SCRAPS = [
    *(bytes([byte]) for byte in b"\0\1\x7f\x80\xff\n\r\t \"'\\{}[]:,#&*!|>%-?"),
    *(
        b"\xef\xbb\xbf",
        b"\xff" * 8,
        b"9" * 5000,
        b"[" * 5000,
        b"\\ud800",
        b"!!int ",
        b"!!set ",
        b"{% ",
        b"{{ ",
    ),
]


def damage_bytes(data, rng, within=None):
    """Overwrites, inserts, removes or repeats a few bytes, or cuts the end off."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = (rng.randrange(min(within or len(data), len(data)) + 1) for _ in range(2))
        scrap = rng.choice([rng.choice(SCRAPS), rng.randbytes(1), data[other : other + rng.randint(1, 20)]])
        removed = rng.choice([len(scrap)] * 6 + [0] * 3 + [rng.randint(1, 20)] * 2 + [len(data)])
        data[at : at + removed] = scrap
    return bytes(data)


def damage_value(value, rng):
    """Replaces, removes or renames one item of a JSON value, at any depth."""
    root = parent = [copy.deepcopy(value)]
    key = 0
    while isinstance(child := parent[key], dict | list) and child and (parent is root or rng.random() < 0.8):
        parent, key = child, rng.choice(list(child) if isinstance(child, dict) else range(len(child)))
    action = rng.random()
    if action < 0.15 and parent is not root:
        removed = parent.pop(key)
        if action < 0.07 and isinstance(parent, dict):
            parent[str(rng.choice(VALUES))] = removed
    else:
        parent[key] = rng.choice(VALUES)
    return root[0]


def damage_json(data, rng):
    if rng.random() < 0.15:
        return damage_bytes(data, rng)
    return json.dumps(damage_value(json.loads(data), rng)).encode()


def damage_json_lines(data, rng):
    if rng.random() < 0.3:
        return damage_bytes(data, rng)
    lines = damage_value([json.loads(line) for line in data.splitlines()], rng)
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def damage_safetensors(data, rng):
    """Mostly the header, and so that the library still accepts much of it."""
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.3:
        return damage_bytes(data, rng, rng.choice([end, None]))
    header = json.loads(data[8:end])
    entry = header[rng.choice(sorted(name for name, own in header.items() if own.get("shape")))]
    if (action := rng.random()) < 0.3:
        shape = entry["shape"]
        entry["shape"] = rng.choice([shape[::-1], [1, *shape], [*shape, 1], [2, shape[0] // 2, *shape[1:]]])
    elif action < 0.6:
        dtype, narrower = rng.choice([("I32", 1), ("F32", 1), ("BF16", 2), ("U16", 2), ("F8_E4M3", 4)])
        entry |= {"dtype": dtype, "shape": [*entry["shape"][:-1], entry["shape"][-1] * narrower]}
    else:
        header = damage_value(header, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def peak_memory():
    """The most bytes that this process has held since `restart_peak_memory`."""
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) << 10


def restart_peak_memory():
    """Sets the peak back to what is held now, and returns that. An earlier peak would hide a later one."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def _end_hang(number, frame):
    pytest.fail("it hangs")


def fuzz(path, damage, use, count):
    """`use` must return or raise a PredictorError of one line, whatever `damage` did to the file."""
    whole, faults, refusals = path.read_bytes(), {}, 0
    use()
    previous = signal.signal(signal.SIGVTALRM, _end_hang)
    for seed in range(count * ROUNDS):
        path.write_bytes(damage(whole, random.Random(seed)))
        before = restart_peak_memory()
        signal.setitimer(signal.ITIMER_VIRTUAL, 30)  # of this process's own CPU time
        try:
            use()
        except PredictorError as error:
            refusals += 1
            if "\n" in str(error) or len(str(error)) > 2000:
                faults.setdefault(f"not one line: {str(error)[:200]!r}", seed)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            faults.setdefault(f"{error!r:.200} in {_last_place(error)}", seed)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if peak_memory() - before > MOST_MIB << 20:
            faults.setdefault(f"it takes over {MOST_MIB} MiB", seed)
    signal.signal(signal.SIGVTALRM, previous)
    path.write_bytes(whole)
    assert not faults, "\n".join(f"{path.name}, seed {seed}: {fault}" for fault, seed in faults.items())
    assert refusals, "the damage was never noticed"


def _last_place(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if f"{os.sep}predictor{os.sep}" in frame.filename] or frames
    return f"{os.path.basename(ours[-1].filename)}:{ours[-1].lineno}"
