"""Machines that this one is not."""

from llmhelper.hardware.device import Device
from llmhelper.hardware.machine import Machine
from llmhelper.hardware.system import System

LINUX = System("linux", "x64", glibc=(2, 39))
WINDOWS = System("windows", "x64", (10, 0, 26100))
_NEWEST_CUDA = {470: (11, 4), 535: (12, 2), 550: (12, 4), 570: (12, 8), 580: (13, 0), 610: (13, 4)}


def nvidia(capability, driver=610):
    return Device("nvidia", f"a {capability} card", capability, driver=(driver, 1), newest_cuda=_NEWEST_CUDA[driver])


def machine(*devices, system=LINUX, **more):
    return Machine(system, devices, **more)


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def tools(folder, monkeypatch, **scripts):
    """Leave nothing on PATH but these shell scripts."""
    folder.mkdir(exist_ok=True)
    for name, script in scripts.items():
        path = folder / {"npu_smi": "npu-smi", "cxx": "c++"}.get(name, name)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
