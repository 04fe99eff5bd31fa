"""A wheel of llama-cpp-python for Windows. Its maker uses Visual C++, which can't be had here, so this uses MinGW."""

import shutil
from pathlib import Path

from tests.platforms.wheels import build_tools, build_wheel, package_folder, unpack_source
from tests.support.native import call

C_COMPILER, CXX_COMPILER = "x86_64-w64-mingw32-gcc-posix", "x86_64-w64-mingw32-g++-posix"
_RUNTIME = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll", "libgomp-1.dll")
_UNALIGNED = "-Wa,-muse-unaligned-vector-move"  # GCC doesn't align the stack for AVX on Windows
_ARGUMENTS = (
    "-DCMAKE_SYSTEM_NAME=Windows",
    "-DCMAKE_SYSTEM_PROCESSOR=AMD64",
    f"-DCMAKE_C_COMPILER={C_COMPILER}",
    f"-DCMAKE_CXX_COMPILER={CXX_COMPILER}",
    *(f"-DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")),
    "-DGGML_CCACHE=OFF",
    "-DLLAMA_ALL_WARNINGS=OFF",
    "-DCMAKE_CXX_FLAGS_RELEASE=-O1",
    "-DCMAKE_C_FLAGS_RELEASE=-O2",
)
_FLAGS = {
    # Debian 12's headers lack THREAD_POWER_THROTTLING_STATE, which ggml uses from Windows 8 on.
    "CFLAGS": f"{_UNALIGNED} -DNDEBUG -D_WIN32_WINNT=0x0601",
    "CXXFLAGS": f"{_UNALIGNED} -DNDEBUG",
}


def _publish(wheel, target, tools):
    """Adds MinGW's own libraries, and gives the wheel the tag of Windows in place of this system's."""
    call("wheel", "unpack", "--dest", wheel.parent / "unpacked", wheel, env=tools)
    contents = next((wheel.parent / "unpacked").iterdir())
    for name in _RUNTIME:
        library = Path(call(CXX_COMPILER, f"-print-file-name={name}").strip())
        call("x86_64-w64-mingw32-strip", "-o", contents / "llama_cpp/lib" / name, library)
    call("wheel", "pack", "--dest-dir", wheel.parent, contents, env=tools)
    name = call("wheel", "tags", "--platform-tag", "win_amd64", wheel, env=tools).strip()
    shutil.move(wheel.parent / name, target)


def windows_index(folder):
    """An index with the wheel for the CPU."""
    target = package_folder(folder / "index", "cpu")
    if not any(target.glob("*.whl")):
        tools = build_tools(folder)
        source = unpack_source(folder / "source", tools)
        _publish(build_wheel(source, tools | _FLAGS, *_ARGUMENTS), target, tools)
        shutil.rmtree(folder / "source")
    return folder / "index"
