"""A Python for 64-bit Arm with Strata's dependencies, in a folder, run by qemu. The system itself is left as it is."""

import shlex
import shutil
import tomllib
from pathlib import Path

from tests.platforms import wheels
from tests.support.native import call
from tests.support.program import ROOT

CROSS_COMPILING = (
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
)
_PROCESSOR = "max,sve=off,sme=off,pauth=off"  # without what a Mac's ggml doesn't use, which is slow to emulate
_LIKE_A_MAC = ("-DGGML_CPU_ARM_ARCH=armv8.6-a+dotprod+fp16+i8mm", "-DGGML_OPENMP=OFF")
_QUICK_TO_BUILD = (
    "-DCMAKE_C_FLAGS_RELEASE=-DNDEBUG",
    "-DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG",
    f"-DCMAKE_PROJECT_ggml_INCLUDE={Path(__file__).with_name('arm_ggml.cmake')}",
)
_VERSIONS = "import platform; print(platform.python_version(), platform.libc_ver()[1])"


def llama_wheel(folder):
    kept = folder / f"wheel-{wheels.PINNED_VERSION}"
    if not kept.exists():
        tools = wheels.build_tools(folder) | {"SKBUILD_INSTALL_STRIP": "false"}
        source = wheels.unpack_source(folder / "source", tools)
        wheel = wheels.build_wheel(source, tools, *CROSS_COMPILING, *_LIKE_A_MAC, *_QUICK_TO_BUILD)
        call("wheel", "tags", "--remove", "--platform-tag=linux_aarch64", wheel, env=tools)  # it has this machine's
        wheel.parent.rename(kept)
        shutil.rmtree(folder / "source")
    return next(kept.glob("*.whl"))


def unpack_system(folder):
    """Returns a root folder with Debian's Python for Arm. apt gets lists of its own, with nothing installed."""
    root, apt = folder / "root", folder / "apt"
    if root.exists():
        return root
    for name in ("lists/partial", "archives/partial"):
        (apt / name).mkdir(parents=True, exist_ok=True)
    (apt / "status").touch()
    (apt / "settings").write_text(
        "#clear APT::Update; #clear APT::Architectures;\n"  # the first holds the system's hooks
        'APT::Architecture "arm64"; APT::Architectures { "arm64"; };\n'
        f'Dir::State "{apt}"; Dir::State::status "{apt}/status"; Dir::Cache "{apt}";\n'
    )
    apt_get = ("apt-get", "--config-file", apt / "settings", "--yes")
    call(*apt_get, "update")
    call(*apt_get, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for package in apt.glob("archives/*.deb"):
        call("dpkg-deb", "--extract", package, apt / "root")
    (apt / "root").rename(root)
    shutil.rmtree(apt)
    return root


def emulator(root):
    return ("qemu-aarch64", "-cpu", _PROCESSOR, "-L", str(root))


def write_python(root):
    """A script that Python takes for its own executable, so that its children are emulated too."""
    script, real = root / "usr/bin/emulated-python", root / "usr/bin/python3"
    command = shlex.join([*emulator(root), "-0", str(script), str(real)])
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return script


def install_dependencies(folder, python):
    """Returns the folder that `python` imports them from."""
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    packages, record = python.parents[1] / "lib/python3/dist-packages", folder / "installed"
    if not record.exists() or record.read_text().splitlines() != wanted:
        version, libc = call(python, "-c", _VERSIONS).split()
        minors = range(17, int(libc.split(".")[1]) + 1)
        platforms = ["linux_aarch64", "manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in minors)]
        for_arm = ("--python-version", version, "--only-binary=:all:", *(f"--platform={name}" for name in platforms))
        shutil.rmtree(packages, ignore_errors=True)
        tools = wheels.build_tools(folder)
        call("pip", "install", *for_arm, "--target", packages, llama_wheel(folder), *wanted, env=tools)
        record.write_text("\n".join(wanted))
    return packages
