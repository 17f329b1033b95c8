"""Free memory is the least that the machine and any control group above the process allow."""

import pytest

from diskreplay.native import memory

MACHINE = {"proc/meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB\nHugePages_Free: 0\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "5000\n",
    "sys/fs/cgroup/job/memory.current": "4000\n",
    "sys/fs/cgroup/job/memory.stat": "file 900\nshmem 600\nactive_file 100\ninactive_file 200\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
}


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 0),
        (MACHINE, 8192),
        (MACHINE | VERSION_2, 1300),
        (MACHINE | VERSION_1_IN_A_CONTAINER, 2050),
    ],
)
def test_free_memory_follows_the_tightest_limit(files, free, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    assert memory.free_bytes() == free
