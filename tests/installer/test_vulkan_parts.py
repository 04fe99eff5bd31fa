import pytest

from strata_cli.installer.hardware import System
from strata_cli.installer.vulkan import missing_for_build

DEBIAN = {
    "glslc": "usr/bin/glslc",
    "SPIR-V headers": "usr/share/cmake/SPIRV-Headers/SPIRV-HeadersConfig.cmake",
    "loader library": "usr/lib/x86_64-linux-gnu/libvulkan.so",
}
WINDOWS_SDK = ("Bin/glslc.exe", "Lib/cmake/SPIRV-Headers/SPIRV-HeadersConfig.cmake", "Lib/vulkan-1.lib")


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def write_headers(folder, version):
    write(folder, ["vulkan/vulkan.h", "vulkan/vulkan.hpp"])
    (folder / "vulkan/vulkan_core.h").write_text(f"// Version of this file\n#define VK_HEADER_VERSION {version}\n")


def missing(root, name="Linux", programs=("apt-get",), **environment):
    def which(program):
        return program if program in programs else None

    return missing_for_build(System(name, "x86_64", environment, which, lambda _: "", root))


@pytest.fixture
def debian_12(tmp_path):
    write(tmp_path, DEBIAN.values())
    write_headers(tmp_path / "usr/include", 239)
    return tmp_path


def test_a_bare_system_is_told_all_that_it_lacks_and_its_own_way_to_get_it(tmp_path):
    assert all(part in missing(tmp_path) for part in (*DEBIAN, "Vulkan's headers", "apt-get install libvulkan-dev"))
    assert "dnf install" in missing(tmp_path, programs=["dnf"])
    assert "Vulkan SDK" in missing(tmp_path, "Windows", programs=[])


@pytest.mark.parametrize("part", DEBIAN)
def test_only_the_part_that_is_missing_is_named(debian_12, part):
    write_headers(debian_12 / "usr/include", 272)
    assert missing(debian_12) == ""
    (debian_12 / DEBIAN[part]).unlink()
    cause = missing(debian_12).partition(". ")[0]
    assert [name for name in (*DEBIAN, "Vulkan's headers") if name in cause] == [part]


def test_old_headers_get_other_advice_than_the_packages_that_brought_them(debian_12):
    sentence = missing(debian_12)
    assert "version 239" in sentence and "-DVulkan_INCLUDE_DIR=" in sentence and "apt-get" not in sentence


@pytest.mark.parametrize(
    ("folder", "arguments"),
    [
        ("new", "-DVulkan_INCLUDE_DIR={}"),
        ("new", "-DGGML_RPC=ON;-DVulkan_INCLUDE_DIR:PATH={};-DGGML_NATIVE=OFF"),
        ("new headers", '-DVulkan_INCLUDE_DIR="{}" -DGGML_RPC=ON'),
    ],
)
def test_headers_that_cmake_args_names_outrank_the_systems(debian_12, folder, arguments):
    arguments = arguments.format(debian_12 / folder)
    assert f"{debian_12 / folder} as Vulkan_INCLUDE_DIR" in missing(debian_12, CMAKE_ARGS=arguments)
    write_headers(debian_12 / folder, 341)
    assert missing(debian_12, CMAKE_ARGS=arguments) == ""


def test_an_sdks_headers_outrank_the_systems(debian_12):
    write_headers(debian_12 / "sdk/include", 341)
    assert missing(debian_12, VULKAN_SDK=str(debian_12 / "sdk")) == ""


def test_the_sdk_is_all_that_windows_needs_if_it_is_new_enough(tmp_path):
    write(tmp_path / "sdk", WINDOWS_SDK)
    write_headers(tmp_path / "sdk/Include", 341)
    assert missing(tmp_path, "Windows", VULKAN_SDK=str(tmp_path / "sdk")) == ""
    write_headers(tmp_path / "sdk/Include", 250)
    assert "Vulkan SDK" in missing(tmp_path, "Windows", VULKAN_SDK=str(tmp_path / "sdk"))
