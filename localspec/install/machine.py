"""Finds this machine's GPUs and their libraries, without llama.cpp's help."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PCI_DISPLAY_CLASS = "0x03"
_WINDOWS_DISPLAY_CLASS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
# By PCI id, and in the order in which a laptop's two GPUs are likely to rank.
_MAKERS = {"10de": "NVIDIA", "1002": "AMD", "8086": "Intel"}
_ANSWER_SECONDS = 30


class NvidiaDriver(NamedTuple):
    cuda: tuple[int, int]  # the newest that it runs
    capabilities: list[float]  # each card's


def gpu_makers() -> list[str]:
    """Whether or not a driver is installed."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return ["Apple"]
    found = {_MAKERS.get(vendor) for vendor in _display_vendors()}
    if shutil.which("nvidia-smi"):  # under WSL the card is not on the bus
        found.add("NVIDIA")
    return [maker for maker in _MAKERS.values() if maker in found]


def nvidia_driver() -> NvidiaDriver | None:
    if not (found := re.search(r"CUDA (?:UMD )?Version: *(\d+)\.(\d+)", _nvidia_smi())):
        return None
    listed = _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    capabilities = [float(each) for each in re.findall(r"^\d+\.\d+$", listed, re.MULTILINE)]
    return NvidiaDriver((int(found[1]), int(found[2])), capabilities)


def has_library(on_linux: str, on_windows: str) -> bool:
    """Whether llama.cpp would find it, where the binding looks."""
    if sys.platform == "win32":
        return any(Path(folder, on_windows).exists() for folder in os.get_exec_path())
    try:
        ctypes.CDLL(on_linux)
    except OSError:
        return False
    return True


def has_compiler() -> bool:
    if sys.platform == "win32":  # Visual Studio's is not on the path
        finder = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer/vswhere.exe")
        if finder.exists():
            return True
    # A Mac has a `c++` that only offers to install one.
    if sys.platform == "darwin" and subprocess.run(["xcode-select", "-p"], capture_output=True).returncode:
        return False
    return any(shutil.which(name) for name in (*os.environ.get("CXX", "").split()[:1], "c++", "g++", "clang++"))


def _nvidia_smi(*arguments: str) -> str:
    try:
        command = ["nvidia-smi", *arguments]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_ANSWER_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _display_vendors() -> list[str]:
    vendors = []
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _WINDOWS_DISPLAY_CLASS) as adapters:
            for index in range(winreg.QueryInfoKey(adapters)[0]):
                with suppress(OSError), winreg.OpenKey(adapters, winreg.EnumKey(adapters, index)) as adapter:
                    identity = str(winreg.QueryValueEx(adapter, "MatchingDeviceId")[0])
                    vendors += re.findall(r"ven_(\w{4})", identity.lower())
    else:
        for device in _PCI_DEVICES.glob("*"):
            with suppress(OSError):
                if (device / "class").read_text().startswith(_PCI_DISPLAY_CLASS):
                    vendors.append((device / "vendor").read_text().strip().removeprefix("0x"))
    return vendors
