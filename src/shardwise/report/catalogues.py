"""Reports of the built-in devices and models."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwise.report import parts
from shardwise.report.parts import Block


def devices_report(devices: Sequence[Mapping[str, Any]]) -> Iterator[Block]:
    figures = (
        "bf16_tflops",
        "fp8_tflops",
        "hbm_gib",
        "hbm_gb_per_s",
        "intra_node_gb_per_s",
        "inter_node_gb_per_s",
    )
    yield parts.table(
        ("device", "bf16\nTFLOPS", "fp8\nTFLOPS", "GiB", "memory\nGB/s", "link\nGB/s", "net\nGB/s"),
        ((each["name"], *(each[name] and f"{each[name]:,.0f}" for name in figures)) for each in devices),
    )


def models_report(models: Sequence[Mapping[str, Any]]) -> Iterator[Block]:
    yield parts.table(
        ("model", "size", "active", "Hugging Face id"),
        (
            (
                each["name"],
                parts.count(each["parameters"]),
                parts.count(each["active_parameters"]),
                each["hub_id"],
            )
            for each in models
        ),
        words=(0, 3),
    )
