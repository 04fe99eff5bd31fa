"""ggml's Vulkan backend, and lavapipe: a Vulkan device that computes on the CPU."""

import shutil
import zipfile

from tests.platforms.tools import require_packages
from tests.platforms.wheels import build_tools, build_wheel, package_folder, unpack_source
from tests.support.native import call


def _from_conda_forge(folder, package):
    """Returns an environment that has only this package, and what it needs."""
    prefix = folder / package
    if not any(prefix.glob(f"conda-meta/{package}-*.json")):
        call("micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", package)
    return prefix


def build_options(folder):
    """Debian's packages, with the newer headers that the set-up advises."""
    require_packages("libvulkan-dev", "glslc", "spirv-headers")
    return ["-DGGML_VULKAN=ON", f"-DVulkan_INCLUDE_DIR={_from_conda_forge(folder, 'libvulkan-headers') / 'include'}"]


def vulkan_wheel(folder):
    """To shorten the build, its C++ is not optimized. The time goes in lavapipe anyway."""
    target = package_folder(folder / "index", "vulkan")
    if not any(target.glob("*.whl")):
        tools = build_tools(folder)
        options = [*build_options(folder), "-DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG"]
        shutil.move(build_wheel(unpack_source(folder / "source", tools), tools, *options), target)
        shutil.rmtree(folder / "source")
    return next(target.glob("*.whl"))


def vulkan_variables(folder):
    """Those under which this environment's Strata takes the Vulkan wheel, and computes on lavapipe."""
    require_packages("libvulkan1")
    unpacked = folder / "unpacked" / vulkan_wheel(folder).stem
    if not unpacked.exists():
        with zipfile.ZipFile(vulkan_wheel(folder)) as wheel:
            wheel.extractall(folder / "unpacked/partial")
        (folder / "unpacked/partial").rename(unpacked)
    driver = next(_from_conda_forge(folder, "mesa-lavapipe").glob("share/vulkan/icd.d/lvp_icd*.json"))
    return {
        "PYTHONPATH": str(unpacked),
        "VK_ICD_FILENAMES": str(driver),
        "GGML_VK_VISIBLE_DEVICES": "0",  # ggml passes over a CPU device unless it is named
    }
