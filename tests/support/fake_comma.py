"""A folder that stands in for the `/` of a comma device, with the files that openpilot and its kernel keep there."""

import os

from modelkiln_runtime.comma.state import ROOT_VARIABLE

CPUS = "sys/devices/system/cpu"
VOLTAGE = "sys/class/hwmon/hwmon1/in1_input"
ONLINE = [f"{CPUS}/cpu{core}/online" for core in (4, 5, 6, 7)]
SLOW_GOVERNOR, FAST_GOVERNOR = (f"{CPUS}/cpufreq/policy{core}/scaling_governor" for core in (0, 4))
PARKED = {**dict.fromkeys(ONLINE, "0"), SLOW_GOVERNOR: "ondemand", FAST_GOVERNOR: "ondemand"}
AWAKE = {**dict.fromkeys(ONLINE, "1"), SLOW_GOVERNOR: "performance", FAST_GOVERNOR: "performance"}


class FakeComma:
    def __init__(self, root):
        self.root, self.env = root, {ROOT_VARIABLE: str(root)}
        self.power_down_param = root / "data/params/d/DisablePowerDown"

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / "next").write_text(text)
            os.replace(self.root / "next", self.root / name)
        return self

    def park(self):
        """Its fast cores are this machine's own, so that a process can really be moved to them."""
        cores = " ".join(map(str, sorted(os.sched_getaffinity(0))))
        self.write({"AGNOS": "", VOLTAGE: "12500", f"{CPUS}/cpufreq/policy4/affected_cpus": cores, **PARKED})
        return self.drive(False)

    def drive(self, is_on):
        return self.write({"data/params/d/IsOffroad": str(int(not is_on))})

    def break_a_core(self):
        """Nobody can switch it on, not even root."""
        (self.root / ONLINE[2]).unlink()
        (self.root / ONLINE[2]).mkdir()
        return self

    def mend_the_core(self):
        (self.root / ONLINE[2]).rmdir()
        self.write({ONLINE[2]: "0"})

    def cores(self):
        return {name: (self.root / name).read_text() for name in PARKED}

    def stays_on(self):
        return self.power_down_param.exists() and self.power_down_param.read_text() == "1"

    def is_as_parked(self):
        return self.cores() == PARKED and not os.path.lexists(self.power_down_param)
