import os

import pytest

from predictor import PredictorError
from predictor.ops.machine import free_memory, reserve_memory, usable_cores

V2, V1 = "0::/a/b\n", "4:memory:/a\n3:cpu,cpuacct:/a\n1:name=systemd:/\n"


def fake_root(root, membership, groups, others):
    files = {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in groups.items()}, **others}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def v1_quota(quota):
    return {"cpu,cpuacct/a/cpu.cfs_quota_us": quota, "cpu,cpuacct/a/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("affinity", "membership", "groups", "cores"),
    [
        (range(16), "", {}, 8),
        ({0, 8, 1}, "", {}, 2),
        ({20, 21, 22}, "", {}, 3),
        (range(16), V2, {"a/b/cpu.max": "max 100000"}, 8),
        (range(16), V2, {"a/b/cpu.max": "600000 100000", "a/cpu.max": "250000 100000"}, 2),
        (range(16), V2, {"cpu.max": "10000 100000"}, 1),
        (range(16), V1, v1_quota("300000"), 3),
        (range(16), V1, v1_quota("-1"), 8),
    ],
)
def test_cores_are_physical_and_within_affinity_and_quota(
    tmp_path, monkeypatch, affinity, membership, groups, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity), raising=False)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    topology = {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}\n" for cpu in range(16)}
    assert usable_cores(fake_root(tmp_path, membership, groups, topology)) == cores


@pytest.mark.parametrize(
    ("membership", "groups", "free"),
    [
        ("", {}, 1_024_000),
        (V2, {"a/b/memory.max": "max"}, 1_024_000),
        (V2, {"a/memory.max": "5000", "a/memory.stat": "anon 1000\nfile 3000\n"}, 4000),
        (V2, {"memory.max": "5000", "memory.stat": "anon 6000\n"}, 0),
        (V1, {"memory/a/memory.limit_in_bytes": "5000", "memory/a/memory.stat": "total_rss 2000"}, 3000),
    ],
)
def test_free_memory_respects_the_container(tmp_path, membership, groups, free):
    meminfo = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n"}
    assert free_memory(fake_root(tmp_path, membership, groups, meminfo)) == free


def test_a_system_without_proc_still_has_memory(tmp_path):
    assert free_memory(tmp_path) > 2**27


def test_refused_memory_is_one_line():
    with pytest.raises(PredictorError, match=r"refused.*kv_cache_memory"):
        reserve_memory(2**60)
