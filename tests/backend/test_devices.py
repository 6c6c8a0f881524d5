import os

import psutil
import pytest

from localspec.backend import cores, devices


@pytest.mark.parametrize(
    ("allowed", "limits", "expected"),
    [
        (16, {}, 8),
        (3, {}, 3),
        (16, {"cpu.max": "max 100000"}, 8),
        (16, {"cpu.max": "250000 100000"}, 3),
        (16, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        (16, {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_threads_default_to_the_physical_cores_that_may_be_used(tmp_path, monkeypatch, allowed, limits, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in limits.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(devices, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(cores, "performance_cores", lambda: None)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    assert devices.default_threads() == expected
