"""A fake of the Adreno's kernel driver, so that tinygrad's real QCOM device runs without one.

It gives out host memory, and reads the command packets. Each launch is held to what the hardware allows. Mesa's shaders
are not run. Those of the stand-in for Qualcomm's compiler are, with the arguments that the packets point to.
A timed launch is not run either: tinygrad makes hundreds to choose a work group, and each takes the same time.
"""

import ctypes
import functools
import itertools
import math
import mmap
import struct

from tinygrad.runtime import ops_qcom
from tinygrad.runtime.autogen import kgsl, mesa
from tinygrad.runtime.support.hcq import FileIOInterface

from stages.emulate.opencl import HostKernel, Texture
from tests.support.qualcomm_stand_in import FIRST_ARGUMENT, parameters

launches = []  # of each: its threads in a group, its textures, and the number of the submission that held it
_clock = itertools.count(1000, 1000)
_kernel = functools.cache(HostKernel)


def _words(address, count):
    return struct.unpack(f"{count}I", ctypes.string_at(address, 4 * count))


def _field(word, name):
    return (word & getattr(mesa, f"{name}__MASK")) >> getattr(mesa, f"{name}__SHIFT")


class Driver(FileIOInterface):
    def __init__(self, path, flags):
        self.allocations, self.registers, self.submissions, self.constants = {}, {}, 0, 0

    def mmap(self, start, size, protection, flags, offset):
        address = self.anon_mmap(0, size, protection, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0)
        self.allocations[offset // 0x1000] = range(address, address + size + 1)
        return address

    def ioctl(self, request, argument):
        match argument:
            case kgsl.struct_kgsl_gpuobj_alloc():
                argument.id = max(self.allocations, default=0) + 1
            case kgsl.struct_kgsl_gpuobj_free():
                del self.allocations[argument.id]
            case kgsl.struct_kgsl_device_getproperty() if argument.type == kgsl.KGSL_PROP_DEVICE_INFO:
                kgsl.struct_kgsl_devinfo.from_address(argument.value).chip_id = 0x06030001
            case kgsl.struct_kgsl_gpu_command():
                self.submissions += 1
                commands = kgsl.struct_kgsl_command_object.from_address(argument.cmdlist)
                self.execute(_words(commands.gpuaddr, commands.size // 4))
        return 0

    def execute(self, words):
        at, is_timed = 0, False
        while at < len(words):
            header, is_command = words[at], words[at] >> 28 == 7
            body = words[at + 1 : at + 1 + (header & (0x3FFF if is_command else 0x7F))]
            at += 1 + len(body)
            if not is_command:
                self.registers.update(enumerate(body, header >> 8 & 0x3FFFF))
            elif (command := header >> 16 & 0x7F) == mesa.CP_EVENT_WRITE and len(body) == 4:
                ctypes.c_uint32.from_address(body[1] | body[2] << 32).value = body[3]
            elif command == mesa.CP_REG_TO_MEM:  # a timestamp
                is_timed = True
                ctypes.c_uint64.from_address(body[1] | body[2] << 32).value = next(_clock)
            elif command == mesa.CP_LOAD_STATE6_FRAG:
                kind = (_field(body[0], f"CP_LOAD_STATE6_0_STATE_{part}") for part in ("TYPE", "BLOCK"))
                if tuple(kind) == (mesa.ST_CONSTANTS, mesa.SB6_CS_SHADER):
                    self.constants = body[1] | body[2] << 32
            elif command in (mesa.CP_EXEC_CS, mesa.CP_RUN_OPENCL):
                self.launch(is_run=command == mesa.CP_RUN_OPENCL and not is_timed)

    def address(self, register):
        return self.registers[register] | self.registers[register + 1] << 32

    def textures(self, register, count):
        for index in range(count):
            words = _words(self.address(register) + 64 * index, 6)
            address, pitch = words[4] | words[5] << 32, _field(words[2], "A6XX_TEX_CONST_2_PITCH")
            height, width = (_field(words[1], f"A6XX_TEX_CONST_1_{side}") for side in ("HEIGHT", "WIDTH"))
            itemsize = 2 if _field(words[0], "A6XX_TEX_CONST_0_FMT") == mesa.FMT6_16_16_16_16_FLOAT else 4
            assert address % 64 == pitch % 64 == 0, "a texture is not aligned"
            ends = address, address + height * pitch
            assert any(all(end in span for end in ends) for span in self.allocations.values()), "a texture overruns"
            yield address, Texture(height, width, pitch, itemsize)

    def launch(self, is_run):
        shape, config = mesa.REG_A6XX_SP_CS_NDRANGE_0, self.registers[mesa.REG_A6XX_SP_CS_CONFIG]
        size = [_field(self.registers[shape], f"A6XX_SP_CS_NDRANGE_0_LOCALSIZE{axis}") + 1 for axis in "XYZ"]
        groups = [self.registers[shape + 9 + axis] for axis in range(3)]
        assert math.prod(size) <= 1024, "a work group is too large"
        read = [*self.textures(mesa.REG_A6XX_SP_CS_TEXMEMOBJ_BASE, _field(config, "A6XX_SP_CS_CONFIG_NTEX"))]
        written = [*self.textures(mesa.REG_A6XX_SP_CS_UAV_BASE, _field(config, "A6XX_SP_CS_CONFIG_NUAV"))]
        launches.append({"threads": math.prod(size), "textures": len(read + written), "submission": self.submissions})
        if is_run:
            self.run(groups, size, {"read_only": read, "write_only": written})

    def run(self, groups, size, textures):
        source = ctypes.string_at(self.address(mesa.REG_A6XX_SP_CS_CNTL_0 + 4)).decode()
        kinds = parameters(source)[1]
        constants = struct.unpack(f"{len(kinds)}q", ctypes.string_at(self.constants + FIRST_ARGUMENT, 8 * len(kinds)))
        found = [
            textures[kind].pop(0) if kind in textures else (value, None)
            for kind, value in zip(kinds, constants, strict=True)
        ]
        variables = kinds.count("variable")
        kernel = _kernel(source, tuple(texture for _, texture in found[: len(found) - variables]), variables)
        kernel(groups, size, [value for value, _ in found])


def install():
    ops_qcom.FileIOInterface = Driver
