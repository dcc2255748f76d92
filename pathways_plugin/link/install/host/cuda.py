"""Chooses JAX's build by the host's NVIDIA driver."""

import re

from pathways_plugin.link.install.host import console, ready, survey


def jax_build() -> str:
    """`cpu`, or JAX's extra for the newest CUDA that the driver and all the GPUs support."""
    smi = survey.find("nvidia-smi")
    report = smi and survey.ask(
        smi, "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"
    )
    gpus = re.findall(r"^(\d+)\.[\d.]+, (\d+\.\d+)", report or "", re.MULTILINE)
    gpus = gpus or [(major, "0") for major in re.findall(r" (\d{3,})\.\d+", ready.driver())]
    if not gpus:
        return "cpu"
    driver = int(gpus[0][0])
    if driver >= 580 and all(float(capability) >= 7.5 for _, capability in gpus):
        return "cuda13"
    if driver >= 525:
        return "cuda12"
    console.say(f"using no GPU: the NVIDIA driver is release {driver}, and JAX needs 525 or later")
    return "cpu"
