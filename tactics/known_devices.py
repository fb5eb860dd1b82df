"""Datasheet facts about the cards that we know, and a description of any other card.

Peak rates are dense, with fp32 accumulation. For the data-centre cards and the RTX PRO 6000
Server Edition, rates and bandwidth are the datasheet figures in NVIDIA's aiconfigurator system
files. The other facts are nominal, and only Hopper's were read from a card. On a live card the
driver's own SM count and cache sizes replace them.
"""

from dataclasses import replace

from autotune_model.tactics.device import Device

KIB = 2**10
MIB = 2**20

_RTX_PRO_6000_SERVER = "NVIDIA RTX PRO 6000 Blackwell Server Edition"
_RTX_PRO_6000_WORKSTATION = "NVIDIA RTX PRO 6000 Blackwell Workstation Edition"

KNOWN_DEVICES = (
    Device("NVIDIA H100 80GB HBM3", 90, 132, 50 * MIB, 228 * KIB, 3.35e12, 989e12),
    Device("NVIDIA H200", 90, 132, 60 * MIB, 228 * KIB, 4.8e12, 989e12),
    Device("NVIDIA B200", 100, 148, 126 * MIB, 228 * KIB, 7.7e12, 2.25e15, 9e15),
    Device("NVIDIA GB200", 100, 152, 126 * MIB, 228 * KIB, 8e12, 2.5e15, 10e15),
    Device("NVIDIA B300 SXM6 AC", 103, 148, 126 * MIB, 228 * KIB, 7.75e12, 2.25e15, 14e15),
    Device("NVIDIA GB300", 103, 152, 126 * MIB, 228 * KIB, 8e12, 2.5e15, 15e15),
    Device(_RTX_PRO_6000_SERVER, 120, 188, 128 * MIB, 100 * KIB, 1.792e12, 468e12, 1.871e15),
    Device(_RTX_PRO_6000_WORKSTATION, 120, 188, 128 * MIB, 100 * KIB, 1.792e12, 504e12, 2.015e15),
    Device("NVIDIA GeForce RTX 5090", 120, 170, 96 * MIB, 100 * KIB, 1.792e12, 210e12, 1.676e15),
    # The DGX Spark. Only its FP4 rate is published; the 16-bit rate is taken as a quarter of it.
    Device("NVIDIA GB10", 121, 48, 24 * MIB, 100 * KIB, 273e9, 125e12, 500e12),
)

# What people type, and what aiconfigurator calls its systems.
SHORT_NAMES = {
    "h100": "NVIDIA H100 80GB HBM3",
    "h100_sxm": "NVIDIA H100 80GB HBM3",
    "h200": "NVIDIA H200",
    "h200_sxm": "NVIDIA H200",
    "b200": "NVIDIA B200",
    "b200_sxm": "NVIDIA B200",
    "gb200": "NVIDIA GB200",
    "b300": "NVIDIA B300 SXM6 AC",
    "b300_sxm": "NVIDIA B300 SXM6 AC",
    "gb300": "NVIDIA GB300",
    "rtx_pro_6000": _RTX_PRO_6000_WORKSTATION,
    "rtx_pro_6000_server": _RTX_PRO_6000_SERVER,
    "rtx_5090": "NVIDIA GeForce RTX 5090",
    "gb10": "NVIDIA GB10",
    "dgx_spark": "NVIDIA GB10",
}

# (16-bit, FP4) tensor-core FLOP of one SM in one clock, by the first SM version that has the rate.
_FLOP_PER_SM_CLOCK = {
    0: (1024, None),
    80: (2048, None),
    86: (1024, None),
    90: (4096, None),
    100: (8192, 32768),
    103: (8192, 49152),
    120: (1024, 4096),
}

_BY_NAME = {device.name.lower(): device for device in KNOWN_DEVICES}


def known_device(name: str) -> Device | None:
    """The card with this driver's name or short name, in any letter case."""
    return _BY_NAME.get(SHORT_NAMES.get(name.lower(), name).lower())


def unknown_device_message(name: str) -> str:
    shortest = {full: short for short, full in reversed(SHORT_NAMES.items())}
    return f"unknown GPU {name!r}: the known ones are {', '.join(sorted(shortest.values()))}"


def describe_device(
    name: str,
    sm_version: int,
    sm_count: int,
    l2_bytes: int,
    shared_bytes_per_sm: int,
    memory_bytes_per_s: float,
    clock_hz: float,
) -> Device:
    """A live card. Its peak rates come from the datasheet if we know it, else from its clock."""
    known = known_device(name)
    if known is not None and known.sm_count == sm_count:
        return replace(known, name=name, l2_bytes=l2_bytes, shared_bytes_per_sm=shared_bytes_per_sm)
    generation = max(first for first in _FLOP_PER_SM_CLOCK if first <= sm_version)
    fp16_per_clock, fp4_per_clock = _FLOP_PER_SM_CLOCK[generation]
    sm_clocks_per_s = sm_count * clock_hz
    return Device(
        name,
        sm_version,
        sm_count,
        l2_bytes,
        shared_bytes_per_sm,
        memory_bytes_per_s,
        fp16_flops=fp16_per_clock * sm_clocks_per_s,
        fp4_flops=None if fp4_per_clock is None else fp4_per_clock * sm_clocks_per_s,
    )
