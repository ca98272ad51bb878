"""tinygrad's devices: how `DEV` names them, and what is known of each. It needs only the standard library."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

ADRENO = "QCOM"  # tinygrad's name for a comma device's own GPU
_MESA, _QUALCOMM = "IR3", "CL"  # the renderers of its two compilers


@dataclass(frozen=True)
class DeviceSpec:
    """One entry of `DEV`, such as `USB+AMD:LLVM:gfx1200`. A part that it leaves out is empty."""

    name: str
    renderer: str = ""
    arch: str = ""
    interface: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        interface, _, rest = text.rpartition("+")
        name, renderer, arch, *_ = (*rest.split(":", 2), "", "")
        return cls(name.upper(), renderer.upper(), arch, interface)

    def __str__(self) -> str:
        device = f"{self.name}:{self.renderer}:{self.arch}".rstrip(":")
        return f"{self.interface}+{device}" if self.interface else device


@dataclass(frozen=True)
class Dev:
    """A value of `DEV`. Its first entry is the default device, and the others say how to open theirs."""

    specs: tuple[DeviceSpec, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(tuple(map(DeviceSpec.parse, text.split(";"))))

    def __str__(self) -> str:
        return ";".join(map(str, self.specs))

    @property
    def default(self) -> DeviceSpec:
        return self.specs[0]

    @property
    def is_external(self) -> bool:
        """Whether it uses an eGPU."""
        return any(spec.interface.upper().startswith("USB") for spec in self.specs)

    @property
    def fits_a_car(self) -> bool:
        """Whether its default device is a comma device's own GPU, or its eGPU."""
        return self.default.name == ADRENO or (self.default.name == "AMD" and self.is_external)

    @property
    def names_mesa(self) -> bool:
        """Whether it asks for Mesa's compiler for the Adreno. One that names neither leaves the choice open."""
        return self.lists(ADRENO, _MESA)

    @property
    def names_qualcomm(self) -> bool:
        return self.lists(ADRENO, _QUALCOMM)

    def of(self, device: str) -> DeviceSpec:
        """How a device is opened, whether or not it is listed."""
        name = device_name(device)
        return next((spec for spec in self.specs if spec.name == name), DeviceSpec(name))

    def lists(self, name: str, renderer: str | None = None) -> bool:
        return any(spec.name == name and renderer in (None, spec.renderer) for spec in self.specs)

    def with_specs(self, specs: Iterable[DeviceSpec]) -> Self:
        """Each takes the place of its device's entry, or else goes last."""
        return type(self)(tuple({spec.name: spec for spec in (*self.specs, *specs)}.values()))


def device_name(device: str) -> str:
    """Without its index: CUDA for `CUDA:1`."""
    return device.partition(":")[0]


def asks_for_mesa(env: Mapping[str, str]) -> bool:
    """Whether Mesa compiles for the Adreno in place of Qualcomm's compiler. Older tinygrads have a variable for it."""
    return Dev.parse(env.get("DEV", "")).names_mesa or env.get("QCOM_IR3") == "1" or env.get("QCOM_CC") == _MESA


@dataclass(frozen=True)
class CrossFacts:
    """How to compile for a device that is not here to be asked."""

    renderers: tuple[str, ...]  # the first is the default
    arch: str  # the default
    arch_pattern: str
    image_arch: str = ""  # what the architecture must end in, or tinygrad silently uses no textures


@dataclass(frozen=True)
class DeviceFacts:
    needs: str = "that device and its compiler"  # what a machine must have to build natively
    cross: CrossFacts | None = None
    optimized: bool = False  # our kernel options were measured to beat tinygrad's on it
    needs_firmware: bool = False
    float64: bool = True  # every device of its kind computes in that type
    textures: bool = False  # tinygrad keeps tensors in textures there if IMAGE is set
    visible: str = ""  # the variable that chooses among several
    node: str = ""  # a file that shows this machine to have one
    shared: bool = False  # its driver serves several processes at once, and survives a fork that leaves it alone


DEVICES = {
    "CPU": DeviceFacts(
        "clang, or libLLVM for CPU:LLVM",
        CrossFacts(("CLANG",), "arm64,cortex-a75", r"(arm64|x86_64),(?!native).+"),  # a comma device's
    ),
    "CUDA": DeviceFacts(
        "an NVIDIA GPU, its driver and NVRTC",
        CrossFacts(("CUDA",), "sm_90", r"sm_[0-9]{2,3}"),
        optimized=True,
        visible="CUDA_VISIBLE_DEVICES",
        node="/dev/nvidiactl",
        shared=True,
    ),
    ADRENO: DeviceFacts(
        "a comma device",
        CrossFacts((_MESA, _QUALCOMM), "a630", r"a630", ",IMAGE_PITCH_ALIGNMENT=64"),
        node="/dev/kgsl-3d0",
        textures=True,
        float64=False,
    ),
    "AMD": DeviceFacts(
        "an AMD GPU and libLLVM", CrossFacts(("LLVM",), "gfx1200", r"gfx[0-9a-f]{3,4}"), needs_firmware=True
    ),
    "HIP": DeviceFacts("an AMD GPU and ROCm", visible="HIP_VISIBLE_DEVICES"),
    "CL": DeviceFacts("an OpenCL driver", textures=True, float64=False),
    "METAL": DeviceFacts("a Mac", node="/System/Library/Frameworks/Metal.framework", float64=False),
}


def facts_of(device: str) -> DeviceFacts:
    return DEVICES.get(device_name(device), DeviceFacts())


def is_shared(devices: Iterable[str], env: Mapping[str, str]) -> bool:
    """Whether several processes may build on these GPUs at once. Not where tinygrad chooses kernels by timing them."""
    gpus = [device for device in devices if device_name(device) != "CPU"]
    is_timed = any(env.get(name, "0") not in ("", "0") for name in ("BEAM", "JITBEAM", "NOLOCALS"))
    return bool(gpus) and not is_timed and all(facts_of(gpu).shared for gpu in gpus)
